"""What any part may need: types, checks on arguments, masks, dtypes, numerics and sharding.

It knows nothing of optimizers or kernels, and imports no other folder.
"""
