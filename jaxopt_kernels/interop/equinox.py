"""A layer that stands in for `equinox.nn.BatchNorm`. Importing this module imports equinox."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import keystr
from jax.typing import ArrayLike, DTypeLike

from jaxopt_kernels._src.base.arguments import FRACTION, NON_NEGATIVE, number
from jaxopt_kernels._src.base.dtypes import compute_dtype
from jaxopt_kernels._src.base.numerics import one_minus_power
from jaxopt_kernels._src.base.types import AxisName, PyTree
from jaxopt_kernels._src.norm import folding, layer_parts, reestimate
from jaxopt_kernels._src.norm.applications import layers_applied_once
from jaxopt_kernels._src.norm.batch_norm import BatchNormStats, check_stats_dtype
from jaxopt_kernels._src.norm.moments import Batch, nan_if_overflowed

__all__ = ["BatchNorm", "fold_batch_norm", "reestimate_batch_norm", "running_statistics"]

LinearLayer = TypeVar("LinearLayer", bound=eqx.nn.Linear | eqx.nn.Conv | eqx.nn.ConvTranspose)


class BatchNorm(eqx.nn.BatchNorm):
    """`eqx.nn.BatchNorm` in both its modes, computed by `jk.batch_norm`.

    Arguments, leaves and state are equinox's: the layer takes one sample with its channels first,
    under a `vmap` with `axis_name`. The statistics are in float32 or wider whatever `dtype` is, and
    a batch that is empty or not finite leaves the state as it was.

    >>> import equinox as eqx, jax, jax.numpy as jnp
    >>> from jaxopt_kernels.interop.equinox import BatchNorm
    >>> layer, state = eqx.nn.make_with_state(BatchNorm)(1, "batch", mode="batch")
    >>> batched = jax.vmap(layer, (0, None), (0, None), axis_name="batch")
    >>> y, state = batched(jnp.array([[1.0], [3.0]]), state)
    >>> print(y.ravel().round(3))
    [-1.  1.]
    """

    dtype: Any = eqx.field(static=True)

    def __init__(
        self,
        input_size: int,
        axis_name: AxisName,
        eps: float = 1e-5,
        channelwise_affine: bool = True,
        momentum: float = 0.99,
        inference: bool = False,
        dtype: DTypeLike | None = None,
        mode: str = "legacy",
    ) -> None:
        number("eps", eps, NON_NEGATIVE)
        number("momentum", momentum, FRACTION)
        super().__init__(
            input_size, axis_name, eps, channelwise_affine, momentum, inference, dtype, mode
        )
        self.dtype = jnp.result_type(float if dtype is None else dtype)
        zeros, wide = functools.partial(jnp.zeros, input_size), compute_dtype(self.dtype)
        if self.mode == "ema":
            self.ema_state_index = eqx.nn.StateIndex((zeros(wide), zeros(wide)))
        else:
            self.batch_state_index = eqx.nn.StateIndex((zeros(wide), zeros(wide) + 1))

    def __call__(
        self,
        x: ArrayLike,
        state: eqx.nn.State,
        *,
        key: jax.Array | None = None,
        inference: bool | None = None,
        mask: ArrayLike | None = None,
    ) -> tuple[jax.Array, eqx.nn.State]:
        """Returns the normalized sample and the new state.

        `mask` broadcasts to x, and selects what the statistics count without zeroing the output.
        """
        x, training = jnp.asarray(x), not (self.inference if inference is None else inference)
        by_batch, affine = training and self.mode == "batch", (self.weight, self.bias)
        # Equinox's result is as wide as the weights, or else as the averages if it uses them.
        floor = float if by_batch or self.channelwise_affine else self.dtype
        if training:
            state, ema = self._advance(
                Batch(x, 0, layer_parts.mask_for(x, mask), self.axis_name), state
            )
        y, _ = layer_parts.normalize(
            x,
            affine,
            ema if training else running_statistics(self, state),
            training=by_batch,
            axes=(0,),
            dtype=jnp.result_type(*jax.tree.leaves((x, affine)), floor),
            mask=mask,
            eps=self.eps,
            axis_name=self.axis_name,
        )
        return y, state

    def _advance(self, batch: Batch, state: eqx.nn.State) -> tuple[eqx.nn.State, BatchNormStats]:
        """The new state, and the moving average with this batch in it."""
        moments, (progress, old) = batch.moments(), _read(self, state)
        check_stats_dtype("The layer's state", old.var.dtype)
        batch.check_channels("The layer's state", old.var)
        is_first = progress if self.mode == "ema" else False

        def blend(running: jax.Array, new: jax.Array) -> jax.Array:
            new = new.ravel().astype(running.dtype)
            return jnp.where(is_first, new, self.momentum * running + (1 - self.momentum) * new)

        new = BatchNormStats(*map(blend, old, (moments.mean, nan_if_overflowed(moments.var))))
        # The channels share their count of batches, so they move together or not at all.
        usable = (moments.n > 0).all() & jnp.isfinite(jnp.stack(new)).all()
        moved = (False if self.mode == "ema" else progress + 1), new
        kept = jax.tree.map(functools.partial(jnp.where, usable), moved, (progress, old))
        return _write(self, state, *kept), new


def running_statistics(layer: eqx.nn.BatchNorm, state: eqx.nn.State) -> BatchNormStats:
    """The statistics that a layer normalizes by in inference.

    Args:
        layer: This module's `BatchNorm`, or equinox's own.
        state: The state of the model that holds it.

    Returns:
        A `BatchNormStats`. In mode "batch" it has equinox's correction for the first steps.

    >>> import equinox as eqx
    >>> from jaxopt_kernels.interop.equinox import BatchNorm, running_statistics
    >>> layer, state = eqx.nn.make_with_state(BatchNorm)(2, "batch", mode="batch")
    >>> running_statistics(layer, state).var.tolist()
    [1.0, 1.0]
    """
    progress, stats = _read(layer, state)
    return BatchNormStats(*(x / _filled(layer, progress, x) for x in layer_parts.widened(stats)))


def fold_batch_norm(layer: LinearLayer, norm: eqx.nn.BatchNorm, state: eqx.nn.State) -> LinearLayer:
    """`jk.fold_batch_norm` for equinox: one layer that does the work of both in inference.

    Args:
        layer: A `Linear`, a convolution or a transposed convolution.
        norm: The batch norm that follows it: this module's, or equinox's own.
        state: The state of the model that holds them.

    Returns:
        A layer like `layer`, which has a bias even if that had none.

    >>> import equinox as eqx, jax
    >>> from jaxopt_kernels.interop.equinox import BatchNorm, fold_batch_norm
    >>> conv = eqx.nn.Conv1d(3, 2, 1, use_bias=False, key=jax.random.key(0))
    >>> norm, state = eqx.nn.make_with_state(BatchNorm)(2, "batch", mode="batch")
    >>> fold_batch_norm(conv, norm, state).bias.shape
    (2, 1)
    """
    if not isinstance(layer, eqx.nn.Linear | eqx.nn.Conv | eqx.nn.ConvTranspose):
        raise TypeError(
            f"layer must be equinox's Linear, Conv or ConvTranspose, got {type(layer).__name__}. "
            "For another layer, pass its arrays to jk.fold_batch_norm."
        )
    stats = running_statistics(norm, state)
    weight, bias = folding.fold_batch_norm(
        layer.weight, layer.bias, norm.weight, norm.bias, stats, eps=norm.eps, axis=0
    )
    bias = bias.reshape(-1, *[1] * (weight.ndim - 2))
    folded = copy.copy(layer)
    # `tree_at` cannot set use_bias, which is static, and without which a convolution adds no bias.
    for name, value in {"weight": weight, "bias": bias, "use_bias": True}.items():
        object.__setattr__(folded, name, value)
    return folded


def reestimate_batch_norm(
    forward: Callable[[PyTree, eqx.nn.State, PyTree], eqx.nn.State],
    model: PyTree,
    state: eqx.nn.State,
    batches: Iterable[PyTree],
    *,
    weight: Callable[[PyTree], float] | None = None,
) -> eqx.nn.State:
    """`jk.reestimate_batch_norm` for an equinox model, with this module's layers or equinox's own.

    Args:
        forward: `forward(model, state, batch)` runs the model and returns its new state. It is
            jitted here. A layer that it applies twice is refused.
        model: The model. Layers in inference mode keep their statistics.
        state: Its state.
        batches: The data, which is read once.
        weight: As in `jk.reestimate_batch_norm`.

    Returns:
        The state, with each layer's mean and variance over all the batches.

    >>> import equinox as eqx, jax, jax.numpy as jnp
    >>> from jaxopt_kernels.interop import equinox as ours
    >>> model, state = eqx.nn.make_with_state(ours.BatchNorm)(1, "batch", mode="batch")
    >>> def forward(model, state, x):
    ...     return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)[1]
    >>> state = ours.reestimate_batch_norm(forward, model, state, [jnp.array([[1.0], [5.0]])])
    >>> print(f"{ours.running_statistics(model, state).var[0]:.3f}")
    4.000
    """

    def run(model: PyTree, state: eqx.nn.State, batch: PyTree) -> eqx.nn.State:
        state = forward(model, _copy(state), batch)
        if not isinstance(state, eqx.nn.State):
            raise TypeError(f"forward must return the new state alone, got {type(state).__name__}.")
        return state

    @eqx.filter_jit
    def update(model: PyTree, state: eqx.nn.State, stats: PyTree, batch: PyTree) -> PyTree:
        layers = _training_layers(model)

        def new_variances(variances: list[jax.Array]) -> list[jax.Array]:
            start = _copy(state)
            for layer, var in zip(layers.values(), variances, strict=True):
                progress, old = _read(layer, start)
                start = _write(layer, start, progress, (old.mean, var))
            new = run(model, start, batch)
            return [_read(layer, new)[1].var for layer in layers.values()]

        variances = {name: _read(layer, state)[1].var for name, layer in layers.items()}
        applied = layers_applied_once(new_variances, variances)
        # A layer that has seen one batch has that batch's statistics.
        trains: dict[str, ArrayLike] = dict.fromkeys(layers, True)
        new = run(model, _reset(layers, state, trains), batch)
        if applied != set(layers):  # One that is called with inference=True needs its state.
            trains |= {k: _has_trained(x, new) for k, x in layers.items() if k not in applied}
            new = run(model, _reset(layers, state, trains), batch)
        return {
            name: jax.tree.map(
                functools.partial(jnp.where, (trains[name] & _has_trained(layer, new))[..., None]),
                running_statistics(layer, new),
                stats[name],
            )
            for name, layer in layers.items()
        }

    layers = _training_layers(model)
    # NaN stays for what no batch reaches.
    unknown = {name: running_statistics(layer, state) for name, layer in layers.items()}
    unknown = jax.tree.map(lambda x: x * jnp.nan, unknown)
    step = functools.partial(update, model, state)
    measured = reestimate.reestimate_batch_norm(step, unknown, batches, weight=weight)
    state = _copy(state)
    for name, layer in layers.items():
        state = _write_measured(layer, state, measured[name])
    return state


def _training_layers(model: PyTree) -> dict[str, eqx.nn.BatchNorm]:
    def is_layer(node: PyTree) -> bool:
        return isinstance(node, eqx.nn.BatchNorm)

    nodes = jax.tree.leaves_with_path(model, is_layer)
    layers = {f"model{keystr(path)}": x for path, x in nodes if is_layer(x) and not x.inference}
    if not layers:
        raise ValueError(
            "model has no BatchNorm in training mode. Pass eqx.nn.inference_mode(model, False)."
        )
    return layers


def _copy(state: eqx.nn.State) -> eqx.nn.State:
    """`set` spends the object that it is called on."""
    return jax.tree.map(lambda x: x, state)


def _reset(
    layers: dict[str, eqx.nn.BatchNorm], state: eqx.nn.State, chosen: dict[str, ArrayLike]
) -> eqx.nn.State:
    """The state, with the chosen layers as if they had seen no batch."""
    state = _copy(state)
    for name, layer in layers.items():
        progress, old = _read(layer, state)
        progress = jnp.where(chosen[name], layer.mode == "ema", progress)
        zeroed = [jnp.where(jnp.expand_dims(chosen[name], -1), 0, x) for x in old]
        state = _write(layer, state, progress, zeroed)
    return state


def _write_measured(
    layer: eqx.nn.BatchNorm, state: eqx.nn.State, measured: BatchNormStats
) -> eqx.nn.State:
    before, olds = _read(layer, state)
    known = ~jnp.isnan(measured.var)
    trained = jnp.zeros_like(before) if layer.mode == "ema" else jnp.maximum(before, 1)
    progress = jnp.where(known.any(-1), trained, before)
    stats = jax.tree.map(
        functools.partial(jnp.where, known), measured, running_statistics(layer, state)
    )
    stored = [(x * _filled(layer, progress, x)).astype(olds.var.dtype) for x in stats]
    return _write(layer, state, progress, stored)


def _indices(layer: eqx.nn.BatchNorm) -> tuple[eqx.nn.StateIndex, eqx.nn.StateIndex]:
    """Of the layer's progress (whether it is yet to train, or its count), and of its averages."""
    if layer.mode == "ema":
        return layer.ema_first_time_index, layer.ema_state_index
    return layer.batch_counter, layer.batch_state_index


def _read(layer: eqx.nn.BatchNorm, state: eqx.nn.State) -> tuple[jax.Array, BatchNormStats]:
    progress, averages = map(state.get, _indices(layer))
    return progress, BatchNormStats(*averages)


def _write(
    layer: eqx.nn.BatchNorm, state: eqx.nn.State, progress: jax.Array, averages: Iterable[jax.Array]
) -> eqx.nn.State:
    first, second = _indices(layer)
    return state.set(first, progress).set(second, tuple(averages))


def _has_trained(layer: eqx.nn.BatchNorm, state: eqx.nn.State) -> jax.Array:
    progress, _ = _read(layer, state)
    return ~progress if layer.mode == "ema" else progress > 0


def _filled(layer: eqx.nn.BatchNorm, progress: jax.Array, like: jax.Array) -> ArrayLike:
    """The share of an average that batches have given."""
    if layer.mode == "ema":
        return 1.0
    count = progress.astype(like.dtype)[..., None]  # Layers may be stacked.
    return jnp.where(count == 0, 1, one_minus_power(float(layer.momentum), count))
