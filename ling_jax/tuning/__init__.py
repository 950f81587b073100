"""Ling's kernels as problems for the tuner."""
