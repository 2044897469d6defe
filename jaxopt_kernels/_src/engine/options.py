"""The arguments that every optimizer takes, checked."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxopt_kernels._src.backend import dispatch
from jaxopt_kernels._src.base import arguments, masks
from jaxopt_kernels._src.base.arguments import NON_NEGATIVE, NORM_LIMIT, SCHEDULED
from jaxopt_kernels._src.base.types import AxisName, Mask, Params, Scalar, Scales
from jaxopt_kernels._src.storage.precision import Precision

Scheduled: TypeAlias = Scalar | Callable[[jax.Array], ArrayLike]


class NamedMask(NamedTuple):
    name: str = ""
    mask: Mask = None
    default: bool = False  # What None stands for.

    @classmethod
    def checked(cls, name: str, mask: Mask, *, default: bool) -> "NamedMask":
        masks.check_mask(name, mask)
        return cls(name, mask, default)

    def resolve(self, params: Params) -> list[bool]:
        return masks.resolve_mask(self.name, self.mask, params, self.default)


@dataclasses.dataclass(frozen=True)
class Options:
    learning_rate: Scheduled
    weight_decay: Scheduled
    weight_decay_mask: NamedMask
    skip_nonfinite: bool
    precision: Precision
    state_dtype: np.dtype | None
    axis_name: AxisName
    backend: str
    max_grad_norm: Scalar | None
    lr_scale: Scales

    @classmethod
    def among(cls, given: Mapping[str, Any]) -> Self:
        """Picks them from a factory's `locals()`. Its signature must spell them out for optax."""
        limit = given["max_grad_norm"]
        dispatch.check_backend(given["backend"])
        precision, state_dtype = Precision.among(given), arguments.state_dtype(given["state_dtype"])
        precision.check_rounding("state_dtype", state_dtype)
        return cls(
            learning_rate=_checked("learning_rate", given["learning_rate"]),
            weight_decay=_checked("weight_decay", given["weight_decay"]),
            weight_decay_mask=NamedMask.checked(
                "weight_decay_mask", given["weight_decay_mask"], default=True
            ),
            skip_nonfinite=arguments.flag("skip_nonfinite", given["skip_nonfinite"]),
            precision=precision,
            state_dtype=state_dtype,
            axis_name=given["axis_name"],
            backend=given["backend"],
            max_grad_norm=arguments.optional_number("max_grad_norm", limit, NORM_LIMIT),
            lr_scale=masks.checked_scales(given["lr_scale"]),
        )

    def rate(self, count: jax.Array) -> Scalar:
        return _at("learning_rate", self.learning_rate, count)

    def decay(self, count: jax.Array) -> Scalar:
        return _at("weight_decay", self.weight_decay, count)


def _checked(name: str, value: Any) -> Scheduled:
    return value if callable(value) else arguments.number(name, value, NON_NEGATIVE)


def _at(name: str, value: Scheduled, count: jax.Array) -> Scalar:
    if not callable(value):
        return value
    return arguments.number(f"The {name} schedule's value", value(count), SCHEDULED)
