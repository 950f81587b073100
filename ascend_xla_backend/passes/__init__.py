"""The compiler's passes, one to a file. `compiler.py` gives their order."""
