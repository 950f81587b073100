"""Checks on a Program. They share no analysis with the passes that made it."""
