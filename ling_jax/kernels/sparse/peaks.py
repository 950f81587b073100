"""Narrows a top-k to the blocks of scores that can hold it.

The k best scores lie in the k blocks with the highest peaks, which `top_k_peaks` finds. So a long
list shrinks, again and again, and each round chooses among few scores.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.pallas import Ref
from ling_jax.kernels.sparse.schedule import TopKSchedule

LANES = 128
# Computes what `api.top_k` does, but the entries left over may hold anything.
Round = Callable[[Array, Array, int, bool], Array]


def top_k_in_rounds(
    one_round: Round,
    longest: int,
    scores: Array,
    counts: Array,
    k: int,
    schedule: TopKSchedule,
    interpret: bool,
) -> Array:
    """Computes what `one_round` does, but narrows any list of more than `longest` scores first."""
    tokens, width = scores.shape
    block = schedule.block
    if width <= max(k * block, longest):
        return one_round(scores, counts, k, interpret)
    rows = in_rows(scores, 1)
    peaks = _find_peaks(rows, counts, schedule, interpret)
    best = top_k_in_rounds(
        one_round, longest, peaks, pl.cdiv(counts, block), k, schedule, interpret
    )
    blocks = rows.reshape(tokens, -1, block)
    columns = (best[..., None] * block + jnp.arange(block)).reshape(tokens, -1)
    candidates = jnp.take_along_axis(blocks, best[..., None], axis=1, mode="clip")
    candidates = jnp.where(columns < counts[:, None], candidates.reshape(tokens, -1), -jnp.inf)
    kept = one_round(candidates, jnp.minimum(counts, k * block), k, interpret)
    return jnp.take_along_axis(columns, kept, axis=1, mode="clip")


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis).astype(jnp.float32)


def _without_nan(x: Array) -> Array:
    return jnp.where(x > -jnp.inf, x, -jnp.inf)


def keep_first(x: Array, count: Array) -> Array:
    """Puts -inf in place of NaN, and of all but the first `count` in row-major order."""
    place = iota((len(x), 1), 0) * x.shape[1] + iota((1, x.shape[1]), 1)
    return jnp.where(place < count.astype(jnp.float32), _without_nan(x), -jnp.inf)


def _peaks(count_ref: Ref, scores_ref: Ref, peaks_ref: Ref) -> None:
    """Finds each block's maximum. It masks full rows, since selecting in short ones is slow."""
    count = count_ref[pl.program_id(0)] - pl.program_id(1) * scores_ref.size

    def find(scores: Array) -> None:
        peaks_ref[...] = scores.reshape(peaks_ref.shape[0], -1).max(1, keepdims=True)

    @pl.when(count >= scores_ref.size)
    def find_in_all() -> None:
        find(_without_nan(scores_ref[...]))

    @pl.when((count > 0) & (count < scores_ref.size))
    def find_in_the_first() -> None:
        find(keep_first(scores_ref[...], count))


def in_rows(scores: Array, unit: int) -> Array:
    """Reshapes scores to [tokens, rows, lanes], padded to a multiple of `unit` rows."""
    padded = jnp.pad(scores, ((0, 0), (0, -scores.shape[1] % (unit * LANES))))
    return padded.reshape(len(scores), -1, LANES)


def _find_peaks(rows: Array, counts: Array, schedule: TopKSchedule, interpret: bool) -> Array:
    (tokens, height, _), each = rows.shape, LANES // schedule.block
    size = min(schedule.rows, height)
    scores_spec, peaks_spec = (
        pl.BlockSpec((None, *shape), lambda token, step, _: (token, step, 0))
        for shape in ((size, LANES), (size * each, 1))
    )
    grid = tokens, pl.cdiv(counts.max(), size * LANES)
    peaks: Array = pl.pallas_call(
        _peaks,
        jax.ShapeDtypeStruct((tokens, height * each, 1), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(1, grid, [scores_spec], peaks_spec),
        **call_options("top_k_peaks", grid, interpret),
    )(counts, rows)
    return peaks[..., 0]


def call_options(name: str, grid: tuple[Any, ...], interpret: bool) -> dict[str, Any]:
    semantics: Any = ("parallel",) * len(grid)
    params = pltpu.CompilerParams(dimension_semantics=semantics)
    return {"name": name, "compiler_params": params, "interpret": interpret}
