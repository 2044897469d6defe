"""What goes around any transformation: clipping, master weights, groups, and skipping as one.

It imports tables and what lies below that.
"""
