"""Orders a kernel's loops, and proposes block sizes for them."""
