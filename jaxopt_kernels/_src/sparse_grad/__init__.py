"""Row-sparse gradients of ordinary losses, the rows that a loss reads, and embedding bags.

It interprets the loss's jaxpr to find the look-ups in each table. It knows nothing of optimizers,
and imports step and what lies below that.
"""
