"""Stage 5: gives addresses to tiles, scratch arrays and constants."""
