"""Reading the float32 weights back out of a state."""

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

from jaxopt_kernels._src.base.dtypes import is_16_bit
from jaxopt_kernels._src.base.types import Params, Path, PyTree, State
from jaxopt_kernels._src.step import members
from jaxopt_kernels._src.storage.masters import master_holders, masters_in
from jaxopt_kernels._src.storage.precision import Precision
from jaxopt_kernels._src.tables.stale_rows import stale_rows
from jaxopt_kernels._src.tables.state import CatchUpState


def master_params(state: State, params: Params) -> Params:
    """`params` with each 16-bit leaf in float32, with the digits that its master holds.

    Args:
        state: The state of one of this library's optimizers or of `mixed_precision`, or that of a
            chain, partition or other wrapper around them.
        params: The params that this state steps. If tables catch up, call `catch_up` first: a
            stale row raises or, under `jit`, is NaN.

    Returns:
        A tree like `params`, in buffers of its own. Where a parameter was edited since the last
            step, it holds the parameter's own value.

    >>> import jax.numpy as jnp, jaxopt_kernels as jk
    >>> tx, params = jk.momentum(2.0**-10), jnp.ones((), jnp.bfloat16)
    >>> params, state = jk.step(tx, 1.0, tx.init(params), params)
    >>> float(params), float(jk.master_params(state, params))
    (1.0, 0.9990234375)
    """
    if not master_holders(state):
        raise ValueError(
            "state holds no state of a jaxopt_kernels optimizer or of mixed_precision. Call "
            "master_params(state, params) with the state that tx.init or tx.update returned."
        )
    masters = masters_in(state, params, "Pass the params that this state steps.")

    def widen(path: Path, param: PyTree) -> PyTree:
        if not is_16_bit(getattr(param, "dtype", None)):
            return jnp.copy(param) if isinstance(param, jax.Array) else param
        return Precision().format_of(jnp.asarray(param), masters.get(path)).load()

    stale = _stale(state, params)

    def export(path: Path, param: PyTree) -> PyTree:
        wide = widen(path, param)
        if path not in stale:
            return wide
        by_row = jnp.expand_dims(stale[path], range(stale[path].ndim, wide.ndim))
        return jnp.where(by_row, jnp.nan, wide)

    return jax.tree.map_with_path(export, params)


def _stale(state: State, params: Params) -> dict[Path, jax.Array]:
    """Each table's stale rows, where they are traced. Known ones raise."""
    traced: dict[Path, jax.Array] = {}
    for own in members.parts_of_type(state, CatchUpState):
        for path, is_stale, _ in stale_rows(own, params):
            if isinstance(is_stale, jax.core.Tracer):
                traced[path] = is_stale
            elif is_stale.any():
                raise ValueError(
                    f"{is_stale.sum()} rows of params{keystr(path)} have not caught up. First call "
                    "params, state = jk.catch_up(tx, state, params)."
                )
    return traced
