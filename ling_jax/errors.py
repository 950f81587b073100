"""The error that bad input raises."""


class LingError(ValueError):
    """A checkpoint, option or prompt that cannot be used. Its message says why, and the fix."""
