"""`interop.linen.BatchNorm` beside flax's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh, sharded
from flax import linen
from support import LAYER_BACKENDS, assert_close, assert_same_bits

from jaxopt_kernels.interop.linen import BatchNorm

X = np.random.default_rng(0).normal(1, 2, (4, 3, 2)).astype("f")
MASK = np.array([[True], [False], [True]])
KEY = jax.random.key(0)


def layers(**options):
    options |= dict.fromkeys(["scale_init", "bias_init"], linen.initializers.normal(1.0))
    return [cls(**{"momentum": 0.75} | options) for cls in (BatchNorm, linen.BatchNorm)]


def train(layer, variables, x, mask=None):
    return layer.apply(variables, x, False, mask=mask, mutable="batch_stats")


def everything(layer, x, mask=None, train=train):
    """A fresh layer's variables, its training step with gradients, and then its inference."""

    @jax.jit
    def run(variables, x):
        def loss(variables, x):
            y, new = train(layer, variables, x, mask)
            return jnp.sin(y).sum(), (y, new)

        grads, (y, new) = jax.grad(loss, (0, 1), has_aux=True)(variables, x)
        return grads, y, new, layer.apply(variables | new, x, True)

    variables = jax.jit(lambda: layer.init(KEY, np.ones(x.shape, x.dtype), False))()
    return variables, run(variables, x)


@pytest.mark.parametrize(
    ("options", "mask"),
    [
        ({"axis": 1, "epsilon": 0.1, "use_bias": False}, None),
        ({"use_scale": False, "use_fast_variance": False}, MASK),
        ({"axis": (2, 1)}, np.arange(4).reshape(4, 1, 1)),
        ({"axis": [0, -1]}, None),
    ],
)
def test_variables_outputs_gradients_and_statistics_are_those_of_flax(options, mask):
    assert_close(*(everything(layer, X, mask) for layer in layers(**options)), 2e-5)


@pytest.mark.parametrize("backend", LAYER_BACKENDS)
def test_each_back_end(backend):
    ours, theirs = layers()
    assert_close(everything(ours.clone(backend=backend), X), everything(theirs, X))


def test_a_model_names_its_variables_as_before():
    class Model(linen.Module):
        norm: type

        @linen.compact
        def __call__(self, x):
            return self.norm(use_running_average=False)(linen.Dense(2)(x))

    assert_same_bits(*(jax.jit(Model(cls).init)(KEY, X) for cls in (BatchNorm, linen.BatchNorm)))


@pytest.mark.parametrize("use_running_average", [False, True])
@pytest.mark.parametrize(
    ("x_dtype", "options"),
    [
        (jnp.bfloat16, {}),
        (jnp.bfloat16, {"param_dtype": jnp.bfloat16}),
        (jnp.bfloat16, {"use_scale": False, "use_bias": False}),
        (jnp.float32, {"dtype": jnp.bfloat16}),
        (jnp.int32, {"use_scale": False, "use_bias": False}),
    ],
)
def test_dtypes_are_those_of_flax(x_dtype, options, use_running_average):
    x = jnp.asarray(X, x_dtype)
    ours, theirs = (
        jax.eval_shape(layer.init_with_output, KEY, x)
        for layer in layers(use_running_average=use_running_average, **options)
    )
    assert ours == theirs


def under_vmap(layer, variables, x, mask):
    return jax.vmap(functools.partial(train, layer, variables), 0, (0, None), "i")(x)


def under_shard_map(layer, variables, x, mask):
    specs = (jax.P(), jax.P("i")), (jax.P("i"), jax.P())
    return sharded(functools.partial(train, layer, mask=mask), make_mesh(i=2), *specs)(variables, x)


@pytest.mark.parametrize(
    ("how", "x", "mask"),
    [(under_vmap, X, None), (under_vmap, X[:, 0], None), (under_shard_map, X, MASK)],
)
def test_statistics_are_shared_over_axis_name(how, x, mask):
    assert_close(*(everything(layer, x, mask, how) for layer in layers(axis_name="i")), 2e-5)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_batch_that_is_split_over_a_mesh(kind):
    ours, theirs = layers()
    x = jax.device_put(X, jax.NamedSharding(make_mesh(kind, i=2), jax.P("i")))
    assert_close(everything(ours, x, MASK), everything(theirs, X, MASK), 2e-5)


def test_padding_that_is_not_finite_reaches_no_gradient():
    layer = layers()[0]
    dirty, clean = (everything(layer, np.where(MASK, X, np.float32(x)), MASK) for x in (np.nan, 0))
    assert_close(dirty[1][1:3], clean[1][1:3], 0)
    assert_close(dirty[1][0][0], clean[1][0][0], 0)


def test_the_running_variance_can_be_that_of_pytorch():
    layer = BatchNorm(momentum=0.0, unbiased_running_var=True)
    _, new = train(layer, layer.init(KEY, X, True), X)
    assert_close(new["batch_stats"]["var"], X.var((0, 1), ddof=1))


@pytest.mark.parametrize(
    "options",
    [{"axis_index_groups": [[0], [1]]}, {"axis": 3}, {"momentum": 1.5}, {"backend": "gpu"}],
    ids=lambda options: next(iter(options)),
)
def test_what_cannot_be_matched_is_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} "):
        BatchNorm(**options).init(KEY, X, False)
