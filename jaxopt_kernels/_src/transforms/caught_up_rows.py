"""The path under which released pickles name `CatchUpState`."""

from jaxopt_kernels._src.tables.caught_up_rows import CatchUpState

__all__ = ["CatchUpState"]
