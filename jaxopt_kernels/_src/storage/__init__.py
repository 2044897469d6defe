"""How parameters and slots are stored: plain, rounded stochastically, with a master, or in blocks.

Each is a `Format` with `load` and `store`, and `Precision` chooses among them. Elsewhere, code only
loads, stores and maps over a format's arrays. It imports rows and what lies below that.
"""
