"""What goes around any transformation: clipping, master weights, groups, and skipping as one.

Reading and converting their states is here too. It imports tables and what lies below that.
"""
