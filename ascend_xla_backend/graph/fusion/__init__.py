"""Partitions a graph into kernels, each a fused loop nest."""
