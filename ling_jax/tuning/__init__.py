"""Describes the models' kernels as problems for the tuner."""
