"""Logical axis names, and how they map onto a device mesh."""

from sharding.axes import constrain, named_sharding, single_device_mesh

__all__ = ["constrain", "named_sharding", "single_device_mesh"]
