"""The kernel compiler: a pallas_call to a Program. `compiler.py` lists its passes in order."""
