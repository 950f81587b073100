"""Compiles a whole JAX function into an Executable. This is `ascend.jit`.

`compiler.py` runs the stages:

    flatten.py    a jaxpr to one rank's operations (dataflow.py), with calls inlined
    layers.py     a barrier between the layers of a model that has no kernels to part them
    regions.py    the plain operations between kernels and collectives, grouped into regions
    tile.py       each region replaced by the kernels that the tiler generates for it
    bufferise.py  values to buffers, with updates in place, and kernels to launches of Programs
    arena.py      an offset for each temporary
"""
