"""What a call needs on a GPU beyond its own arrays. The C++ side is native/cuda/call.h."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

# As in native/cuda/grid.h and listing.h. A handler refuses scratch that is too small.
_DENSE_SHARE, _ROW_SHARE, _MOST_BLOCKS_OF_LEAF = 8192, 2048, 8192
_LEVEL_BITS, _MORE_BITS_IN_BAGS, _WARP = 4, 2, 32
_ALIGNMENT, _SUM_BYTES = 16, 8


class Listed(Protocol):
    """Terms, each of which belongs to a row of a table."""

    @property
    def ids(self) -> jax.Array | None: ...

    @property
    def sources(self) -> jax.Array | None: ...

    @property
    def num_rows(self) -> int: ...

    @property
    def row_shape(self) -> tuple[int, ...]: ...


class Work(NamedTuple):
    """What a kernel goes over."""

    tables: Sequence[Listed] = ()
    sizes: Sequence[int] = ()  # Of the arrays that it reads whole.
    sums: int = 0  # How many it takes over each of both.
    ranks: bool = False  # Whether it must know each id's place among the distinct ones.


def scratch(work: Work, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """Room for each block's partial sums, and for the pieces of runs of equal ids."""
    shares = [math.ceil(size / _DENSE_SHARE) for size in work.sizes]
    pieces = 0
    for table in work.tables:
        row_size = math.prod(table.row_shape)
        count = table.num_rows if table.ids is None else len(table.ids)
        shares.append(math.ceil(count * max(row_size, _WARP) / _ROW_SHARE))
        if table.ids is not None and count:
            first = _LEVEL_BITS + (table.sources is not None) * _MORE_BITS_IN_BAGS
            cuts = sum((count - 1) >> bits for bits in range(first, 32, _LEVEL_BITS))
            pieces += 2 * cuts * row_size
    blocks = sum(min(share, _MOST_BLOCKS_OF_LEAF) for share in shares)
    padding = _ALIGNMENT * (2 + len(work.tables))
    size = blocks * work.sums * _SUM_BYTES + pieces * np.dtype(dtype).itemsize + padding
    return jax.ShapeDtypeStruct((size,), np.uint8)


def sorted_ids(work: Work) -> tuple[list[jax.Array], list[int]]:
    """The operands that native/cuda/listing.h describes, and each table's first key.

    XLA sorts, so calls on the same ids share one sort. Another is begun only if the tables have
    more rows than 32 bits can tell apart.
    """
    batches: list[list[jax.Array]] = []
    first_keys, next_key = [], 0
    for table in work.tables:
        if table.ids is None or not len(table.ids):
            first_keys.append(0)
            continue
        if not batches or next_key + table.num_rows >= 2**32:
            batches.append([])
            next_key = 0
        unsigned = lax.bitcast_convert_type(table.ids, np.uint32)
        batches[-1].append(jnp.minimum(unsigned, np.uint32(table.num_rows)) + np.uint32(next_key))
        first_keys.append(next_key)
        next_key += table.num_rows + 1
    if not batches:
        return [], first_keys

    pairs, done = [], 0
    for keys in map(jnp.concatenate, batches):
        places = lax.iota(np.uint32, len(keys))
        pairs.append(lax.sort((keys, places + np.uint32(done) if done else places), num_keys=1))
        done += len(keys)
    keys, order = map(jnp.concatenate, zip(*pairs, strict=True))
    if not work.ranks:
        return [keys, order], first_keys
    ranks = jnp.cumsum(jnp.diff(keys, prepend=keys[:1]) != 0, dtype=np.uint32)
    return [keys, order, ranks], first_keys
