"""Counts the collectives in a compiled step, so that the two partitioners can be compared."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import cast, get_args

import jax

from ling_jax.checkpoint.weights import describe_weights
from ling_jax.engine import programs
from ling_jax.engine.limits import page_size
from ling_jax.files import JsonObject
from ling_jax.models.abstract import abstract_model, extents
from ling_jax.models.config import ModelConfig
from ling_jax.models.registry import parse_config
from ling_jax.modules.cache import CacheSize
from ling_jax.planner.report import table
from ling_jax.planner.steps import Batch, for_every_replica
from ling_jax.planner.trial import small_config
from sharding import Layout, ShardingError
from sharding.devices import make_mesh
from sharding.layout import Partitioner

STEPS = {
    "prefill": Batch(rows=1, length=64, position=0, pages=1, is_decode=False),
    "decode": Batch(rows=4, length=1, position=0, pages=1, is_decode=True),
}
_KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute|collective-broadcast"
_INSTRUCTION = re.compile(rf"= (.*?) ({_KINDS})(?:-start)?\(")
_SHAPE = re.compile(r"\[([\d,]*)\]")


@dataclass(frozen=True)
class Traffic:
    """The collectives of one kind in one step, and the values in their results on one rank."""

    step: str
    kind: str
    count: int
    values: int


@dataclass(frozen=True)
class Compiled:
    """What one partitioner made of a layout, or why it refused to."""

    collectives: list[Traffic]
    refusal: str | None = None


def compare_partitioners(raw: JsonObject, layout: Layout) -> dict[str, Compiled]:
    """Compiles a small model of this structure on the xla backend. It needs no weights.

    Sizes are counted in values, since XLA's CPU compiler runs bfloat16 collectives in float32.
    """
    config = parse_config(small_config(raw, layout.devices))
    found = {}
    for name in get_args(Partitioner):
        try:
            found[name] = Compiled(list(_traffic(config, replace(layout, partitioner=name))))
        except ShardingError as error:
            found[name] = Compiled([], str(error))
    return found


def side_by_side(compiled: Mapping[str, Compiled]) -> Iterator[str]:
    """Yields the lines of a table with a pair of columns for each partitioner."""
    by_row = [{(x.step, x.kind): x for x in each.collectives} for each in compiled.values()]
    rows = [["step", "collective", *(x for name in compiled for x in (name, "values"))]]
    for key in sorted({key for each in by_row for key in each}):
        rows.append(list(key))
        for each in by_row:
            traffic = each.get(key)
            rows[-1] += [str(traffic.count), f"{traffic.values:,}"] if traffic else ["-", "-"]
    yield from table(rows, "<<" + ">>" * len(compiled))
    yield from (f"{name}: {each.refusal}" for name, each in compiled.items() if each.refusal)


def _traffic(config: ModelConfig, layout: Layout) -> Iterator[Traffic]:
    """Compiles a prefill step and a decode step, and counts the collectives in their HLO."""
    layout.check(extents(config))
    model = abstract_model(config, "xla", "float32", layout, make_mesh(layout))
    describe_weights(model)
    forward = programs.jit_on_each_rank(model, programs.forward)
    for step, batch in STEPS.items():
        caches = model.cache_shapes(CacheSize(batch.rows, batch.rows, page_size(layout)))
        arguments = jax.tree.map(lambda x: for_every_replica(x, layout), (batch.step(),))
        hlo = (
            cast(jax.stages.Wrapped, forward)
            .lower(programs.weights_of(model), caches, arguments)
            .compile()
            .as_text()
        )
        counts = Counter[str]()
        values = Counter[str]()
        for result, kind in _INSTRUCTION.findall(hlo or ""):
            shapes = (re.findall(r"\d+", shape) for shape in _SHAPE.findall(result))
            counts[kind] += 1
            values[kind] += sum(math.prod(map(int, shape)) for shape in shapes)
        yield from (Traffic(step, kind, counts[kind], values[kind]) for kind in sorted(counts))
