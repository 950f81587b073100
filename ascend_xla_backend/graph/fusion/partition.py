"""Partitions a graph into kernels, by deciding which nodes are materialised in global memory.

Everything starts fused. A node is materialised when its index cannot be written, or when fusing it
would repeat costly work or leave too little parallelism. The search then starts again.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from ascend_xla_backend.graph.fusion.addressing import SMALL
from ascend_xla_backend.graph.fusion.indexing import is_trivial, nest_of
from ascend_xla_backend.graph.fusion.limits import (
    limit_matmuls,
    limit_rows,
    limit_scans,
    store_addresses,
    volume,
)
from ascend_xla_backend.graph.fusion.term_maker import MustMaterialise, TermTable
from ascend_xla_backend.graph.ir.affine import LoopAxis, axes_of
from ascend_xla_backend.graph.ir.nodes import (
    Control,
    ControlNode,
    GatherNode,
    InputNode,
    Node,
    Scan,
    ScanResultNode,
    without_views,
)
from ascend_xla_backend.graph.ir.terms import (
    AlongTerm,
    CarryTerm,
    ChooseTerm,
    DotTerm,
    LoadTerm,
    LoopNest,
    MapTerm,
    ReduceTerm,
    Term,
    topological_order,
)

MAX_PANEL = 512  # the most of a matmul's other axes that one step takes to avoid repeating work
MAX_SHARED = 2**18  # elements of a factor that every core may read for a few rows of its own
MIN_SHARES = 16  # fewer parallel points than this leave most of the cores idle
SMALL_WORK = 2**19  # elements, over all of a kernel's passes
ALONG_PASSES = 32  # that a sort or a cumulative operation takes
TRIVIAL = 2**12  # elements that cost less to work on again than a launch does


Step = LoopNest | Control


def partition(outputs: Sequence[Node], kept: Collection[Node], as_released: bool) -> list[Step]:
    """Returns the kernels in order, among any loops and branches.

    It raises MustMaterialise for a node inside a scan, or one of its results, that no kernel can
    store. The caller can then translate that scan in another way.
    """
    roots = [x for x in map(without_views, outputs) if not isinstance(x, InputNode) and x.size]
    stored = set(kept)
    trivial = 0 if as_released else TRIVIAL
    while True:
        try:
            steps = _fuse_siblings(_levels(roots, stored, trivial), trivial)
            nests = [step for step in steps if isinstance(step, LoopNest)]
            _forbid_repeats(nests, stored, trivial)
            if not as_released:
                limit_scans(nests)
            return _readers_first(steps, stored)
        except MustMaterialise as request:
            if request.node.scan or request.node in stored:
                raise
            stored.add(request.node)


def _levels(roots: Iterable[Node], stored: Collection[Node], trivial: int) -> list[list[Step]]:
    """Makes a step for each root and for what those load. A level loads only from earlier ones."""
    table: TermTable = {}
    steps: dict[Node, Step] = {}
    depths: dict[Node, int] = {}
    pending = list(roots)[::-1]
    while pending:
        root = pending[-1]
        if isinstance(root, ControlNode):
            steps[root] = root.control
        elif root not in steps:
            steps[root] = nest = _with_parallel_axes(
                nest_of(root, stored, table, trivial), stored, trivial
            )
            limit_rows(nest, stored)
            if trivial and not _is_small(nest, trivial):
                limit_matmuls(nest, stored)
            store_addresses(nest, stored)
        sources = [x for x in steps[root].sources if not isinstance(x, InputNode)]
        if missing := [x for x in sources if x not in depths]:
            pending += missing
        else:
            depths[pending.pop()] = 1 + max((depths[x] for x in sources), default=-1)
    levels = range(max(depths.values(), default=-1) + 1)
    return [[steps[x] for x, depth in depths.items() if depth == level] for level in levels]


def _work(terms: Iterable[Term]) -> int:
    """Returns roughly how many elements the vector unit passes over to compute some terms."""
    total = 0
    for term in terms:
        if isinstance(term, AlongTerm):
            total += ALONG_PASSES * volume(term.operands[0].axes)
        else:
            total += volume(term.axes)
    return total


def _is_small(nest: LoopNest, trivial: int) -> bool:
    """Whether one core would finish a nest about as soon as several could."""
    is_light = not trivial or _work(nest.terms) <= SMALL_WORK
    return is_light and all(volume(term.axes) <= SMALL for term in nest.terms)


def _with_parallel_axes(nest: LoopNest, stored: Collection[Node], trivial: int) -> LoopNest:
    """Keeps as parallel the axes along which all costly work varies, and none is reduced."""
    parallel = set(nest.parallel)
    dots = nest.terms_of(DotTerm)
    if nest.recurrence:
        parallel &= _independent_in_scan(nest, stored)
    else:
        _spread_totals(nest, stored)
    factors = {x for dot in dots for x in dot.operands if isinstance(x, MapTerm | ChooseTerm)}
    for term in reversed(nest.terms):
        if not term.is_costly and term not in factors:
            continue
        lost = {axis for axis in parallel if axis not in term.axes or axis in term.bound}
        is_wide = bool(dots) and volume(lost) > MAX_PANEL
        is_serial = volume(parallel - lost) < MIN_SHARES and not _is_small(nest, trivial)
        # Too few rows to deal out would have every core read the whole of the other factor.
        is_flat = (
            trivial > 0 and term in factors and volume(parallel - lost) < MIN_SHARES * MIN_SHARES
        )
        is_serial |= is_flat and any(volume(x.axes) > MAX_SHARED for y in dots for x in y.operands)
        if lost and (is_wide or is_serial) and not term.node.scan:
            inner = [
                x
                for x in topological_order([term])
                if isinstance(x, DotTerm) and lost & set(x.axes)
            ]
            # Of a chain that would be serial, the first link that is much work goes to all cores.
            links = (x for x in topological_order([term]) if x.is_costly and trivial and not dots)
            heavy = (x for x in links if _work(topological_order([x])) > SMALL_WORK // 2)
            node = (inner[-1] if inner else next(heavy, term)).node
            if node is not nest.stores[0].access.node and not node.scan and node not in stored:
                raise MustMaterialise(node)
        parallel -= lost
    return replace(nest, parallel=tuple(axis for axis in nest.parallel if axis in parallel))


def _spread_totals(nest: LoopNest, stored: Collection[Node]) -> None:
    """Materialises the operand of a reduction to a few totals, if it is costly to compute.

    Fused, as in a mean loss, it would leave one core all the work.
    """
    for total in nest.terms_of(ReduceTerm):
        [x] = total.operands
        if volume(total.axes) < MIN_SHARES <= volume(x.axes) and x.node not in stored:
            work = (volume(y.axes + y.bound) for y in topological_order([x]) if y.is_costly)
            if max(work, default=0) > max(SMALL, MIN_SHARES * volume(x.axes)):
                raise MustMaterialise(x.node)


def _independent_in_scan(nest: LoopNest, stored: Collection[Node]) -> set[LoopAxis]:
    """Returns the axes along which a scan's points never meet.

    It materialises whatever cannot run inside the scan's loop.
    """
    assert nest.recurrence
    time = nest.recurrence.time
    root = nest.stores[0]
    for term in nest.terms:
        is_outside = not term.node.scan and term.is_costly
        if is_outside and (not isinstance(term, ReduceTerm) or time in term.bound):
            is_after = any(
                isinstance(x, CarryTerm) or x.node.scan for x in topological_order([term])
            )
            raise MustMaterialise(
                _scan_result(root.access.node, nest, stored) if is_after else term.node
            )
    is_stacked = time in axes_of(root.access.index)
    if is_stacked and any(isinstance(x, CarryTerm) and time not in x.axes for x in nest.terms):
        raise MustMaterialise(_scan_result(root.access.node, nest, stored))
    independent = set(nest.parallel) - {time} - {x.axis for x in nest.terms_of(ChooseTerm)}
    carries = {store.access.node: store.access.index for store in nest.recurrence.updates}
    for term in nest.terms_of(CarryTerm):
        pairs = zip(term.access.index, carries[term.access.node], strict=True)
        independent -= set(axes_of(x for pair in pairs if pair[0] != pair[1] for x in pair))
    return independent


def _scan_result(root: Node, nest: LoopNest, stored: Collection[Node]) -> Node:
    """Returns a result of the scan that `root` uses and that is not yet stored, or else `root`."""
    assert nest.recurrence
    pending = list(root.operands)
    seen: set[Node] = set()
    while pending:
        node = pending.pop()
        if node in seen or node in stored:
            continue
        if isinstance(node, ScanResultNode) and node.loop is nest.recurrence.scan:
            return node
        seen.add(node)
        pending += node.operands
    return root


def _fuse_siblings(levels: list[list[Step]], trivial: int) -> list[Step]:
    """Merges the nests of each level where that pays: horizontal fusion."""
    steps: list[Step] = []
    for level in levels:
        fused: list[LoopNest] = []
        for nest in (step for step in level if isinstance(step, LoopNest)):
            for number, other in enumerate(fused):
                if both := _merge(other, nest, trivial):
                    fused[number] = both
                    break
            else:
                fused.append(nest)
        steps += [*fused, *dict.fromkeys(step for step in level if isinstance(step, Control))]
    return steps


def _merge(first: LoopNest, second: LoopNest, trivial: int) -> LoopNest | None:
    """Returns one nest for both, if they share work and enough of their parallel axes."""

    def work(nest: LoopNest) -> set[Term]:
        is_cube = bool(first.terms_of(DotTerm) or second.terms_of(DotTerm))
        return {x for x in nest.terms if x.axes and (x.is_costly or not is_cube)}

    parallel = tuple(axis for axis in first.parallel if axis in second.parallel)
    stores = first.stores + second.stores
    loop = first.recurrence
    other = second.recurrence
    if first.updates or second.updates or first.guard or second.guard:
        return None
    if loop and other and (loop.scan, loop.time) == (other.scan, other.time):
        initial = tuple(dict.fromkeys(loop.initial + other.initial))
        updates = tuple(dict.fromkeys(loop.updates + other.updates))
        if len({x.access.node for x in updates}) < max(len(initial), len(updates)):
            return None  # they index a carry in different ways
        both = LoopNest(stores, replace(loop, initial=initial, updates=updates), parallel)
    elif not (loop or other) and work(first) & work(second):
        both = LoopNest(stores, None, parallel)
    else:
        return None
    # A nest of much work must not lose its parallel axes to one that never had any.
    large = [x for x in (first, second) if not (trivial and _is_small(x, trivial))]
    least = min(MIN_SHARES, *(volume(x.parallel) for x in large or (first, second)))
    return both if volume(parallel) >= least or _is_small(both, trivial) else None


def _readers_first(steps: list[Step], stored: Collection[Node]) -> list[Step]:
    """Delays each update until the array's old value has been read, which saves a copy of it."""
    ordered: list[Step] = []
    pending = list(steps)

    def readers(step: Step) -> list[LoadTerm]:
        if isinstance(step, Control) or not step.updates:
            return []
        targets = {update.target for update in step.updates}
        others = (x for x in pending if x is not step and isinstance(x, LoopNest))
        return [x for other in others for x in other.terms_of(LoadTerm) if x.access.node in targets]

    while pending:
        missing = {node for step in pending for node in step.results}
        ready = [step for step in pending if missing.isdisjoint(step.sources)]
        chosen = next((step for step in ready if not readers(step)), ready[0])
        for load in readers(chosen):  # which is fused into a user of the new value
            if isinstance(load.node, GatherNode) and not (load.node in stored or load.node.scan):
                raise MustMaterialise(load.node)
        ordered.append(chosen)
        pending = [step for step in pending if step is not chosen]
    return ordered


def _forbid_repeats(nests: list[LoopNest], stored: Collection[Node], trivial: int) -> None:
    """Materialises costly work that two kernels would both do."""
    users: dict[Node | Scan, list[LoopNest]] = defaultdict(list)
    for nest in nests:
        for node in dict.fromkeys(x.node for x in reversed(nest.terms) if x.is_costly):
            users[node].append(nest)
        if nest.recurrence:
            users[nest.recurrence.scan].append(nest)
    # The results of one sort come together, so two kernels must not each compute one of them.
    sorts: dict[str, dict[Node, LoopNest]] = defaultdict(dict)
    for nest in nests if trivial else ():
        for term in nest.terms_of(AlongTerm):
            sorts[term.node.operation.path][term.node] = nest
    for results in sorts.values():
        storable = [x for x in results if not (x.scan or x in stored)]
        if storable and len(set(map(id, results.values()))) > 1:
            raise MustMaterialise(storable[0])
    for shared, each in users.items():
        if len(each) == 1 or (isinstance(shared, Node) and is_trivial(shared, trivial)):
            continue
        roots = ((store.access.node, nest) for nest in each for store in nest.stores)
        nodes = [shared] if isinstance(shared, Node) else [_scan_result(*x, stored) for x in roots]
        if storable := [x for x in nodes if not x.scan and x not in stored]:
            raise MustMaterialise(storable[0])
