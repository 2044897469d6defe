"""Turns a `Rule`, which is an optimizer's equations, into a transformation.

Start at `Optimizer.run`. `begin` does what needs the whole tree, and returns the `Work`: a `Step`
that all leaves share, and a `StoredLeaf` for each. `groups` steps those, by the definition in
`on_xla` or by a kernel in `natively`. `finish` writes the state. It imports step and what lies
below.
"""
