"""Bridges to other frameworks: `interop.torch` reads checkpoints, `interop.nnx` has a layer."""
