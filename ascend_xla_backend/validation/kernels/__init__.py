"""The measured kernels. Where a source does not say that a core overlaps its steps, it does not."""
