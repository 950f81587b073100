"""Stage 3: rewrites each operation as what the chip can do, in sizes that it can hold."""
