"""Trains on scikit-learn's digits in two processes, and resumes the run on fewer devices.

The first job has two CPU devices in each process and saves a checkpoint halfway. The second has one
in each, starts from that checkpoint, and should end with the same weights. On a cluster, each host
would run `work`, with a bare `jax.distributed.initialize()`.
"""

import functools
import multiprocessing
import multiprocessing.connection
import socket
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from sklearn.datasets import load_digits

import jaxopt_kernels as jk

PROCESSES = 2
STEPS, CHECKPOINT_STEP = 40, 20
BATCH_SIZE, WIDTH, HELD_OUT = 128, 64, 400
TIMEOUT_SECONDS = 300

tx = jk.lamb(optax.cosine_decay_schedule(0.1, STEPS), weight_decay=0.01)


class Training(NamedTuple):
    params: Any
    state: jk.LambState
    stats: jk.BatchNormStats


class Job(NamedTuple):
    folder: Path
    devices_per_process: int
    resumes: bool


class Outcome(NamedTuple):
    weight_change: np.ndarray  # Of the float32 weights, since the checkpoint.
    running_var: np.ndarray
    accuracy: float


def init() -> Training:
    he, keys = jax.nn.initializers.he_normal(), jax.random.split(jax.random.key(0))
    params = {
        "hidden": he(keys[0], (64, WIDTH), jnp.bfloat16),
        "scale": jnp.ones(WIDTH),
        "bias": jnp.zeros(WIDTH),
        "head": he(keys[1], (WIDTH, 10), jnp.bfloat16),
    }
    return Training(params, tx.init(params), jk.batch_norm_init(WIDTH))


def predict(params: Any, stats: Any, images: Any, training: bool) -> tuple[jax.Array, Any]:
    x = images @ params["hidden"]
    x, stats = jk.batch_norm(
        x, params["scale"], params["bias"], stats, training=training, update_rate=0.3
    )
    return jax.nn.gelu(x) @ params["head"], stats


def train_step(run: Training, images: jax.Array, labels: jax.Array) -> Training:
    def loss(params: Any) -> tuple[jax.Array, Any]:
        logits, stats = predict(params, run.stats, images, training=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), stats

    grads, stats = jax.grad(loss, has_aux=True)(run.params)
    return Training(*jk.step(tx, grads, run.state, run.params), stats)


def on_host(run: Training) -> tuple[dict[str, np.ndarray], Any]:
    """The float32 weights and the statistics, whole. Every process has to call this."""
    arrays = jk.master_params(run.state, run.params), run.stats
    return multihost_utils.process_allgather(arrays, tiled=True)


def train(job: Job) -> Outcome:
    mesh = jax.make_mesh((jax.device_count(),), ("devices",), (AxisType.Auto,))
    by_rows, replicated = NamedSharding(mesh, P("devices")), NamedSharding(mesh, P())
    # The matrices, with their moments and masters, are split by rows, and so is each batch.
    layout = jax.tree.map(
        lambda x: x.update(sharding=by_rows if x.ndim == 2 else replicated), jax.eval_shape(init)
    )
    shardings = jax.tree.map(lambda x: x.sharding, layout)
    step = jax.jit(train_step, donate_argnums=0, out_shardings=shardings)

    digits = load_digits()
    images, labels = (digits.data / 16).astype(np.float32), digits.target

    def advance(run: Training, until: int) -> Training:
        for t in range(int(run.state.count), until):
            rows = np.random.default_rng(t).integers(HELD_OUT, len(images), BATCH_SIZE)
            run = step(run, *jax.device_put((images[rows], labels[rows]), by_rows))
        return run

    with ocp.StandardCheckpointer() as checkpointer:
        if job.resumes:
            run = checkpointer.restore(job.folder / "checkpoint", layout)
        else:
            run = advance(jax.jit(init, out_shardings=shardings)(), CHECKPOINT_STEP)
            checkpointer.save(job.folder / "checkpoint", run)
    before, _ = on_host(run)
    after, stats = on_host(advance(run, STEPS))

    logits, _ = jax.jit(functools.partial(predict, training=False))(after, stats, images[:HELD_OUT])
    change = np.concatenate([(after[name] - before[name]).ravel() for name in after])
    return Outcome(change, stats.var, float(np.mean(logits.argmax(-1) == labels[:HELD_OUT])))


def work(job: Job, address: str, process_id: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", job.devices_per_process)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        PROCESSES,
        process_id,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    outcome = train(job)
    if process_id == 0:
        np.savez(job.folder / "outcome.npz", **outcome._asdict())
    jax.distributed.shutdown()


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def launch(job: Job, timeout: float = TIMEOUT_SECONDS) -> Outcome:
    """Runs the job's processes. If one fails or time runs out, stops them all and raises."""
    spawn, address = multiprocessing.get_context("spawn"), free_address()
    workers = [spawn.Process(target=work, args=(job, address, i)) for i in range(PROCESSES)]
    deadline = time.monotonic() + timeout
    for worker in workers:
        worker.start()
    try:
        running: dict[Any, Any] = {worker.sentinel: worker for worker in workers}
        while running:
            ended = multiprocessing.connection.wait(running, deadline - time.monotonic())
            if not ended:
                raise TimeoutError(f"The processes did not finish in {timeout} seconds.")
            worker = running.pop(ended[0])
            worker.join()
            if worker.exitcode:
                raise RuntimeError(f"A process ended with status {worker.exitcode}; see above.")
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    with np.load(job.folder / "outcome.npz") as saved:
        return Outcome(saved["weight_change"], saved["running_var"], float(saved["accuracy"]))


def train_and_resume(folder: Path) -> tuple[Outcome, Outcome]:
    return launch(Job(folder, 2, resumes=False)), launch(Job(folder, 1, resumes=True))


def relative_difference(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        whole, resumed = train_and_resume(Path(folder))
    difference = relative_difference(resumed.weight_change, whole.weight_change)
    print(f"Uninterrupted on 4 devices: held-out accuracy {whole.accuracy:.1%}")
    print(f"Resumed on 2 devices:       held-out accuracy {resumed.accuracy:.1%}")
    print(f"The weights' change since the checkpoint differs by {difference:.1e} of its norm.")


if __name__ == "__main__":
    main()
