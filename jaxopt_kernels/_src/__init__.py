"""The private source. Each folder's `__init__.py` says what lives there, and what lies below it.

From the bottom: base, backend, rows, storage, step, engine, sparse_grad, tables, optimizers,
transforms, losses, norm and torch_import. None imports from a later one. native/ has the C++.
"""
