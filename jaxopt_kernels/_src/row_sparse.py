"""The path under which released pickles name `RowSparse`."""

from jaxopt_kernels._src.rows.row_sparse import RowSparse

__all__ = ["RowSparse"]
