import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    NATIVE,
    assert_close,
    assert_same_bits,
    densified,
    each_road,
    lowered,
    minus,
    needs_native,
    random_tree,
    run,
)

import jaxopt_kernels as jk

LABELS = {"b": "bias", "w": "kernel"}
GRADS = [random_tree(seed) for seed in range(1, 5)]


@each_road
@pytest.mark.parametrize(
    "labels",
    [LABELS, lambda p: jax.tree.map(lambda x: "bias" if x.ndim == 1 else "kernel", p), "kernel"],
    ids=["tree", "function", "prefix"],
)
def test_it_has_optax_s_state_and_numbers(labels, step):
    groups = {"bias": optax.adam(0.1), "kernel": jk.lamb(0.1)}
    params, state = run(
        jk.partition(groups, labels, max_grad_norm=2.0), random_tree(0), GRADS, step
    )
    chain = optax.chain(optax.clip_by_global_norm(2.0), optax.partition(groups, labels))
    expected, (_, expected_state) = run(chain, random_tree(0), GRADS)
    assert jax.tree.structure(state) == jax.tree.structure(expected_state)
    assert_close((params, state), (expected, expected_state))


@needs_native
def test_it_stays_fused_and_writes_no_clipped_gradient():
    groups = {
        "bias": jk.momentum(0.1, backend=NATIVE),
        "kernel": jk.lamb(0.1, skip_nonfinite=True, backend=NATIVE),
    }
    tx, params = jk.partition(groups, LABELS, max_grad_norm=1.0), random_tree(0)
    text = lowered(lambda *x: jk.step(tx, *x), GRADS[0], tx.init(params), params)
    calls = [
        text.count(f"@jk_{name}") for name in ("sum_squares", "all_finite", "momentum", "lamb")
    ]
    assert calls == [1, 0, 1, 1]
    assert all(
        "custom_call" in x or "func." in x or "return" in x
        for x in text.splitlines()
        if "7x3xf32" in x
    )


@each_road
@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["known", "hidden"])
def test_one_member_s_check_skips_all(wrap, limit, step):
    groups = {"bias": optax.adam(0.1), "kernel": wrap(jk.adamw(0.1, skip_nonfinite=True))}
    tx = jk.partition(groups, LABELS, max_grad_norm=limit)
    bad = [GRADS[0] | {name: GRADS[0][name] * np.nan} for name in LABELS]
    params, state = run(tx, random_tree(0), [GRADS[0], *bad, GRADS[1]], step)
    assert_same_bits(params, run(tx, random_tree(0), GRADS[:2], step)[0])
    assert optax.tree.get(state, "skipped") == 2


def test_16_bit_gradients_are_clipped_without_being_rounded():
    tx = jk.partition(
        {"bias": jk.momentum(0.1), "kernel": jk.momentum(0.1)}, LABELS, max_grad_norm=1
    )
    params, grads = random_tree(0, jnp.bfloat16), [random_tree(1, jnp.bfloat16)]
    moved = [
        jk.master_params(*run(x, params, grads, jk.step)[::-1])
        for x in (tx, jk.momentum(0.1, max_grad_norm=1))
    ]
    assert_close(*(minus(x, params) for x in moved))


@pytest.mark.parametrize(
    "wrap", [lambda tx: tx, jk.mixed_precision], ids=["bare", "mixed_precision"]
)
def test_the_tables_of_several_members_catch_up(wrap):
    def made(around):
        inner = jk.partition({0: around(jk.momentum(0.1))}, 0)
        return wrap(jk.partition({0: inner, 1: around(jk.momentum(0.02, 0.5))}, [0, 1]))

    tx, first = made(lambda tx: jk.lazy_rows(tx, catch_up=True)), [jnp.ones(9, jnp.bfloat16)] * 2
    grads = [[jk.RowSparse([k], [1.0], 9)] * 2 for k in (1, 2, 3, 1)]

    def step(tx, grads, state, params):
        params, state = jk.catch_up(tx, state, params, [x.ids for x in grads])
        return jk.step(tx, grads, state, params)

    params, state = jk.catch_up(tx, *run(tx, first, grads, step)[::-1], [..., ...])
    dense = run(made(lambda tx: tx), first, list(map(densified, grads)), jk.step)
    assert_close(jk.master_params(state, params), jk.master_params(*dense[::-1]))


def test_what_is_refused():
    groups, params = {"bias": optax.sgd(0.1), "kernel": jk.lamb(0.1)}, random_tree(0)
    tx = jk.partition(groups, LABELS)
    with pytest.raises(TypeError, match=r"The order is partition\(transforms, labels\)"):
        jk.partition(["bias"], groups)
    with pytest.raises(ValueError, match=r"labels\['b'\] is 'bais', but transforms has only"):
        jk.partition(groups, LABELS | {"b": "bais"}).init(params)
    with pytest.raises(TypeError, match="must be the PartitionState of the groups"):
        jk.step(tx, params, groups["kernel"].init(params), params)
    with pytest.raises(ValueError, match="labels must have the structure"):
        jk.step(tx, {"b": params["b"]}, tx.init(params), params)
    with pytest.raises(TypeError, match="would skip its own group alone"):
        run(jk.partition({0: optax.apply_if_finite(optax.sgd(0.1), 1)}, 0), params, GRADS)
    with pytest.raises(TypeError, match="catch_up needs the transformation"):
        jk.catch_up(tx, tx.init(params), params)
    with pytest.raises(TypeError, match=r"params\['b'\] has 16 bits.*jk.mixed_precision"):
        run(tx, random_tree(0, jnp.bfloat16), GRADS, jk.step)
