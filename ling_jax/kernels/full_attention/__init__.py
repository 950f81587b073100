"""Attention in which every token sees every other, as in a vision tower. It keeps no cache."""
