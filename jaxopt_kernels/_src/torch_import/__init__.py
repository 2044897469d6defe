"""What `interop.torch` is made of. It reads PyTorch's checkpoints without importing PyTorch.

`groups` and `kinds` read the optimizer, `layout` follows weights to their leaves, `matches` picks
this library's optimizer for each group, and `resume` fills in its state. It may import any folder.
"""
