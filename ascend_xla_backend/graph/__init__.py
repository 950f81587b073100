"""Compiles a JAX function of whole tensors into Pallas kernels. This is `ascend.tile`.

The stages are the folders, and `plan.py` runs them:

    frontend/   a jaxpr to a graph of tensor operations (ir/nodes.py)
    fusion/     the graph to loop nests in index notation (ir/terms.py), one for each kernel
    tiling/     the block sizes that each nest may take, ranked by a cost estimate
    codegen/    a nest and its block sizes to a pallas_call

`whole/` and `merging/` build `ascend.jit` on that.
"""
