"""The options that choose each array's format."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike

from jaxopt_kernels._src.base import arguments
from jaxopt_kernels._src.base.dtypes import is_16_bit
from jaxopt_kernels._src.storage.formats import Format, Mastered, Plain, Stochastic
from jaxopt_kernels._src.storage.rounding import fold_in


class Precision(NamedTuple):
    master_weights: bool = True
    stochastic_rounding: bool = True
    seed: ArrayLike = 0

    @classmethod
    def checked(cls, master_weights: Any, stochastic_rounding: Any, seed: Any) -> "Precision":
        return cls(
            master_weights=arguments.flag("master_weights", master_weights),
            stochastic_rounding=arguments.flag("stochastic_rounding", stochastic_rounding),
            seed=arguments.seed(seed),
        )

    def has_master(self, param: jax.Array) -> bool:
        return self.master_weights and is_16_bit(param.dtype)

    def format_of(self, array: jax.Array, master: jax.Array | None = None) -> Format:
        if master is not None:
            return Mastered(array, master)
        return (Stochastic if self.stochastic_rounding and is_16_bit(array.dtype) else Plain)(array)

    def noise_key(self, count: ArrayLike, stored: Iterable[Format]) -> jax.Array | None:
        """The key of a step that stores these, or None if it needs none."""
        return fold_in(0, self.seed, count) if any(x.needs_noise for x in stored) else None
