"""KDA with vLLM's calling convention, as Ascend kernels that are compiled once for any length."""
