"""Smooth L1, with a kernel for its sum and for its gradient. It imports base and backend."""
