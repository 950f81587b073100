"""Generates a pallas_call from a loop nest and its block sizes."""
