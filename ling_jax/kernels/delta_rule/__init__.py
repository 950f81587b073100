"""KDA: the delta rule with a decay for each key channel."""
