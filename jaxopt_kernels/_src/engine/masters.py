"""Reading the float32 weights back out of a state."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

from jaxopt_kernels._src.base import dtypes as precision


def is_own_state(node: Any) -> bool:
    return (
        isinstance(node, tuple) and hasattr(node, "master") and hasattr(node, "consecutive_skips")
    )


def master_params(state: Any, params: Any) -> Any:
    """`params` with each 16-bit leaf in float32, with the digits that its master holds.

    `state` may be that of a chain, partition or other wrapper around this library's optimizers.
    Where a parameter was edited since the last step, its own value is returned.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> tx, params = jk.momentum(2.0**-10), jnp.ones((), jnp.bfloat16)
    >>> params, state = jk.step(tx, 1.0, tx.init(params), params)
    >>> float(params), float(jk.master_params(state, params))
    (1.0, 0.9990234375)
    """
    ours = list(filter(is_own_state, jax.tree.leaves(state, is_leaf=is_own_state)))
    if not ours:
        raise ValueError(
            "state holds no state of a jaxopt_kernels optimizer. Call master_params(state, params) "
            "with the state that tx.init or tx.update returned."
        )
    masters = {path: x for own in ours for path, x in jax.tree.leaves_with_path(own.master)}
    leaves = dict(jax.tree.leaves_with_path(params))
    for path, master in masters.items():
        param = leaves.get(path)
        if not precision.is_16_bit(getattr(param, "dtype", None)) or (
            jnp.shape(leaves[path]) != master.shape
        ):
            raise ValueError(
                f"state has a master of shape {master.shape} for params{keystr(path)}, which is "
                "not a 16-bit array of that shape. Pass the params that this state steps."
            )

    def widen(path: Any, param: Any) -> Any:
        if not precision.is_16_bit(getattr(param, "dtype", None)):
            return param
        if path not in masters:
            return jnp.asarray(param, jnp.float32)
        return precision.trusted_weights(jnp.asarray(masters[path]), jnp.asarray(param))

    return jax.tree.map_with_path(widen, params)
