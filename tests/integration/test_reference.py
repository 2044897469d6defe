"""Trajectories recorded from other frameworks; see reference/record/README.md."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import BACKENDS, LAYER_BACKENDS, assert_close, each_road

import jaxopt_kernels as jk

pytestmark = pytest.mark.stock_xla

FOLDER = Path(__file__).parents[1] / "reference"
CASES = {c["file"][:-4]: c for c in json.loads((FOLDER / "manifest.json").read_text())["cases"]}


class Case:
    def __init__(self, name):
        self.name, entry = name, CASES[name]
        self.framework, self.hyper, self.dtype = entry["framework"], entry["hyper"], entry["dtype"]
        self.arrays = dict(np.load(FOLDER / entry["file"]))
        self.tolerance = {"float16": 2e-3, "float32": 5e-6, "float64": 1e-12}[self.dtype]
        if self.framework == "paddle" and self.dtype == "float64":
            self.tolerance = 2e-7

    def get(self, *spellings, default=None):
        """A hyper-parameter. Paddle rounds them to float32, whatever the tensors' dtype."""
        value = next((self.hyper[key] for key in spellings if key in self.hyper), default)
        is_rounded = self.framework == "paddle" and isinstance(value, float)
        return float(np.float32(value)) if is_rounded else value

    def schedule(self, count):
        """A schedule counts applied steps; the recorded rates include the skipped ones."""
        applied = ~self.arrays.get("skip", np.zeros(len(self.arrays["lr"]), bool))
        return jnp.asarray(self.arrays["lr"][applied], self.dtype)[count]


@pytest.fixture
def case(request):
    with jax.enable_x64(CASES[request.param]["dtype"] == "float64"):
        yield Case(request.param)


def cases(op):
    names = [name for name, case in CASES.items() if case["op"] in (op, f"sparse_{op}")]
    return pytest.mark.parametrize("case", names, indirect=True)


def momentum_for(case, backend):
    return jk.momentum(
        case.schedule,
        case.get("momentum"),
        batch_size=case.arrays.get("batch_size", 1),
        nesterov=case.get("nesterov", "use_nesterov"),
        dampening=case.get("dampening", default=0.0),
        weight_decay=case.get("weight_decay", default=0.0),
        lr_in_momentum=case.framework == "keras",
        backend=backend,
    )


def rmsprop_for(case, backend):
    return jk.rmsprop(
        case.schedule,
        case.get("rho", "decay", "alpha"),
        case.get("eps", "epsilon"),
        momentum=case.get("momentum"),
        centered=case.get("centered"),
        eps_in_sqrt=case.framework != "torch",
        lr_in_momentum=case.framework != "torch",
        initial_scale=float(case.framework == "mindspore"),
        weight_decay=case.get("weight_decay", default=0.0),
        backend=backend,
    )


def lamb_for(case, backend):
    decay = case.get("weight_decay", "lamb_weight_decay")
    decayed = lambda params: {key: key == "" and decay > 0 for key in params}  # noqa: E731
    return jk.lamb(
        case.schedule,
        case.get("b1", "beta1"),
        case.get("b2", "beta2"),
        case.get("eps", "epsilon"),
        weight_decay=decay,
        weight_decay_mask=decayed,
        trust_ratio_mask=None if case.get("always_adapt", default=True) else decayed,
        backend=backend,
    )


def replay(case, tx, recorded_state, road):
    """Compares every step. `recorded_state` gives one leaf's state under the recorded names."""
    a = case.arrays
    start = {key: a["param0" + key] for key in ("", "_excluded") if "param0" + key in a}
    start[""] = a.get("master0", start[""])
    params, state = start, tx.init(start)
    step = jax.jit(lambda *args, **extra: road(tx, *args, **extra))
    history = []
    for t in range(len(a["lr"])):
        if "ids" in a:
            grads = {"": jk.RowSparse(a["ids"][t], a["values"][t], len(start[""]))}
        else:
            grads = {key: a.get("grad_sum", a["grad" + key])[t] for key in params}
        extra = {"skip_update": a["skip"][t]} if "skip" in a else {}
        params, state = step(grads, state, params, **extra)
        history.append((params, state))
    for key in start:
        recorded = a.get("master", a["param" + key])
        ours = np.stack([p[key] for p, _ in history])
        assert_close(ours, recorded, case.tolerance)
        # The weights' own size would hide an error in a small step.
        assert_close(ours - start[key], recorded - start[key], 10 * case.tolerance)
        states = [recorded_state(state, key) for _, state in history]
        for name in states[0]:
            if name + key in a:
                assert_close(np.stack([s[name] for s in states]), a[name + key], case.tolerance)


def momentum_state(state, key):
    return {"velocity": state.trace[key]}


def rmsprop_state(case):
    # These frameworks subtract their velocity, which holds the rate.
    sign = -1 if case.framework in ("paddle", "keras", "mindspore") else 1

    def recorded(state, key):
        mean = 0 if state.mu is None else state.mu[key]
        names = {"velocity": sign * state.trace[key], "mean_square": state.nu[key] + mean**2}
        return names if state.mu is None else names | {"mean_grad": mean}

    return recorded


def lamb_state(state, key):
    return {"moment1": state.mu[key], "moment2": state.nu[key]}


@pytest.mark.quick_only("^step|native")
@cases("momentum")
@pytest.mark.parametrize("backend", BACKENDS)
@each_road
def test_momentum(case, backend, step):
    replay(case, momentum_for(case, backend), momentum_state, step)


@pytest.mark.quick_only("^step|native")
@cases("rmsprop")
@pytest.mark.parametrize("backend", BACKENDS)
@each_road
def test_rmsprop(case, backend, step):
    replay(case, rmsprop_for(case, backend), rmsprop_state(case), step)


@pytest.mark.quick_only("^step|native")
@cases("lamb")
@pytest.mark.parametrize("backend", BACKENDS)
@each_road
def test_lamb(case, backend, step):
    replay(case, lamb_for(case, backend), lamb_state, step)


@cases("adamw")
@pytest.mark.parametrize("backend", BACKENDS)
@each_road
def test_adamw(case, backend, step):
    options = {"weight_decay": case.get("weight_decay"), "backend": backend}
    replay(
        case,
        jk.adamw(case.schedule, *case.get("betas"), case.get("eps"), **options),
        lamb_state,
        step,
    )


@cases("adagrad")
@pytest.mark.parametrize("backend", BACKENDS)
@each_road
def test_adagrad(case, backend, step):
    numbers = case.get("initial_accumulator_value"), case.get("eps")
    tx = jk.adagrad(case.schedule, *numbers, eps_in_sqrt=False, backend=backend)
    replay(case, tx, lambda state, key: {"sum_square": state.sum_of_squares[key]}, step)


@cases("bags")
@pytest.mark.parametrize("backend", BACKENDS)
@each_road
def test_bags_with_adagrad_by_row(case, backend, step):
    a, options = case.arrays, {"eps_in_sqrt": False, "rowwise_mask": True, "backend": backend}
    tx = jk.lazy_rows(jk.adagrad(case.schedule, 0.0, case.get("eps"), **options))

    def loss(params, batch):
        options = {"weights": params[1], "combiner": case.get("pooling_mode").lower()}
        bags = batch["ids"], batch["bags"], len(batch["dy"])
        pooled = jk.embedding_bag(params[0], *bags, backend=backend, **options)
        return (pooled * batch["dy"]).sum(), pooled

    def train(run, batch):
        gradient = jk.sparse_value_and_grad(loss, (True, False), has_aux=True)
        (_, pooled), (grad, dweights) = gradient((run[0], batch.get("weights")), batch)
        table, state = run = step(tx, grad, run[1], run[0])
        out = {"pooled": pooled, "dweights": dweights, "sum_square": state.sum_of_squares}
        return run, out | {"param": table}

    batches = {name: a[name] for name in ("ids", "bags", "weights", "dy") if name in a}
    _, ours = jax.lax.scan(train, (a["param0"], tx.init(a["param0"])), batches)
    for name in ours.keys() & a.keys():
        assert_close({name: ours[name]}, {name: a[name]}, case.tolerance)
    start = a["param0"][None]
    assert_close(ours["param"] - start, a["param"] - start, 10 * case.tolerance)


@cases("adam")
@each_road
def test_lazy_adam(case, step):
    tx = optax.adam(case.schedule, case.get("beta1"), case.get("beta2"), case.get("epsilon"))
    replay(case, jk.lazy_rows(tx), lambda state, key: lamb_state(state[0], key), step)


@cases("smooth_l1")
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_smooth_l1(case, reduction):
    a, beta = case.arrays, case.get("beta", "delta")
    factor = beta if case.get("is_huber") else 1

    def loss(x, target):
        return factor * jk.smooth_l1_loss(x, target, beta, reduction=reduction)

    value, pull_back = jax.vjp(loss, a["x"], a["target"])
    assert value.dtype == case.dtype
    expected = tuple(a[f"{name}_{reduction}"] for name in ("loss", "dx", "dtarget"))
    assert_close((value, *pull_back(a[f"dy_{reduction}"])), expected, case.tolerance)
    if reduction == "none":
        direct = factor * jk.smooth_l1_grad(a["x"], a["target"], a["dy_none"], beta)
        assert_close(direct, a["dx_none"], case.tolerance)


@pytest.mark.quick_only("native|auto")
@cases("batch_norm")
@pytest.mark.parametrize("backend", LAYER_BACKENDS)
def test_batch_norm(case, backend):
    a, eps, momentum = case.arrays, case.get("eps", "epsilon"), case.get("momentum")
    weights_the_batch = case.framework == "torch" or "mindspore_op" in case.name
    options = {
        "axis": 1,
        "eps": eps,
        "update_rate": momentum if weights_the_batch else 1 - momentum,
        "unbiased_running_var": case.framework in ("torch", "mindspore"),
    }

    def outputs(x, dy, stats, training):
        # No kernel takes float64, or differentiates inference.
        chosen = backend if backend == "xla" or (training and case.dtype != "float64") else "auto"

        def normalize(*args):
            return jk.batch_norm(*args, stats, training=training, backend=chosen, **options)

        y, pull_back, stats = jax.vjp(normalize, x, a["scale"], a["bias"], has_aux=True)
        return stats, {"y": y, **dict(zip(("dx", "dscale", "dbias"), pull_back(dy), strict=True))}

    def train(stats, batch):
        stats, out = outputs(*batch, stats, True)
        mean, var = jk.batch_statistics(batch[0], axis=1)
        out |= {"saved_mean": mean, "saved_var": var, "saved_invstd": (var + eps) ** -0.5}
        return stats, out | {"running_mean": stats.mean, "running_var": stats.var}

    stats = jk.BatchNormStats(a["running_mean0"], a["running_var0"])
    stats, ours = jax.lax.scan(train, stats, (a["x"], a.get("dy", a["x"])))
    _, evaluated = outputs(a["x_eval"], a.get("dy_eval", a["x_eval"]), stats, False)
    ours |= {f"{name}_eval": value for name, value in evaluated.items()}
    expected = [name for name, x in CASES[case.name]["arrays"].items() if x["role"] == "expected"]
    for name in expected:
        tolerance = case.tolerance
        if "mean1e3" in case.name and name[0] in "yd":  # The frameworks' own rounding.
            tolerance = 3e-4 if name[0] == "y" else 2e-3
        assert_close({name: ours[name]}, {name: a[name]}, tolerance)
