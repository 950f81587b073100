"""Products with a dense matrix."""
