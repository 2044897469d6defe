"""`jk.trainer`: everything between a loss and new weights, made from the public pieces.

Start at `whole_step.take`. `plan` says what becomes of `tx` for these params, and `states` makes
and moves its state. `objective` is the loss over the batch's `micro_batches`. `tables` brings the
rows that it reads up to date. `gradients` differentiates it. After `rewriting`, `backward` hands
each gradient on as soon as it exists: to a sum, or to a step in `early`. It imports all the rest.
"""
