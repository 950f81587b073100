"""The engine runs many sequences through one model by continuous batching."""
