"""Stage 5, buffer allocation: gives addresses to tiles, scratch arrays and constants."""
