"""Topologies, layouts, collectives and their cost."""

from sharding.errors import ShardingError
from sharding.layout import Layout, parse_layout
from sharding.topology import Topology, find_topology

__all__ = ["Layout", "ShardingError", "Topology", "find_topology", "parse_layout"]
