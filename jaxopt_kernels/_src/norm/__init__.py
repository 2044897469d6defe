"""Batch norm as a function, with folding, re-estimating, and what the libraries' layers share.

It knows nothing of optimizers, and imports base and backend.
"""
