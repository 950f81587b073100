"""Checkpoints in the published Hugging Face layout."""
