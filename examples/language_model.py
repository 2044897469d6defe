"""Fine-tunes a pretrained language model in five bytes a parameter, beside optax in float32.

The model is distilbert/distilgpt2 (Hugging Face, Apache-2.0), a download of 350 MB, which needs the
packages huggingface_hub, safetensors and tokenizers. The text is Python's reference manual, as it
comes with Python. Each run has a process of its own, whose peak memory Linux reports.
"""

import itertools
import multiprocessing
import re
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_kernels as jk

FIVE_BYTES: dict[str, Any] = {"state_dtype": jnp.int8, "master_dtype": jnp.int8}
TEXT, HEAD_WIDTH, LENGTH = "\n".join(dict.fromkeys(topics.values())), 64, 64
_PARTS = "ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"


def _download(name: str) -> str:
    with warnings.catch_warnings(action="ignore"):  # Its progress bar asks for ipywidgets.
        from huggingface_hub import hf_hub_download

    return hf_hub_download("distilbert/distilgpt2", name)


def pretrained(dtype: Any, layers: int = 6) -> Any:
    """The weights, with those of the first `layers` stacked."""
    from safetensors import safe_open

    with safe_open(_download("model.safetensors"), "numpy") as file:

        def read(name: str) -> np.ndarray:
            return file.get_tensor(f"transformer.{name}").astype(dtype)

        def stacked(name: str) -> jax.Array:
            return jnp.array(np.stack([read(f"h.{i}.{name}") for i in range(layers)]))

        return {
            "words": jnp.array(read("wte.weight")),
            "places": jnp.array(read("wpe.weight")),
            "layers": {x: (stacked(f"{x}.weight"), stacked(f"{x}.bias")) for x in _PARTS},
            "norm": (jnp.array(read("ln_f.weight")), jnp.array(read("ln_f.bias"))),
        }


def untrained(dtype: Any, seed: int, words: int = 256, width: int = 128, layers: int = 2) -> Any:
    """A model of the same kind. Its values are the same in either dtype."""
    rng = np.random.default_rng(seed)

    def normal(*shape: int) -> np.ndarray:
        return rng.normal(0, 0.02, shape).astype(jnp.bfloat16)

    norm = np.ones((layers, width)), np.zeros((layers, width))
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    dense = [(normal(layers, m, n), np.zeros((layers, n))) for m, n in shapes]
    params = {
        "words": normal(words, width),
        "places": normal(LENGTH, width),
        "layers": dict(zip(_PARTS, [norm, *dense[:2], norm, *dense[2:]], strict=True)),
        "norm": (np.ones(width), np.zeros(width)),
    }
    return jax.tree.map(lambda x: jnp.array(x, dtype), params)


def _normalized(x: jax.Array, gain: jax.Array, bias: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-5) * gain[None, None] + bias[None, None]


def _product(x: jax.Array, kernel: jax.Array, axis: int = 0) -> jax.Array:
    """In the weights' dtype. All else is in float32."""
    axes = ((2,), (axis,)), ((), ())
    return jax.lax.dot_general(
        x.astype(kernel.dtype), kernel, axes, preferred_element_type=jnp.float32
    )


def _layer(x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
    def dense(x: jax.Array, name: str) -> jax.Array:
        return _product(x, weights[name][0]) + weights[name][1][None, None]

    qkv = jnp.split(dense(_normalized(x, *weights["ln_1"]), "attn.c_attn"), 3, -1)
    q, k, v = (part.reshape(*x.shape[:2], -1, HEAD_WIDTH) for part in qkv)
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
    x += dense(attended, "attn.c_proj")
    hidden = jax.nn.gelu(dense(_normalized(x, *weights["ln_2"]), "mlp.c_fc"))
    return x + dense(hidden, "mlp.c_proj"), None


def loss(params: Any, tokens: jax.Array) -> jax.Array:
    x = jnp.float32(params["words"][tokens[:, :-1]]) + params["places"][None, :LENGTH]
    x, _ = jax.lax.scan(_layer, x, params["layers"])
    logits = _product(_normalized(x, *params["norm"]), params["words"], axis=1)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def word_pieces() -> np.ndarray:
    from tokenizers import Tokenizer

    text = re.sub(r"[ \n]+", " ", TEXT)  # Or most of what it learnt would be the indentation.
    tokenizer = Tokenizer.from_file(_download("tokenizer.json")).compile()
    return np.array(tokenizer.encode(text).ids, np.int32)


def batches(tokens: np.ndarray, size: int, seed: int) -> tuple[Iterator[np.ndarray], np.ndarray]:
    """Endless batches of passages, and the passages that are held out."""
    passages = tokens[: len(tokens) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    is_held_out, rng = np.arange(len(passages)) % 20 == 0, np.random.default_rng(seed)
    trained = passages[~is_held_out]
    return (rng.choice(trained, size) for _ in itertools.count()), passages[is_held_out]


def optax_loop(
    loss: Callable[..., jax.Array], rate: optax.ScalarOrSchedule
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`init` and `step` of clipped AdamW, as an optax user writes them."""
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))

    def step(run: Any, *batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(run[0], *batch)
        updates, state = tx.update(grads, run[1], run[0])
        return (optax.apply_updates(run[0], updates), state), (value,)

    return lambda params: (params, tx.init(params)), jax.jit(step, donate_argnums=0)


class Outcome(NamedTuple):
    losses: list[float]
    held_out_loss: float
    peak_bytes: int
    parameters: int


def fine_tune(
    storage: dict[str, Any] | None, steps: int, seed: int = 0, layers: int = 6
) -> Outcome:
    """By the trainer on bfloat16 weights with these options or, given None, by optax in float32."""
    rate = optax.warmup_cosine_decay_schedule(0, 1e-4, steps // 10, steps)
    if storage is None:
        init, step = optax_loop(loss, rate)
    else:
        trainer = jk.trainer(loss, jk.adamw(rate, max_grad_norm=1.0, seed=seed, **storage))
        init, step = trainer.init, trainer.step
    training, held_out = batches(word_pieces(), 2, seed)
    run, losses = init(pretrained(jnp.float32 if storage is None else jnp.bfloat16, layers)), []
    for _ in range(steps):
        run, report = step(run, next(training))
        losses.append(float(report[0]))
    peak, params = peak_bytes(), run[0]
    held_out_loss = np.mean([jax.jit(loss)(params, x) for x in np.split(held_out[:32], 4)])
    return Outcome(losses, float(held_out_loss), peak, optax.tree.size(params))


def peak_bytes() -> int:
    """The most memory that this process has had at once."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def in_own_process(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args, **keywords).result()


if __name__ == "__main__":
    for name, storage in [("optax, float32", None), ("Five bytes", FIVE_BYTES)]:
        outcome = in_own_process(fine_tune, storage, steps=20)
        print(
            f"{name}: held-out loss {outcome.held_out_loss:.3f}, "
            f"peak {outcome.peak_bytes / 1e9:.2f} GB"
        )
