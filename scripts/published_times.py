"""Times that others measured on hardware, for the shapes that the workloads have."""

import re

from ascend_xla_backend.tuning.space import Keywords
from ascend_xla_backend.validation.rows import Row, read_rows

# From the operator guide of the Ling-3.0-flash recipe in cann/cann-recipes-infer.
PYPTO_DECODE = Row(
    "", "kda_recurrent_pypto", "A2 910B3", "B=32 T=1 Hk=4 Hv=4 K=128 V=128", "bf16", "", time_us=36
)
# Each workload's counterparts: patterns for a row's kernel and shape.
_COUNTERPARTS = {
    "kda": ("kda_fwd_.*", "B=1 T={tokens} H={heads} K={key} V={value}"),
    "kda_decode": ("kda_recurrent_.*", r"B={tokens} T=1 Hk=\d+ Hv={heads} K={key} V={value}"),
    "matmul": ("gemm_.*", "M={tokens} N={outputs} K={inputs}"),
    "flash_attention": ("flash_.*", "heads=1 Sq={tokens} Skv={tokens} D={width} non-causal"),
}


def published_rows(kernel: str, shape: Keywords) -> list[Row]:
    """Returns the rows that measured a workload, on any device and in any type, fastest first."""
    if kernel not in _COUNTERPARTS:
        return []
    name, sizes = _COUNTERPARTS[kernel]
    rows = (
        row
        for row in (*read_rows(), PYPTO_DECODE)
        if re.fullmatch(name, row.kernel) and re.fullmatch(sizes.format(**shape), row.shape)
    )
    return sorted(rows, key=lambda row: row.time_us or 0)
