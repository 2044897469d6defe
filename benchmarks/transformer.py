"""A transformer's shapes and loss. Its layers are scanned, or each has leaves of its own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness import Runner

WIDTH, HEADS, VOCABULARY, LENGTH = 768, 12, 8192, 128
_LAYER = {
    "attention_gain": (WIDTH,),
    "qkv": (WIDTH, 3 * WIDTH),
    "merge": (WIDTH, WIDTH),
    "mlp_gain": (WIDTH,),
    "up": (WIDTH, 4 * WIDTH),
    "down": (4 * WIDTH, WIDTH),
}


def shapes(layers: int, *, scanned: bool) -> Any:
    def leaf(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def layer(*stack: int) -> Any:
        return {name: leaf(*stack, *shape) for name, shape in _LAYER.items()}

    return {
        "embedding": leaf(VOCABULARY, WIDTH),
        "layers": layer(layers) if scanned else [layer() for _ in range(layers)],
        "output": leaf(WIDTH, VOCABULARY),
    }


def weights(like: Any, dtype: Any = jnp.float32) -> Any:
    """Repeats a short random pattern, which is quick."""
    pattern = np.random.default_rng(0).standard_normal(65_521, np.float32) / 50

    def leaf(path: Any, x: Any) -> jax.Array:
        return jnp.array(np.resize((pattern + ("gain" in str(path))).astype(dtype), x.shape))

    return jax.tree.map_with_path(leaf, like)


def tokens(examples: int) -> jax.Array:
    return jnp.array(np.random.default_rng(1).integers(VOCABULARY, size=(examples, LENGTH)))


def _normalized(x: jax.Array, gain: jax.Array) -> jax.Array:
    return gain * x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5)


@jax.checkpoint
def _block(x: jax.Array, layer: Any) -> jax.Array:
    qkv = _normalized(x, layer["attention_gain"]) @ layer["qkv"]
    q, k, v = (part.reshape(*x.shape[:2], HEADS, -1) for part in jnp.split(qkv, 3, -1))
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ layer["merge"]
    return x + jax.nn.relu(_normalized(x, layer["mlp_gain"]) @ layer["up"]) @ layer["down"]


def loss(params: Any, tokens: jax.Array) -> jax.Array:
    x, layers = params["embedding"][tokens], params["layers"]
    if isinstance(layers, dict):
        x, _ = jax.lax.scan(lambda x, layer: (_block(x, layer), None), x, layers)
    else:
        for layer in layers:
            x = _block(x, layer)
    return optax.softmax_cross_entropy_with_integer_labels(x @ params["output"], tokens).mean()


def runner(step: Callable[[Any, jax.Array], tuple[Any, Any]], run: Any, examples: int) -> Runner:
    """Repeats a step that donates the run, and returns it first."""
    batch = tokens(examples)

    def blocking_step() -> None:
        nonlocal run
        run, _ = jax.block_until_ready(step(run, batch))

    return Runner(blocking_step, held_bytes=sum(x.nbytes for x in jax.tree.leaves(run)))
