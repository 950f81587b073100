"""Products with a dense matrix, and table look-ups."""
