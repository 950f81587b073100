"""Stage 2: gives the cube and the transfers work that can overlap with the vector unit."""
