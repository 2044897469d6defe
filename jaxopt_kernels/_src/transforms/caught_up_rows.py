"""The path under which released pickles name `CatchUpState`."""

from jaxopt_kernels._src.tables.state import CatchUpState

__all__ = ["CatchUpState"]
