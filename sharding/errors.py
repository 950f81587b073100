"""The error that a bad layout, topology or set of hosts raises."""


class ShardingError(ValueError):
    """Its message says what cannot be used, why, and the fix."""
