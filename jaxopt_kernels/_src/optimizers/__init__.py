"""One file for each optimizer: its state, its equations as a `Rule`, and its factory.

It imports engine and, for what a rule does to an idle row, tables.
"""
