"""The error that bad input raises."""


class LingError(ValueError):
    """A checkpoint, option or prompt that cannot be used. The message names the cause and the fix."""
