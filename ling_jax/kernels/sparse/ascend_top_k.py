"""An exact top-k on Ascend's sorting instructions.

One core takes too long to sort a whole list, so a round shares the work among three kernels:

- `top_k_sort` sorts each part of the list on a core of its own, and cuts it into runs of 32.
- `top_k_runs` chooses the runs with the highest first scores. The k best scores fill whole runs,
  but for one in each part, so about k / 32 runs and one more for each part are enough.
- `top_k_choose` takes the k best of those runs, and puts their columns in order.

Every sort is stable and is given equal scores in the order of their columns, so a tie goes to the
lower column. Columns are sorted as float32, which holds them exactly.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ling_jax.kernels.pallas import Ref
from ling_jax.kernels.sparse.peaks import call_options, keep_first, top_k_in_rounds
from ling_jax.kernels.sparse.schedule import TopKSchedule

RUN = 32
PART = 2048  # 32 x 4^3, since the chip sorts runs of 32 and then merges them four at a time
SORTED_WHOLE = 2 * PART  # a list up to this long goes straight to `top_k_choose`
LONGEST_ROUND = 64 * PART  # over all tokens. Beyond it, peaks save more than a round costs


def top_k(scores: Array, counts: Array, k: int, schedule: TopKSchedule, interpret: bool) -> Array:
    """Computes what `api.top_k` does, but the entries left over may hold anything."""
    longest = max(2 * k * schedule.block, LONGEST_ROUND // len(scores), SORTED_WHOLE)
    return top_k_in_rounds(_one_round, longest, scores, counts, k, schedule, interpret)


def _comparable(scores: Array, count: Array) -> Array:
    """Puts -inf in place of NaN and of all but the first `count`, and makes -0 tie with 0."""
    scores = keep_first(scores, count)
    return jnp.where(scores == 0, 0, scores)


def _in_order(columns: Array) -> Array:
    return lax.sort(columns.astype(jnp.float32)).astype(jnp.int32)


def _sort(count_ref: Ref, scores_ref: Ref, best_ref: Ref, columns_ref: Ref, heads_ref: Ref) -> None:
    """Keeps a part's best scores in order, with their columns and the first of each run."""
    start = pl.program_id(1) * PART
    count = count_ref[pl.program_id(0)] - start

    @pl.when(count > 0)
    def sort() -> None:
        best, places = lax.top_k(_comparable(scores_ref[...], count), best_ref.shape[1])
        best_ref[...] = best
        columns_ref[...] = start + places
        heads_ref[...] = best.reshape(-1, RUN).max(axis=1)[None]

    @pl.when(count <= 0)
    def skip() -> None:
        best_ref[...] = jnp.full(best_ref.shape, -jnp.inf, jnp.float32)
        columns_ref[...] = start + lax.broadcasted_iota(jnp.int32, columns_ref.shape, 1)
        heads_ref[...] = jnp.full(heads_ref.shape, -jnp.inf, jnp.float32)


def _runs(heads_ref: Ref, runs_ref: Ref) -> None:
    _, runs = lax.top_k(heads_ref[...], runs_ref.shape[1])
    runs_ref[...] = _in_order(runs)


def _best_of(scores: Array, columns: Array, k: int) -> tuple[Array, Array]:
    best, places = lax.top_k(scores, k)
    return best, jnp.take_along_axis(columns, places, axis=1, mode="promise_in_bounds")


def _choose_among_runs(scores_ref: Ref, columns_ref: Ref, chosen_ref: Ref) -> None:
    """Sorts the first k and the rest apart, which saves the longest merge.

    The best of the rest then challenges the worst of the first k, the second best the second
    worst, and so on, as in the first step of a bitonic merge.
    """
    k = chosen_ref.shape[1]
    holders, columns = _best_of(scores_ref[:, :k], columns_ref[:, :k], k)
    count = min(k, scores_ref.shape[1] - k)
    challengers, their_columns = _best_of(scores_ref[:, k:], columns_ref[:, k:], count)
    widths = (0, 0), (k - count, 0)
    challengers = jnp.pad(challengers[:, ::-1], widths, constant_values=-jnp.inf)
    their_columns = jnp.pad(their_columns[:, ::-1], widths)
    chosen_ref[...] = _in_order(jnp.where(challengers > holders, their_columns, columns))


def _choose(count_ref: Ref, scores_ref: Ref, chosen_ref: Ref) -> None:
    scores = _comparable(scores_ref[...], count_ref[pl.program_id(0)])
    _, columns = lax.top_k(scores, chosen_ref.shape[1])
    chosen_ref[...] = _in_order(columns)


def _one_round(scores: Array, counts: Array, k: int, interpret: bool) -> Array:
    tokens, width = scores.shape
    for_each_token = partial(_for_each_token, interpret=interpret)
    if width <= max(SORTED_WHOLE, k):
        padded = jnp.pad(scores, ((0, 0), (0, max(k - width, 0))))
        return for_each_token("top_k_choose", _choose, [counts], [padded], k)

    best, columns, heads = _sort_parts(scores, counts, k, interpret)
    enough = (k + pl.cdiv(width, PART) * (RUN - 1)) // RUN
    runs = for_each_token("top_k_runs", _runs, [], [heads], min(enough, heads.shape[1]))

    def take_runs(x: Array) -> Array:
        taken = jnp.take_along_axis(x.reshape(tokens, -1, RUN), runs[..., None], 1, mode="clip")
        return taken.reshape(tokens, -1)

    candidates = [take_runs(best), take_runs(columns)]
    return for_each_token("top_k_choose", _choose_among_runs, [], candidates, k)


def _sort_parts(scores: Array, counts: Array, k: int, interpret: bool) -> list[Array]:
    """Returns `_sort`'s three results, each as [tokens, all the parts end to end]."""
    tokens, width = scores.shape
    grid = tokens, pl.cdiv(width, PART)
    parts = jnp.pad(scores, ((0, 0), (0, -width % PART))).reshape(*grid, 1, PART)
    runs = pl.cdiv(min(k, PART), RUN)
    results = (runs * RUN, jnp.float32), (runs * RUN, jnp.int32), (runs, jnp.float32)

    def row(size: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, 1, size), lambda token, part, _: (token, part, 0, 0))

    sorted_parts = pl.pallas_call(
        _sort,
        [jax.ShapeDtypeStruct((*grid, 1, size), dtype) for size, dtype in results],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            1, grid, [row(PART)], [row(size) for size, _ in results]
        ),
        **call_options("top_k_sort", grid, interpret),
    )(counts, parts)
    return [x.reshape(tokens, -1) for x in sorted_parts]


def _for_each_token(
    name: str,
    kernel: Callable[..., None],
    scalars: list[Array],
    rows: list[Array],
    size: int,
    interpret: bool,
) -> Array:
    """Runs a kernel on each token's `rows`, and returns the `size` integers that it writes."""
    tokens = len(rows[0])

    def row(size: int) -> pl.BlockSpec:
        return pl.BlockSpec((1, size), lambda token, *_: (token, 0))

    specs = [row(x.shape[1]) for x in rows]
    result: Array = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((tokens, size), jnp.int32),
        grid_spec=pltpu.PrefetchScalarGridSpec(len(scalars), (tokens,), specs, row(size)),
        **call_options(name, (tokens,), interpret),
    )(*scalars, *rows)
    return result
