"""The Python side of lamb_moments.cc."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_kernels._src.native import library


def lamb_moments(
    skip: ArrayLike,
    coefficients: Sequence[ArrayLike],
    decays: Sequence[ArrayLike],
    leaves: Sequence[tuple[jax.Array, jax.Array, jax.Array, jax.Array]],
    ids: Sequence[jax.Array | None],
) -> tuple[list[tuple[jax.Array, jax.Array]], jax.Array]:
    """From each leaf's (p, g, m, v), its new (m, v) and a row (|p|², |u|²).

    Where a leaf has `ids`, its g holds the rows of those ascending ids, and the others are zero.
    """
    dtype = leaves[0][0].dtype
    results = [jax.ShapeDtypeStruct((len(leaves), 2), dtype)]
    results += [jax.ShapeDtypeStruct(x.shape, dtype) for leaf in leaves for x in leaf[2:]]
    in_place = {5 + 4 * i + k: 1 + 2 * i + k for i in range(len(leaves)) for k in (0, 1)}
    squared_norms, *moments = library.ffi_call("jk_lamb_moments", results, in_place)(
        jnp.asarray(skip),
        jnp.asarray(coefficients, dtype),
        jnp.asarray(decays, dtype),
        *(x for leaf in leaves for x in leaf),
        *(rows for rows in ids if rows is not None),
        sparse_leaves=np.array([i for i, rows in enumerate(ids) if rows is not None], np.int64),
    )
    return list(zip(moments[::2], moments[1::2], strict=True)), squared_norms
