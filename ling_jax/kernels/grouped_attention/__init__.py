"""Causal grouped-query attention (GQA) over a paged cache: https://arxiv.org/abs/2305.13245."""
