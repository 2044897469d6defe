"""Arrays that are zero but for some rows, and merging, reading and writing rows by id.

Users hold a `RowSparse`. Inside, its plain arrays travel as `RowTerms`. It imports base and
backend.
"""
