"""Groups a rank's operations into what a device would launch: kernels, collectives and glue.

Glue is all that lies between kernels. It has no Program, so it is fused as a graph compiler
would fuse it, and known by the bytes that each fusion moves.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from ling_jax.planner.graph import Node, Value
from sharding import Layout
from sharding.cost import Collective, read_collective
from sharding.exchange import balanced_share

_SELECTIONS = ("gather", "slice", "dynamic_slice", "split")  # read no more than they give
_FILLS = ("broadcast_in_dim", "iota")  # cheaper to repeat than to store
_NEVER_FUSED = ("dot_general", "sort", "top_k", "cumsum", "scatter", "reduce_", "argm", "scan")


@dataclass(frozen=True, eq=False)
class Task:
    """One launch on a device: a kernel, a collective or a fusion of glue."""

    node: Node  # its last operation
    reads: dict[Value, int]  # the bytes of each
    collective: Collective | None

    @property
    def is_kernel(self) -> bool:
        """Whether it is a Pallas kernel, which compiles to a Program."""
        return self.node.name == "pallas_call"

    @property
    def share(self) -> Fraction:
        """The fraction of its buffers that is used when routing is balanced."""
        return balanced_share(self.node.scope)

    @property
    def traffic(self) -> int:
        """The bytes that glue reads and writes. A scatter into a stored array works in place."""
        node = self.node
        is_in_place = node.name.startswith("scatter") and node.inputs[0] in self.reads
        written = node.inputs[2:] if is_in_place else node.outputs
        return sum(self.reads.values()) + sum(x.size for x in written)


def find_tasks(nodes: Sequence[Node], results: Sequence[Value], layout: Layout) -> list[Task]:
    """Returns the tasks in program order, after dead-code elimination and fusion."""
    users: dict[Value, list[Node | None]] = defaultdict(list, {x: [None] for x in results})
    needed = []
    for node in reversed(nodes):
        if any(users[x] for x in node.outputs):
            needed.append(node)
            for value in set(node.inputs):
                users[value].append(node)
    collectives = {node: read_collective(node.equation, layout) for node in needed}

    def is_glue(node: Node | None) -> bool:
        return node is not None and node.name != "pallas_call" and not collectives[node]

    def is_fused(node: Node) -> bool:
        if not is_glue(node) or node.name.startswith(_NEVER_FUSED):
            return False
        is_free = node.name in _FILLS or node.name == "split"
        return all(
            all(map(is_glue, users[x])) and (is_free or len(users[x]) == 1) for x in node.outputs
        )

    tasks = []
    fused: dict[Value, dict[Value, int]] = {}  # for each value that is never stored, what it reads
    for node in reversed(needed):
        reads = _reads(node, fused)
        if is_fused(node):
            for x in node.outputs:
                fused[x] = _at_most(reads, x.size) if node.name == "split" else reads
        else:
            tasks.append(Task(node, reads, collectives[node]))
    return tasks


def _reads(node: Node, fused: dict[Value, dict[Value, int]]) -> dict[Value, int]:
    """Returns the bytes that a node reads of each stored value, through any fused producers."""
    reads: dict[Value, int] = {}
    for place, value in enumerate(node.inputs):
        sources = {} if value.role == "index" else fused.get(value, {value: value.size})
        if place == 0 and node.name in _SELECTIONS:
            sources = _at_most(sources, sum(x.size for x in node.outputs))
        elif place == 0 and node.name.startswith("scatter") and value in sources:
            sources = {value: 0}
        for source, size in sources.items():
            reads[source] = min(source.size, reads.get(source, 0) + size)
    return reads


def _at_most(reads: dict[Value, int], size: int) -> dict[Value, int]:
    return {value: min(read, size) for value, read in reads.items()}


def peak_activations(tasks: Sequence[Task], results: Sequence[Value]) -> int:
    """Returns the most bytes that are live at once, with buffers at their padded size."""
    live = {x for x in results if x.role == "activation"}
    peak = 0
    for task in reversed(tasks):
        live.update(x for x in (*task.reads, *task.node.outputs) if x.role == "activation")
        peak = max(peak, sum(x.size for x in live))
        live.difference_update(task.node.outputs)
    return peak
