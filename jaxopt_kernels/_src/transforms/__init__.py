"""What goes around any transformation: clipping, master weights, and skipping as one.

It imports tables and what lies below that.
"""
