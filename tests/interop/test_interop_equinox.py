"""`interop.equinox.BatchNorm` beside equinox's own."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh, sharded
from support import assert_close, assert_same_bits

import jaxopt_kernels as jk
from jaxopt_kernels.interop.equinox import (
    BatchNorm,
    fold_batch_norm,
    reestimate_batch_norm,
    running_statistics,
)

X = np.random.default_rng(0).normal(1, 2, (4, 3, 2)).astype("f")
CLASSES = BatchNorm, eqx.nn.BatchNorm
each_mode = pytest.mark.parametrize("mode", ["batch", "ema"])


def made(cls, axis_name="i", **options):
    layer, state = eqx.nn.make_with_state(cls)(3, axis_name, momentum=0.75, **options)
    return jax.tree.map(
        lambda x: x + np.arange(3, dtype=x.dtype) if eqx.is_array(x) else x, layer
    ), state


def batched(layer, x, state):
    return jax.vmap(layer, (0, None), (0, None), "i")(x, state)


@eqx.filter_jit
def two_steps_and_inference(layer, state, x, apply=batched):
    def loss(inputs, state):
        y, state = apply(*inputs, state)
        return jnp.sin(y).sum(), (y, state)

    results = []
    for batch in (x, 2 * x - 1):
        grads, (y, state) = eqx.filter_grad(loss, has_aux=True)((layer, batch), state)
        results.append((y, jax.tree.leaves((grads, state))))
    return results, apply(eqx.nn.inference_mode(layer), x, state)[0]


@each_mode
@pytest.mark.parametrize(
    ("x", "options"), [(X, {}), (X[..., 0], {"channelwise_affine": False, "eps": 0.1})]
)
def test_outputs_gradients_and_state_are_those_of_equinox(x, options, mode):
    ours, theirs = (two_steps_and_inference(*made(cls, mode=mode, **options), x) for cls in CLASSES)
    assert_close(ours, theirs, 2e-5)


@each_mode
def test_a_batch_that_is_split_over_a_mesh(mode):
    def on_shards(layer, x, state):
        arrays, rest = eqx.partition(layer, eqx.is_array)
        specs = (jax.P(), jax.P("d"), jax.P()), (jax.P("d"), jax.P())
        # JAX's check cannot follow a sum over vmap's axis, in equinox's own layer either.
        mapped = sharded(
            lambda a, *b: batched(eqx.combine(a, rest), *b), make_mesh(d=2), *specs, check_vma=False
        )
        return mapped(arrays, x, state)

    theirs = two_steps_and_inference(*made(eqx.nn.BatchNorm, mode=mode), X)
    ours = two_steps_and_inference(*made(BatchNorm, ("i", "d"), mode=mode), X, on_shards)
    assert_close(ours, theirs, 2e-5)
    x = jax.device_put(X, jax.NamedSharding(make_mesh(d=2), jax.P("d")))
    assert_close(two_steps_and_inference(*made(BatchNorm, mode=mode), x), theirs, 2e-5)


@each_mode
def test_masked_samples_count_for_nothing(mode):
    def padded(layer, x, state):
        x, valid = jnp.concatenate([x, x[:1] * np.nan]), jnp.arange(len(x) + 1) < len(x)
        y, state = jax.vmap(lambda x, mask: layer(x, state, mask=mask), 0, (0, None), "i")(x, valid)
        return y[:-1], state

    def without_input_gradients(layer, x, state):
        return padded(layer, jax.lax.stop_gradient(x), state)

    ours = two_steps_and_inference(*made(BatchNorm, mode=mode), X, without_input_gradients)
    theirs = two_steps_and_inference(
        *made(eqx.nn.BatchNorm, mode=mode),
        X,
        lambda layer, x, state: batched(layer, jax.lax.stop_gradient(x), state),
    )
    assert_close(ours, theirs, 2e-5)


@pytest.mark.parametrize(("mode", "inference"), [("batch", False), ("batch", True), ("ema", True)])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_the_output_has_the_dtype_of_equinox(dtype, affine, inference, mode):
    options = {"dtype": dtype, "channelwise_affine": affine, "inference": inference, "mode": mode}
    x = jnp.asarray(X, jnp.bfloat16)
    (ours, state), (theirs, _) = (
        eqx.filter_eval_shape(batched, layer, x, state)
        for layer, state in (made(cls, **options) for cls in CLASSES)
    )
    assert ours.dtype == theirs.dtype
    assert jnp.bfloat16 not in [leaf.dtype for leaf in jax.tree.leaves(state)]


@each_mode
def test_a_saved_model_of_equinox_loads(mode, tmp_path):
    layer, state = made(eqx.nn.BatchNorm, mode=mode)
    _, state = eqx.filter_jit(batched)(layer, X, state)
    eqx.tree_serialise_leaves(tmp_path / "model", (layer, state))
    ours = eqx.tree_deserialise_leaves(tmp_path / "model", made(BatchNorm, mode=mode))
    assert_close(ours[0](X[0], ours[1], inference=True)[0], layer(X[0], state, inference=True)[0])


@each_mode
@pytest.mark.parametrize("factor", [np.nan, 1e20])
def test_a_batch_that_is_not_finite_shows_and_leaves_the_state(mode, factor):
    layer, state = made(BatchNorm, mode=mode)
    y, after = eqx.filter_jit(batched)(layer, X * np.float32(factor), state)
    assert np.isnan(y).all()
    assert_same_bits(after, state)


def forward(model, state, x):
    return batched(model, x, state)[1]


@each_mode
@pytest.mark.parametrize("cls", CLASSES, ids=["ours", "theirs"])
def test_reestimating_and_folding(cls, mode):
    def build():
        linear = eqx.nn.Conv1d(3, 3, 1, key=jax.random.key(0))
        frozen, norm = (
            cls(3, "i", inference=x, mode=m) for x, m in [(True, "batch"), (False, mode)]
        )
        return eqx.nn.Sequential([frozen, linear, norm])

    model, old = eqx.nn.make_with_state(build)()
    state = reestimate_batch_norm(forward, model, old, [X[:1], X * np.nan, X[1:]])
    frozen, linear, norm = model.layers
    inputs = batched(frozen, X, old)[0]
    hidden = np.float64(jax.vmap(linear)(inputs))
    stats = running_statistics(norm, state)
    assert_close(tuple(stats), (hidden.mean((0, 2)), hidden.var((0, 2))), 2e-5)
    assert_same_bits(running_statistics(frozen, state), running_statistics(frozen, old))

    folded = jk.fold_batch_norm(linear.weight, linear.bias, norm.weight, norm.bias, stats, axis=0)
    linear = eqx.tree_at(lambda x: (x.weight, x.bias), linear, folded)
    assert_close(jax.vmap(linear)(inputs), batched(eqx.nn.inference_mode(model), X, state)[0])


@pytest.mark.parametrize("cls", CLASSES, ids=["ours", "theirs"])
@each_mode
def test_reestimating_refuses_a_layer_that_is_applied_twice(cls, mode):
    def twice(model, state, x):
        return forward(model, forward(model, state, x), x + 10)

    with pytest.raises(ValueError, match="model is applied more than once"):
        reestimate_batch_norm(twice, *made(cls, mode=mode), [X])


@each_mode
def test_reestimating_counts_every_batch_and_leaves_a_layer_that_is_not_reached(mode):
    def build():
        return [BatchNorm(1, "i", momentum=0.9999999, mode=mode) for _ in range(2)]

    model, old = eqx.nn.make_with_state(build)()
    batches = np.float32([[[-1], [1]], [[9], [11]]])
    state = reestimate_batch_norm(lambda model, *a: forward(model[0], *a), model, old, batches)
    assert_close(np.ravel(running_statistics(model[0], state)), np.array([5, 26]))
    assert_same_bits(state.substate(model[1]), old.substate(model[1]))
    with pytest.raises(ValueError, match="no BatchNorm in training mode"):
        reestimate_batch_norm(forward, eqx.nn.inference_mode(model), old, batches)


@each_mode
def test_reestimating_behind_a_layer_that_its_call_freezes(mode):
    def behind(model, state, x):
        x, state = batched(lambda *args: model[0](*args, inference=True), x, state)
        return forward(model[1], state, x)

    model, old = eqx.nn.make_with_state(lambda: [BatchNorm(3, "i", mode=mode) for _ in "ab"])()
    old = eqx.filter_jit(forward)(model[0], old, 2 * X)
    state = reestimate_batch_norm(behind, model, old, [X])
    assert_close(running_statistics(model[0], state), running_statistics(model[0], old))
    expected = X.var((0, 2)) / running_statistics(model[0], old).var
    assert_close(running_statistics(model[1], state).var, expected, 1e-5)


def test_folding_gives_a_convolution_the_bias_that_it_lacks():
    conv = eqx.nn.Conv1d(2, 2, 1, use_bias=False, key=jax.random.key(0))
    norm, state = eqx.nn.make_with_state(BatchNorm)(2, "i", eps=0, mode="ema")
    state = state.set(norm.ema_state_index, (jnp.array([1.0, 5]), jnp.ones(2)))
    assert fold_batch_norm(conv, norm, state)(jnp.zeros((2, 2))).tolist() == [[-1, -1], [-5, -5]]
    assert (conv.bias, conv.use_bias) == (None, False)
    with pytest.raises(TypeError, match="must be equinox's Linear"):
        fold_batch_norm(norm, conv, state)


@pytest.mark.parametrize(
    ("cls", "options", "x"),
    [
        (eqx.nn.Linear, {"use_bias": False}, X[0, :, 0]),
        (eqx.nn.Conv2d, {"kernel_size": 1, "groups": 3}, X[0, ..., None]),
        (eqx.nn.ConvTranspose1d, {"kernel_size": 3, "use_bias": False}, X[0]),
    ],
)
def test_a_folded_layer_does_the_work_of_both(cls, options, x):
    layer = cls(3, 3, key=jax.random.key(0), **options)
    norm, state = made(eqx.nn.BatchNorm, mode="batch", eps=0.5)
    state = eqx.filter_jit(forward)(norm, state, X)
    assert_close(fold_batch_norm(layer, norm, state)(x), norm(layer(x), state, inference=True)[0])


@each_mode
def test_reestimating_layers_that_are_stacked(mode):
    def build():
        return eqx.filter_vmap(lambda _: BatchNorm(3, "i", mode=mode))(jnp.arange(2))

    def each_on_its_own_input(model, state, x):
        return eqx.filter_vmap(forward)(model, state, jnp.stack([x, 2 * x]))

    model, state = eqx.nn.make_with_state(build)()
    state = reestimate_batch_norm(each_on_its_own_input, model, state, [X])
    assert_close(running_statistics(model, state).var, np.outer([1, 4], X.var((0, 2))), 2e-5)
