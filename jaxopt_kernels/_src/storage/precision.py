"""The options that choose each array's format."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxopt_kernels._src.base import arguments
from jaxopt_kernels._src.base.dtypes import is_16_bit
from jaxopt_kernels._src.storage import blocks
from jaxopt_kernels._src.storage.formats import Format, Mastered, Plain, Split, Stochastic
from jaxopt_kernels._src.storage.rounding import fold_in

_FLOAT32 = np.dtype(np.float32)


class Precision(NamedTuple):
    master_weights: bool = True
    master_dtype: np.dtype = _FLOAT32
    stochastic_rounding: bool = True
    seed: ArrayLike = 0

    @classmethod
    def among(cls, given: Mapping[str, Any]) -> "Precision":
        """Picks them from a factory's `locals()`."""
        self = cls(
            master_weights=arguments.flag("master_weights", given["master_weights"]),
            master_dtype=arguments.master_dtype(given["master_dtype"]),
            stochastic_rounding=arguments.flag("stochastic_rounding", given["stochastic_rounding"]),
            seed=arguments.seed(given["seed"]),
        )
        if self.master_dtype != _FLOAT32 and not self.master_weights:
            raise ValueError(
                f"master_dtype={self.master_dtype} asks for masters, and master_weights=False for "
                "none. Leave one of them out."
            )
        self.check_rounding("master_dtype", self.master_dtype)
        return self

    def check_rounding(self, name: str, dtype: np.dtype | None) -> None:
        if dtype == np.int8 and not self.stochastic_rounding:
            raise ValueError(
                f"{name}=int8 needs stochastic rounding: rounded to nearest, small changes would "
                "be lost for good. Leave out stochastic_rounding=False. The seed fixes the noise, "
                "so a run can still be repeated."
            )

    def has_master(self, param: jax.Array) -> bool:
        return self.master_weights and is_16_bit(param.dtype)

    def format_of(self, array: jax.Array, master: jax.Array | None = None) -> Format:
        if master is not None:
            return (Split if master.dtype.kind == "i" else Mastered)(array, master)
        return (Stochastic if self.stochastic_rounding and is_16_bit(array.dtype) else Plain)(array)

    def formats_of(self, slots: Sequence[tuple[jax.Array, jax.Array | None]]) -> tuple[Format, ...]:
        """A leaf's slots, from the array and the ranges of each."""
        kinds = blocks.kinds_of([array.dtype for array, _ in slots])
        return tuple(
            kind(array, ranges) if kind and ranges is not None else self.format_of(array)
            for kind, (array, ranges) in zip(kinds, slots, strict=True)
        )

    def noise_key(self, count: ArrayLike, stored: Iterable[Format]) -> jax.Array | None:
        """The key of a step that stores these, or None if it needs none."""
        return fold_in(0, self.seed, count) if any(x.needs_noise for x in stored) else None
