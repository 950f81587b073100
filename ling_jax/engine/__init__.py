"""Runs many sequences through one model."""
