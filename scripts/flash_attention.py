"""Plain flash attention in Pallas, as a workload to set beside Huawei's hand-scheduled kernel."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.pallas import Ref, dot
from ling_jax.tuning.workloads import Workload


def _kernel(q_ref: Ref, k_ref: Ref, v_ref: Ref, o_ref: Ref, peak_ref: Ref, total_ref: Ref) -> None:
    step, dtype = pl.program_id(1), q_ref.dtype

    @pl.when(step == 0)
    def begin() -> None:
        peak_ref[...] = jnp.full_like(peak_ref, -jnp.inf)
        total_ref[...] = jnp.zeros_like(total_ref)
        o_ref[...] = jnp.zeros_like(o_ref)

    scores = dot(q_ref[...], k_ref[...], dtype, contracted=(1, 1)) * q_ref.shape[1] ** -0.5
    peak = jnp.maximum(peak_ref[...], scores.max(axis=1, keepdims=True))
    weights, shrink = jnp.exp(scores - peak), jnp.exp(peak_ref[...] - peak)
    total_ref[...] = total_ref[...] * shrink + weights.sum(axis=1, keepdims=True)
    o_ref[...] = o_ref[...] * shrink + dot(weights, v_ref[...], dtype)
    peak_ref[...] = peak

    @pl.when(step == pl.num_programs(1) - 1)
    def finish() -> None:
        o_ref[...] /= total_ref[...]


def attend(q: Array, k: Array, v: Array, queries: int, keys: int, buffers: int) -> Array:
    """One head, not causal. A grid step takes `queries` against `keys`."""
    if len(k) % keys:
        raise ValueError(f"{keys} keys do not divide {len(k)}.")
    rows = pl.BlockSpec((queries, q.shape[1]), lambda i, j: (i, 0))
    columns = pl.BlockSpec(
        (keys, q.shape[1]), lambda i, j: (j, 0), pipeline_mode=pl.Buffered(buffers)
    )
    return pl.pallas_call(
        _kernel,
        jax.ShapeDtypeStruct(q.shape, jnp.float32),
        grid=(pl.cdiv(len(q), queries), len(k) // keys),
        in_specs=[rows, columns, columns],
        out_specs=rows,
        scratch_shapes=[pltpu.VMEM((queries, 1), jnp.float32)] * 2,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name="flash_attention",
    )(q, k, v)


def reference(q: Array, k: Array, v: Array) -> Array:
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    return jax.nn.softmax(q @ k.T * q.shape[1] ** -0.5) @ v


def flash_attention(tokens: int = 4096, width: int = 128, dtype: str = "float16") -> Workload:
    return Workload(
        "flash_attention",
        {"tokens": tokens, "width": width, "dtype": dtype},
        attend,
        reference,
        (jax.ShapeDtypeStruct((tokens, width), dtype),) * 3,
        {"queries": (32, 64, 128), "keys": (128, 256, 512), "buffers": (2, 4, 8, 16)},
    )
