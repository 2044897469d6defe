"""`lr_scale` as a vector along axis 0."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from devices import collectives, make_mesh, sharded
from jax import P
from support import (
    assert_close,
    assert_same_bits,
    each_backend,
    each_road,
    minus,
    run,
)

import jaxopt_kernels as jk

SCALES = np.array([0.25, 0, 1, 2])
SIX_BYTES = {"master_weights": False, "state_dtype": jnp.bfloat16}
PARAMS, *GRADS = np.float32(np.random.default_rng(0).normal(size=(3, 4, 2, 6)))
ALONE = {
    "momentum": (jk.momentum, {}),
    "adamw": (jk.adamw, {}),
    "rowwise": (functools.partial(jk.adagrad, rowwise_mask=True), {"backend": "auto"}),
    "per_slice": (functools.partial(jk.lamb, per_slice_mask=True), {"backend": "auto"}),
}


@pytest.mark.parametrize("name", ALONE)
@each_backend
@each_road
def test_each_layer_steps_as_a_leaf_of_its_own_would(name, backend, step):
    make, options = ALONE[name]
    tx = make(0.1, weight_decay=0.1, lr_scale=SCALES, **{"backend": backend} | options)
    apart = make(0.1, weight_decay=0.1, lr_scale=list(SCALES), backend="xla")
    layers, *grads = (list(x[:, None]) for x in (PARAMS, *GRADS))
    expected = np.concatenate(run(apart, layers, grads)[0])
    assert_close(minus(run(tx, PARAMS, GRADS, step)[0], PARAMS), minus(expected, PARAMS), 2e-5)


@each_backend
@each_road
@pytest.mark.parametrize("shape", [(4,), (4, 0), (4, 70_001)])
def test_lamb_has_one_ratio_for_the_stack_unless_it_is_per_slice(shape, backend, step):
    start, grads = np.float32(np.random.default_rng(0).normal(size=(2, *shape)))
    whole = minus(run(jk.lamb(0.1), start, [grads])[0], start)
    moved = minus(
        run(jk.lamb(0.1, lr_scale=SCALES, backend=backend), start, [grads], step)[0], start
    )
    assert_close(moved, (whole.T * SCALES).T, 2e-5)


@each_backend
@each_road
@pytest.mark.parametrize("factory", [jk.momentum, jk.lamb])
@pytest.mark.parametrize("options", [{}, SIX_BYTES])
def test_at_zero_a_layer_keeps_its_bits_and_its_state_advances(factory, options, backend, step):
    start = [jnp.array([[1, 2, 3], [-0.0, 1, 2]], dtype) for dtype in ("float32", "bfloat16")]
    _, state = run(factory(0.5, **options), start, [start])
    tx = factory(0.5, weight_decay=0.5, lr_scale=np.array([1, 0]), backend=backend, **options)
    grads = [-1 - x for x in start]
    params, after = jax.jit(step, static_argnums=0)(tx, grads, state, start)
    assert_same_bits(*jax.tree.map(lambda x: x[1], [(params, after.master), (start, state.master)]))
    for new, old in zip(params + after[4], start + state[4], strict=True):
        assert (new[0] != old[0]).any()
    assert all(new[1, 2] != old[1, 2] for new, old in zip(after[4], state[4], strict=True))


@each_backend
def test_an_exact_step_on_a_row_sparse_gradient_takes_a_vector(backend):
    tx = jk.momentum(1.0, lr_scale=SCALES, backend=backend)
    table = run(tx, jnp.zeros((4, 2)), [jk.RowSparse([3, 0, 1], np.ones((3, 2)), 4)], jk.step)[0]
    assert table[:, 0].tolist() == [-0.25, 0, 0, -2]


def test_a_vector_may_be_a_prefix_a_function_s_result_or_traced():
    params = {"layers": [jnp.zeros(4), jnp.zeros((4, 2))], "head": jnp.zeros(3)}

    def moved(scales):
        tx = jk.momentum(1.0, lr_scale=scales)
        new = jk.step(tx, optax.tree.ones_like(params), tx.init(params), params)[0]
        return -new["layers"][0], -new["layers"][1][:, 1], -new["head"]

    scales, expected = {"layers": SCALES, "head": 0.5}, (SCALES, SCALES, np.full(3, 0.5))
    for result in (moved(scales), moved(lambda _: scales), jax.jit(moved)(scales)):
        assert_close(result, expected)
    injected = optax.inject_hyperparams(jk.momentum)(1.0, lr_scale=SCALES)
    assert_close(run(injected, jnp.zeros(4), [jnp.ones(4)])[0], -SCALES)


def first_step(grads, params, scales=SCALES, step=jk.step, **options):
    tx = jk.lamb(0.1, lr_scale=scales, **options)
    return step(tx, grads, tx.init(params), params)[0]


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@each_backend
@each_road
def test_on_a_mesh_nothing_is_gathered(kind, backend, step):
    mesh, specs = make_mesh(kind, a=2, b=2), [P("a", None, "b"), P(None, "b"), P(("b", "a"))]
    arrays = [
        [jax.device_put(x, jax.NamedSharding(mesh, s)) for s in specs] for x in (GRADS[0], PARAMS)
    ]
    function = jax.jit(functools.partial(first_step, step=step, backend=backend))
    compiled = function.lower(*arrays).compile()
    assert {kind for kind, _ in collectives(compiled)} == {"all-reduce"}
    assert_close(compiled(*arrays), [first_step(GRADS[0], PARAMS)] * 3)


@each_backend
def test_under_shard_map_each_shard_takes_its_own_layers(mesh, backend):
    specs, step = [P("i"), P(None, "i"), P()], functools.partial(first_step, backend=backend)
    mapped = sharded(functools.partial(step, axis_name="i"), mesh, (specs, specs), specs)
    assert_close(mapped([GRADS[0]] * 3, [PARAMS] * 3), [step(GRADS[0], PARAMS)] * 3)


def test_over_several_mapped_axes_the_vector_must_be_split_too():
    mesh, spec = make_mesh(a=2, b=2), P(("b", "a"))
    step = functools.partial(first_step, axis_name=("a", "b"))
    with pytest.raises(ValueError, match=r"4 numbers .* \(1, 2, 6\).*inside the shard_map"):
        sharded(step, mesh, spec, spec)(GRADS[0], PARAMS)
    assert_close(
        sharded(step, mesh, spec, spec)(GRADS[0], PARAMS, SCALES), first_step(GRADS[0], PARAMS)
    )


@each_road
@pytest.mark.parametrize(
    "wrap",
    [
        jk.lazy_rows,
        functools.partial(jk.lazy_rows, catch_up=True),
        # The gathered rows are as many as the table's, so the vector's length would fit them.
        lambda tx: jk.lazy_rows(optax.chain(optax.clip(1.0), tx)),
    ],
)
def test_a_lazy_table_refuses_a_vector(wrap, step):
    grad = jk.RowSparse([3, 3, 3, 2], np.ones((4, 2, 6)), 4)
    with pytest.raises(ValueError, match=r"lr_scale has .* lazy_rows .* takes only a number"):
        run(wrap(jk.adamw(0.1, lr_scale=SCALES)), PARAMS, [grad], step)


def test_so_it_does_one_that_a_function_returns_inside_a_chain():
    tx = jk.lazy_rows(optax.chain(optax.clip(1.0), jk.adamw(0.1, lr_scale=lambda _: SCALES)))
    with pytest.raises(ValueError, match="table's length"):
        run(tx, PARAMS, [jk.RowSparse([3, 3, 3, 2], np.ones((4, 2, 6)), 4)])


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optax.chain(optax.clip(1.0), tx)])
def test_layers_beside_a_lazy_table_take_one(wrap):
    tx = jk.lazy_rows(wrap(jk.momentum(1.0, lr_scale=[1, SCALES])))
    grads = [jk.RowSparse([1], [1.0], 3), jnp.ones(4)]
    assert_close(run(tx, [jnp.zeros(3), jnp.zeros(4)], [grads])[0], [np.array([0, -1, 0]), -SCALES])


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (np.ones(3), r"lr_scale has 3 numbers for params\['w'\], which has shape \(4, 2, 6\)"),
        (np.ones((4, 1)), r"lr_scale\['w'\] must be a number, or a vector"),
        (np.array([1, 1, -1, 1]), r"lr_scale\['w'\]\[2\] must be finite and at least 0"),
        (np.array([1, np.nan, 1, 1]), r"lr_scale\['w'\]\[1\] must be finite"),
        (np.ones(4, bool), "must hold numbers"),
        (jnp.ones(4, jnp.bfloat16), "too coarse"),
    ],
)
def test_vectors_that_do_not_fit(scales, message):
    with pytest.raises((TypeError, ValueError), match=message):
        first_step({"w": PARAMS}, {"w": PARAMS}, {"w": scales})
