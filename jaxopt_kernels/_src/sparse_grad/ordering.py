"""Makes a table's gradient wait for every look-up in that table.

XLA steps a table in place only if all that reads it must come first, and otherwise copies it. A
gradient does not depend on a look-up that only feeds a metric, or in which the loss is linear.
"""

import collections
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from jaxopt_kernels._src.base.collectives import varying_axes


def late_results(jaxpr: Any, gradients: dict[int, int]) -> dict[int, list[int]]:
    """For each table, the results that use a look-up in it on which its gradient does not depend.

    `gradients` gives, for each table's index among the inputs, that of its gradient's values among
    the results.
    """
    tables = {jaxpr.invars[i]: i for i in gradients}
    # Sets of look-ups, as bits: those in each table, and those that each variable depends on.
    look_ups: dict[int, int] = collections.defaultdict(int)
    uses: dict[Any, int] = {}

    def used_by(atom: Any) -> int:
        return 0 if isinstance(atom, Literal) else uses.get(atom, 0)

    for number, equation in enumerate(jaxpr.eqns):
        used = functools.reduce(operator.or_, map(used_by, equation.invars), 0)
        read = [x for x in equation.invars if not isinstance(x, Literal) and x in tables]
        if read and [x.aval.shape for x in equation.outvars] == [read[0].aval.shape]:
            tables[equation.outvars[0]] = tables[read[0]]  # A cast, say, which XLA will fuse.
        else:
            for x in read:
                look_ups[tables[x]] |= 1 << number
                used |= 1 << number
        uses.update(dict.fromkeys(equation.outvars, used))

    results = list(map(used_by, jaxpr.outvars))
    missed = {table: look_ups[table] & ~results[own] for table, own in gradients.items()}
    return {
        table: [i for i, used in enumerate(results) if used & bits]
        for table, bits in missed.items()
        if bits
    }


def never(x: jax.Array) -> jax.Array:
    """A False for which XLA must first compute x."""
    if not (jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool):
        return jnp.asarray(False)
    total = lax.stop_gradient(x).real.astype(jnp.float32).sum()
    return (total > 1) & (total < 0)


def after(flags: Sequence[jax.Array], values: jax.Array) -> jax.Array:
    """The values, made to depend on flags that are all False."""
    flag = functools.reduce(operator.or_, flags, jnp.asarray(False))
    if axes := tuple(a for a in varying_axes(flag) if a not in varying_axes(values)):
        flag = lax.psum(flag.astype(jnp.int32), axes) > 0
    return jnp.where(flag, jnp.zeros_like(values), values)
