"""Flax NNX layers. Attribute paths are the tensor names of the published checkpoints."""
