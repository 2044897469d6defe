"""Whether a kernel or its XLA definition runs, and how a kernel is called.

`dispatch` decides, by the `backend` argument and by where the arrays lie. `choice` puts that off
until the program is lowered, `shards` and `automatic_axes` reach the shards of a mesh, and
`library` makes the one FFI call. `xla_cpu` has what only XLA's CPU code needs. It imports only
base.
"""
