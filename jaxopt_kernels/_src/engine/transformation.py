"""Updating and applying in one call."""

from typing import Any

import optax

from jaxopt_kernels._src.engine.optimizer import own_optimizer


def step(
    tx: optax.GradientTransformation, grads: Any, state: Any, params: Any, **extra: Any
) -> tuple[Any, Any]:
    """`tx.update` followed by `optax.apply_updates`. Every parameter keeps its dtype.

    Args:
        tx: Any optax transformation.
        grads: The gradients, shaped like `params`.
        state: The transformation's state.
        params: The parameters.
        **extra: Passed on to `tx.update`. This library's optimizers read `skip_update`;
            optax's own transformations ignore it.

    Returns:
        The new parameters and the new state.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> tx, params = jk.momentum(0.5), jnp.ones(2)
    >>> params, state = jk.step(tx, jnp.ones(2), tx.init(params), params)
    >>> params.tolist()
    [0.5, 0.5]
    """
    if ours := own_optimizer(tx):
        return ours.step(grads, state, params, **extra)
    if isinstance(tx, optax.GradientTransformation):  # MultiSteps is not one, and takes extras.
        tx = optax.with_extra_args_support(tx)
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state
