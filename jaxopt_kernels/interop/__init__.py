"""Bridges: `torch` reads checkpoints, and `linen`, `nnx` and `equinox` each have a layer."""
