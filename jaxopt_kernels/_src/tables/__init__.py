"""Steps that cost a batch's rows: `lazy_rows`, and catching up with the dense result.

`driver` takes the place of `Optimizer.run`. Between the same `begin` and `finish`, it hands each
group of tables to `listed_rows`. A table that catches up has a `History`, of which each passage
says what a run of idle steps does to any row. `idling` has their equations, and `idle_rows`
applies them. For other libraries' transformations, `lazy_rows` gathers blocks of rows, once
`padding` and `state_layout` have found that sound. It imports engine, sparse_grad and what lies
below those.
"""
