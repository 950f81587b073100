"""Runs Programs inside jax.jit, on a native emulator."""
