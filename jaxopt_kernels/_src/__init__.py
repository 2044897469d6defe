"""The private source. Each folder's `__init__.py` says what lives there, and what it imports."""
