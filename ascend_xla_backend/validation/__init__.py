"""Rebuilds published kernels as Programs, to hold the timing model against their measured times."""
