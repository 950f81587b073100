"""Decides which nodes are stored, and so which kernels there are.

Everything starts fused. A node is cut off when its index cannot be written, or when fusing it
would repeat costly work or leave too little to share out; then the search starts again.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from math import prod

from ascend_xla_backend.graph.fusion.indexing import Cut, Table, nest_of
from ascend_xla_backend.graph.ir.affine import Axis, axes_of
from ascend_xla_backend.graph.ir.nodes import COSTLY, Node, Scan
from ascend_xla_backend.graph.ir.terms import Nest, Term, below

MAX_PANEL = 512  # the most of a matmul's other axes that one step takes to avoid repeating work
MIN_SHARES = 16  # fewer parallel points than this leave most of the cores idle
SMALL = 2**16  # elements that one core handles in about the time of a launch


def without_reshapes(node: Node) -> Node:
    """What must be stored for it, since a stored array takes any shape for free."""
    return node.operands[0] if node.kind == "reshape" else node


def partition(outputs: Sequence[Node], kept: Collection[Node]) -> list[Nest]:
    """The kernels, in order. A Cut that escapes is inside a scan, or is one of its results."""
    roots = [x for x in map(without_reshapes, outputs) if x.kind != "input" and x.size]
    stored = set(kept)
    while True:
        try:
            nests = _fused(_levels(roots, stored))
            _forbid_repeats(nests, stored)
            return nests
        except Cut as cut:
            if cut.node.scan or cut.node in stored:
                raise
            stored.add(cut.node)


def _levels(roots: Iterable[Node], stored: Collection[Node]) -> list[list[Nest]]:
    """A kernel for each root and for what those load. None loads from its own level or later."""
    table: Table = {}
    nests: dict[Node, Nest] = {}
    depths: dict[Node, int] = {}
    pending = list(roots)[::-1]
    while pending:
        if (root := pending[-1]) not in nests:
            nests[root] = _with_parallel_axes(nest_of(root, stored, table), stored)
        sources = [x.node for x in nests[root].of_kind("load") if x.node.kind != "input"]
        if missing := [x for x in sources if x not in depths]:
            pending += missing
        else:
            depths[pending.pop()] = 1 + max((depths[x] for x in sources), default=-1)
    levels = range(max(depths.values(), default=-1) + 1)
    return [[nests[x] for x, depth in depths.items() if depth == level] for level in levels]


def _volume(axes: Iterable[Axis]) -> int:
    return prod(axis.size for axis in axes)


def _is_small(nest: Nest) -> bool:
    return all(_volume(term.axes) <= SMALL for term in nest.terms)


def _with_parallel_axes(nest: Nest, stored: Collection[Node]) -> Nest:
    """An axis is parallel if all costly work varies along it, and nothing runs across it."""
    parallel, dots = set(nest.parallel), nest.of_kind("dot")
    if nest.recurrence:
        parallel &= _apart_in_scan(nest, stored)
    else:
        _spread_totals(nest, stored)
    factors = {x for dot in dots for x in dot.operands if x.kind in ("map", "choose")}
    for term in reversed(nest.terms):
        if term.kind not in COSTLY and term not in factors:
            continue
        lost = {axis for axis in parallel if axis not in term.axes or axis in term.bound}
        is_wide = bool(dots) and _volume(lost) > MAX_PANEL
        is_serial = _volume(parallel - lost) < MIN_SHARES and not _is_small(nest)
        if lost and (is_wide or is_serial) and not term.node.scan:
            inner = [x for x in below([term]) if x.kind == "dot" and lost & set(x.axes)]
            node = (inner[-1] if inner else term).node
            if node is not nest.stores[0].access.node and not node.scan and node not in stored:
                raise Cut(node)
        parallel -= lost
    return replace(nest, parallel=tuple(axis for axis in nest.parallel if axis in parallel))


def _spread_totals(nest: Nest, stored: Collection[Node]) -> None:
    """A few totals of many costly terms, as in a mean loss, would leave one core all the work."""
    for total in nest.of_kind("reduce"):
        [x] = total.operands
        if _volume(total.axes) < MIN_SHARES <= _volume(x.axes) and x.node not in stored:
            work = (_volume(y.axes + y.bound) for y in below([x]) if y.kind in COSTLY)
            if max(work, default=0) > max(SMALL, MIN_SHARES * _volume(x.axes)):
                raise Cut(x.node)


def _apart_in_scan(nest: Nest, stored: Collection[Node]) -> set[Axis]:
    """The axes along which a scan's points never meet. Cuts off what cannot run turn by turn."""
    assert nest.recurrence
    time, root = nest.recurrence.time, nest.stores[0]
    for term in nest.terms:
        is_outside = not term.node.scan and term.kind in COSTLY
        if is_outside and (term.kind != "reduce" or time in term.bound):
            is_after = any(x.kind == "state" or x.node.scan for x in below([term]))
            raise Cut(_scan_result(root.access.node, nest, stored) if is_after else term.node)
    is_turn = time in axes_of(root.access.index)
    if is_turn and any(x.kind == "state" and time not in x.axes for x in nest.terms):
        raise Cut(_scan_result(root.access.node, nest, stored))
    apart = set(nest.parallel) - {time} - {x.attribute[0] for x in nest.of_kind("choose")}
    carries = {store.access.node: store.access.index for store in nest.recurrence.updates}
    for term in nest.of_kind("state"):
        pairs = zip(term.attribute.index, carries[term.attribute.node], strict=True)
        apart -= set(axes_of(x for pair in pairs if pair[0] != pair[1] for x in pair))
    return apart


def _scan_result(root: Node, nest: Nest, stored: Collection[Node]) -> Node:
    """One that `root` uses and that is not yet stored, or else `root`."""
    assert nest.recurrence
    pending, seen = list(root.operands), set[Node]()
    while pending:
        if (node := pending.pop()) in seen or node in stored:
            continue
        if node.attribute is nest.recurrence.scan:
            return node
        seen.add(node)
        pending += node.operands
    return root


def _fused(levels: list[list[Nest]]) -> list[Nest]:
    kernels: list[Nest] = []
    for level in levels:
        fused: list[Nest] = []
        for nest in level:
            for number, other in enumerate(fused):
                if both := _together(other, nest):
                    fused[number] = both
                    break
            else:
                fused.append(nest)
        kernels += fused
    return kernels


def _together(first: Nest, second: Nest) -> Nest | None:
    """One kernel for both, if they share work and enough of their parallel axes."""

    def work(nest: Nest) -> set[Term]:
        is_cube = bool(first.of_kind("dot") or second.of_kind("dot"))
        return {x for x in nest.terms if x.axes and (x.kind in COSTLY or not is_cube)}

    parallel = tuple(axis for axis in first.parallel if axis in second.parallel)
    stores, loop, other = first.stores + second.stores, first.recurrence, second.recurrence
    if loop and other and (loop.scan, loop.time) == (other.scan, other.time):
        initial = tuple(dict.fromkeys(loop.initial + other.initial))
        updates = tuple(dict.fromkeys(loop.updates + other.updates))
        if len({x.access.node for x in updates}) < max(len(initial), len(updates)):
            return None  # they index a carry in different ways
        both = Nest(stores, replace(loop, initial=initial, updates=updates), parallel)
    elif not (loop or other) and work(first) & work(second):
        both = Nest(stores, None, parallel)
    else:
        return None
    least = min(MIN_SHARES, _volume(first.parallel), _volume(second.parallel))
    return both if _volume(parallel) >= least or _is_small(both) else None


def _forbid_repeats(nests: list[Nest], stored: Collection[Node]) -> None:
    """Costly work that two kernels would both do is done once, and stored."""
    users: dict[Node | Scan, list[Nest]] = defaultdict(list)
    for nest in nests:
        for node in dict.fromkeys(x.node for x in reversed(nest.terms) if x.kind in COSTLY):
            users[node].append(nest)
        if nest.recurrence:
            users[nest.recurrence.scan].append(nest)
    for shared, each in users.items():
        if len(each) == 1:
            continue
        roots = ((store.access.node, nest) for nest in each for store in nest.stores)
        nodes = [shared] if isinstance(shared, Node) else [_scan_result(*x, stored) for x in roots]
        if cuttable := [x for x in nodes if not x.scan and x not in stored]:
            raise Cut(cuttable[0])
