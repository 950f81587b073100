"""Causal attention over paged latents."""
