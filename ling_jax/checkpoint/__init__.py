"""Reads, writes and converts checkpoints in Hugging Face's format and in Orbax's."""
