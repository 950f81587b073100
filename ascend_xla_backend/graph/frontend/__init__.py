"""Translates a jaxpr into a graph of tensor operations."""
