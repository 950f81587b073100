"""Fits the timing model's constants to times that were measured on a card."""
