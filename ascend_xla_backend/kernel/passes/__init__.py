"""The passes, in a folder for each stage. `kernel/compiler.py` gives their order."""
