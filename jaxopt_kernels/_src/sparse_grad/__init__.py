"""Row-sparse gradients of ordinary losses, the rows that a loss reads, and embedding bags.

Start at `grad`, which runs the gradient's jaxpr through `interpreter`; at `touched`, which runs the
loss's through `reads`; or at `bags`. It knows no optimizer, and imports step and what lies below.
"""
