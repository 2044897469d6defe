"""`interop.nnx.BatchNorm` beside flax's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from flax import nnx
from support import assert_close, assert_same_bits

from jaxopt_kernels.interop.nnx import BatchNorm

X = np.random.default_rng(0).normal(1, 2, (4, 3, 3)).astype("f")
MASK = np.array([[True], [False], [True]])


def layers(**options):
    """Ours and flax's, with the same random scale and bias."""
    options |= dict.fromkeys(["scale_init", "bias_init"], nnx.initializers.normal(1.0))
    return [cls(3, rngs=nnx.Rngs(0), **options) for cls in (BatchNorm, nnx.BatchNorm)]


def contents(tree):
    return nnx.to_pure_dict(nnx.state(tree))


@nnx.jit
def train_and_evaluate(layer, x, mask):
    def loss(layer, x):
        y = layer(x, mask=mask)
        return jnp.sin(y).sum(), y

    (grads, dx), y = nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, x)
    return y, dx, nnx.to_pure_dict(grads), layer(x, use_running_average=True, mask=mask)


@pytest.mark.parametrize(
    ("options", "mask"),
    [
        ({}, None),
        ({"axis": (-1,)}, None),
        ({"axis": 1, "momentum": 0.6, "epsilon": 0.1, "use_bias": False}, None),
        ({"use_scale": False, "use_fast_variance": False, "momentum": 0.5}, MASK),
    ],
)
def test_outputs_gradients_and_statistics_are_those_of_flax(options, mask):
    ours, theirs = layers(**options)
    assert_close(train_and_evaluate(ours, X, mask), train_and_evaluate(theirs, X, mask))
    assert_close(contents(ours), contents(theirs))


@pytest.mark.parametrize("use_running_average", [False, True])
@pytest.mark.parametrize(
    ("x_dtype", "options"),
    [
        (jnp.bfloat16, {}),
        (jnp.bfloat16, {"param_dtype": jnp.bfloat16}),
        (jnp.float32, {"dtype": jnp.bfloat16}),
        (jnp.int32, {}),
        (jnp.bfloat16, {"promote_dtype": lambda arrays, dtype: arrays}),
    ],
)
def test_dtypes_are_those_of_flax(x_dtype, options, use_running_average):
    call = nnx.jit(lambda layer: layer(jnp.asarray(X, x_dtype), use_running_average))
    ours, theirs = map(call, layers(**options))
    assert ours.dtype == theirs.dtype
    assert_close(ours, theirs, 2**-6 if "dtype" in options else 5e-6)


def test_modes_are_switched_as_in_flax():
    model = nnx.Sequential(layers()[0])

    def moves(module):
        before = np.array(model.layers[0].mean[...])
        module(X)
        return (model.layers[0].mean[...] != before).all()

    assert moves(model)
    assert not moves(nnx.view(model, use_running_average=True))
    model.eval()
    assert not moves(model)
    model.train()
    assert moves(model)


def test_the_state_of_a_flax_layer_loads():
    ours, theirs = BatchNorm(3, rngs=nnx.Rngs(1)), layers(momentum=0.5)[1]
    theirs(X)
    assert jax.tree.structure(nnx.state(ours)) == jax.tree.structure(nnx.state(theirs))
    nnx.update(ours, nnx.state(theirs))
    assert_close(ours(X, True), theirs(X, True))


@pytest.mark.parametrize("x", [X, X[:, 0]], ids=["batches", "single_samples"])
def test_statistics_are_shared_over_axis_name(x):
    def call(layer):
        graph, state = nnx.split(layer)

        def apply(x):
            copy = nnx.merge(graph, state, copy=True)
            return copy(x), contents(copy)

        return jax.jit(jax.vmap(apply, axis_name="batch"))(x)

    assert_close(*map(call, layers(axis_name="batch", momentum=0.5)))


def test_the_running_variance_can_be_that_of_pytorch():
    layer = BatchNorm(3, momentum=0.0, unbiased_running_var=True, rngs=nnx.Rngs(0))
    layer(X)
    assert_close(layer.var[...], X.var((0, 1), ddof=1))


def test_a_batch_that_is_not_finite_leaves_the_statistics():
    layer = layers()[0]
    before = contents(layer)
    layer(X * np.nan)
    assert_same_bits(contents(layer), before)


@pytest.mark.parametrize(
    "options",
    [
        {"axis_index_groups": [[0], [1]]},
        {"axis": (1, 2)},
        {"momentum": 1.5},
        {"epsilon": -1},
        {"use_running_average": None},
        {"backend": "gpu"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_cannot_be_matched_is_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} "):
        BatchNorm(3, rngs=nnx.Rngs(0), **options)(X)


def test_float16_does_not_round_the_statistics():
    layer = BatchNorm(1, dtype=jnp.float16, momentum=0.0, rngs=nnx.Rngs(0))
    x = jnp.array([[-300.0], [300.0]])
    layer(x)
    assert_same_bits(layer(x, use_running_average=True), np.float16([[-1], [1]]))


@pytest.mark.parametrize("padding", [np.nan, np.inf])
def test_padding_that_is_not_finite_counts_as_zero(padding):
    (y, dx, *rest), (clean_y, clean_dx, *clean_rest) = (
        train_and_evaluate(layers()[0], np.where(MASK, X, np.float32(x)), MASK)
        for x in (padding, 0)
    )
    assert_close((y, dx, rest), (clean_y, np.where(MASK, clean_dx, 0), clean_rest), 0)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_batch_that_is_split_over_a_mesh(kind):
    ours, theirs = layers()
    x = jax.device_put(X, jax.NamedSharding(make_mesh(kind, i=2), jax.P("i")))
    assert_close(train_and_evaluate(ours, x, MASK), train_and_evaluate(theirs, X, MASK))
    assert_close(contents(ours), contents(theirs))
