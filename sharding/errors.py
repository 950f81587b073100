"""The error that a bad layout, topology or set of hosts raises."""

from ling_common.errors import UserError


class ShardingError(UserError):
    """Its message says what cannot be used, why, and the fix."""
