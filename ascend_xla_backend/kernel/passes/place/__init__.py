"""Stage 6: deals the grid to the cores, and gives the cube a stream of its own."""
