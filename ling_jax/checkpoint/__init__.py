"""Checkpoints in the published Hugging Face layout, and in Orbax's."""
