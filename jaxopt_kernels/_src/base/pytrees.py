"""Frozen dataclasses that are pytrees."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax

Class = TypeVar("Class", bound=type)


def static(**default: Any) -> Any:
    """A field that is part of the structure."""
    return dataclasses.field(metadata={"static": True}, **default)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: Class) -> Class:
    """Makes a frozen dataclass whose fields may be traced."""
    jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))
    return cls
