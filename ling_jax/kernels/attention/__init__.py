"""Causal attention over a paged cache.

`api` offers multi-head latent attention (MLA). The implementations also serve grouped-query
attention, of which MLA is the case with one key-value head whose key and value overlap.
"""
