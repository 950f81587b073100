"""Stage 1: brings the tile IR to a simple form, in which later passes find their patterns."""
