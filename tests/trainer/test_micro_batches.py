import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import TABLES, assert_follows, batches, copied, plain, scores, start, trained
from support import assert_close, assert_same_bits

import jaxopt_kernels as jk


def masked(params, ids, targets, mask):
    """It is NaN for a micro-batch that is all padding."""
    return (mask * (scores(params, ids) - targets) ** 2).sum() / mask.sum()


def count(ids, targets, mask):
    return mask.sum()


@pytest.mark.parametrize("tables", [None, TABLES], ids=["dense", "tables"])
def test_weights_give_the_mean_over_examples(tables):
    trainer = jk.trainer(masked, jk.adamw(0.01), tables=tables, micro_batches=4, weight=count)
    data = [(*x, np.array([1, 1, 0, 0, 0, 1, 1, 1], bool)) for x in batches(3)]
    run, report = trainer.step(trainer.init(start()), *data[0])
    assert_close(report.loss, masked(start(), *data[0]))
    params = trainer.params(trained(trainer, run, data[1:]))
    assert_follows(params, plain(masked, optax.adamw(0.01), start(), data), start())


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_weights_that_are_all_0_or_not_valid_skip_the_step(micro_batches):
    trainer = jk.trainer(masked, jk.adamw(0.1), micro_batches=micro_batches, weight=count)
    run = trainer.init(start())
    for weight, value in [(0.0, 0), (-1.0, np.nan), (np.nan, np.nan)]:
        after, report = trainer.step(copied(run), *batches(1)[0], np.full(8, weight))
        np.testing.assert_equal(
            np.float32([report.skipped, report.loss, after.opt_state.skipped]), [1, value, 1]
        )
        assert_same_bits((after.stored_params, after.opt_state[3:]), (start(), run.opt_state[3:]))


def test_a_micro_batch_of_weight_0_leaves_the_model_s_state():
    def loss(w, total, x):
        return w * x.mean(), total + 1 / x.sum()

    trainer = jk.trainer(loss, jk.momentum(1.0), has_state=True, micro_batches=3, weight=jnp.sum)
    run, _ = trainer.step(trainer.init(0.0, 0.0), np.array([1.0, 0, 4]))
    assert_close((run.model_state, run.stored_params), (1.25, -17 / 5))


@pytest.mark.parametrize("key", [jax.random.key(0), jax.random.PRNGKey(0)], ids=["typed", "raw"])
def test_keys_are_split_and_scalars_are_shared(key):
    def loss(w, batch, key, scale):
        return w * scale, (batch["x"], jax.random.uniform(key), scale)

    trainer = jk.trainer(loss, jk.momentum(1.0), has_aux=True, micro_batches=2)
    _, report = trainer.step(trainer.init(0.0), {"x": np.arange(6), "y": None}, key, 3.0)
    draws = jax.vmap(jax.random.uniform)(jax.random.split(key))
    assert_close(report.aux, (np.arange(6).reshape(2, 3), draws, np.full(2, 3)))


def test_sums_are_float32():
    trainer = jk.trainer(lambda w, x: (w * x).sum(), jk.momentum(512.0), micro_batches=512)
    x = jnp.full(512, 2.0**-10, jnp.bfloat16).at[0].set(1)
    run, _ = trainer.step(trainer.init(jnp.bfloat16(0)), x)
    assert run.opt_state.master == -(1 + 511 / 1024)


def test_rows_that_are_drawn_by_the_model_s_key_are_up_to_date():
    def loss(table, key, x):
        key, own = jax.random.split(key)
        return jnp.square(table[jax.random.randint(own, (3,), 0, 40)] - x.mean()).sum(), key

    def final(tables):
        tx = jk.momentum(0.05)
        trainer = jk.trainer(loss, tx, has_state=True, tables=tables, micro_batches=2)
        run = trainer.init(start()["table"], jax.random.key(0))
        return trainer.params(trained(trainer, run, [(np.arange(4.0),)] * 12))

    assert_follows(final(True), final(None), start()["table"])
