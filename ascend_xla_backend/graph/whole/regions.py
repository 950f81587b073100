"""Groups the plain operations of a function into regions, each of which the tiler takes whole.

Kernels, collectives, loops and branches are barriers to fusion. A run of them that do not depend
on one another is a stage, and one region comes before each stage. A plain operation goes as late
as it can, beside its first user. So equal layers get equal regions, which are compiled once.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ascend_xla_backend.graph.whole.dataflow import (
    Dataflow,
    Op,
    Plain,
    Reinterpret,
    Value,
    View,
    view_bases,
)

_SHARED = -1  # the region for what three or more others need, if it depends on no barrier
# Each user fuses these into its own loads for nothing, so they are repeated and not stored.
_MOVEMENTS = frozenset("broadcast_in_dim iota slice split transpose".split())
_GENERATORS = _MOVEMENTS.union(
    "add and convert_element_type eq ge gt le lt mul ne not or reshape select_n sub".split()
)


@dataclass(frozen=True)
class Region:
    """Plain operations that compute `outputs` from stored `inputs` and scalar constants."""

    inputs: tuple[Value, ...]
    ops: tuple[Plain, ...]
    outputs: tuple[Value, ...]


def regions_and_barriers(dataflow: Dataflow) -> Iterator[Region | Op]:
    """Yields the regions and the barriers in an order in which they can run. Views are left out."""
    plan = _Assignment(dataflow)
    for number in sorted({*plan.members, *plan.stages}):
        if ops := plan.members.get(number):
            yield plan.region(number, ops[::-1])
        yield from plan.stages.get(number, ())


class _Assignment:
    """Gives each barrier a stage, and each plain operation its regions."""

    def __init__(self, dataflow: Dataflow) -> None:
        self.stages: dict[int, list[Op]] = defaultdict(list)
        self.members: dict[int, list[Plain]] = defaultdict(list)  # each in reverse order
        self._bases = view_bases(dataflow.ops)
        self._stage_of: dict[Op, int] = {}
        self._ready: dict[Value, int] = defaultdict(int)  # the first region that could use it
        self._fused_into: dict[Value, set[int]] = defaultdict(set)
        self._stored_by: dict[Value, int] = {}  # the last region that may store it
        self._overwritten_at: dict[Value, int] = {}
        self._stored_in: dict[Value, int] = {}
        self._generated: set[Value] = set()
        self._find_stages(dataflow)

        # A result is stored before the next barrier, so that a cache's update frees what it reads.
        results = set(map(self._base, dataflow.results))
        following = max(self._ready.values(), default=0)
        for op in reversed(dataflow.ops):
            for value in results.intersection(op.results):
                self._store(value, max(following, self._ready[value]))
            self._place(op)
            following = self._stage_of.get(op, following)

    def region(self, number: int, ops: list[Plain]) -> Region:
        made = [value for op in ops for value in op.results]
        local = set(made)
        used = dict.fromkeys(value for op in ops for value in op.operands)
        inputs = [x for x in used if x not in local and (x.constant is None or not is_scalar(x))]
        outputs = [value for value in made if self._stored_in.get(value) == number]
        return Region(tuple(inputs), tuple(ops), tuple(outputs))

    def _find_stages(self, dataflow: Dataflow) -> None:
        """A barrier that repeats one in the stage starts another, as independent layers' do."""
        stage = 0
        for op in dataflow.ops:
            ready = max((self._ready[value] for value in op.operands), default=0)
            if not isinstance(op, Plain):
                is_repeat = any(x.key == op.key for x in self.stages[stage])
                stage = max(stage + (is_repeat and not isinstance(op, Reinterpret)), ready)
                self._stage_of[op] = stage
                self.stages[stage].append(op)
                ready = stage + 1
            elif op.name in _GENERATORS and all(map(self._is_generated, op.operands)):
                self._generated.update(op.results)
            self._ready.update(dict.fromkeys(op.results, ready))

    def _is_generated(self, value: Value) -> bool:
        """Whether it is made cheaply from positions and scalars alone, as a causal mask is."""
        return value in self._generated or is_scalar(value)

    def _base(self, value: Value) -> Value:
        return self._bases.get(value, value)

    def _store(self, value: Value, region: int) -> None:
        base = self._base(value)
        self._stored_by[base] = min(region, self._stored_by.get(base, region))

    def _place(self, op: Op) -> None:
        """Places an operation, all of whose users have been."""
        regions = self._regions_of(op) if isinstance(op, Plain) else {self._stage_of[op]}
        for region in regions:
            if isinstance(op, Plain):
                self.members[region].append(op)
            for value in op.operands:
                if isinstance(op, Plain):
                    self._fused_into[value].add(region)
                else:
                    self._store(value, region)
            self._overwritten_at.update((self._base(x), region) for x in op.updated)

    def _regions_of(self, op: Plain) -> set[int]:
        users = set().union(*(self._fused_into[value] for value in op.results))
        deadlines = {self._stored_by[x] for x in op.results if x in self._stored_by}
        if isinstance(op, View):
            return users
        if not users and not deadlines:  # it is kept for its effects, so the tiler will refuse it
            return {max(self._ready[value] for value in op.operands) if op.operands else 0}

        # A read of what is updated in place comes first, or the whole array would be copied.
        ready = self._ready[op.results[0]]
        first = min(users | deadlines)
        overwrites = (self._overwritten_at.get(self._base(x), first) for x in op.operands)
        latest = min(first, max(ready, min(overwrites, default=first)))
        if latest == first and (_is_free(op) or op.results[0] in self._generated):
            stored = (x for x in op.results if x in self._stored_by)
            self._stored_in.update((x, self._stored_by[x]) for x in stored)
            return users | deadlines
        if ready == 0 and len(users | deadlines) > 2:
            latest = _SHARED
        for value in op.results:
            if value in self._stored_by or self._fused_into[value] - {latest}:
                self._stored_in[value] = latest
        return {latest}


def is_scalar(value: Value) -> bool:
    return value.constant is not None and not value.constant.shape


def _is_free(op: Plain) -> bool:
    is_conversion = op.name == "convert_element_type"
    is_widening = is_conversion and op.results[0].dtype.itemsize > op.operands[0].dtype.itemsize
    return op.name in _MOVEMENTS or is_widening
