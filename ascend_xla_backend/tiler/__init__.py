"""Turns a function of whole tensors into Pallas kernels."""
