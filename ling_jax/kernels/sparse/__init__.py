"""Sparse attention: scoring the cached keys, an exact top-k, and attention over the chosen."""
