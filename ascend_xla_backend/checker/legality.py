"""Checks a Program's legality. Every compile does, so the cost is independent of trip counts.

That covers data paths, types, shapes, alignment, buffer limits, and that flags come in pairs.
"""

from collections import Counter
from collections.abc import Iterator

from ascend_xla_backend.checker.diagnostics import Diagnostic, Kind
from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError, Source
from ascend_xla_backend.program.control import Body, If, Let, While, regions, variables_read, walk
from ascend_xla_backend.program.dtypes import FLOATS, ceil_div, round_up, size_of
from ascend_xla_backend.program.instructions import (
    DEFINITIONS,
    PIPES,
    SYNCHRONISATION,
    WORDS,
    Form,
    accesses,
    form_of,
    place_of,
)
from ascend_xla_backend.program.limits import MAX_SIDE
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import (
    BLOCK_BYTES,
    FRACTAL_BYTES,
    Instruction,
    Operand,
    Program,
    Tile,
    fractal_side,
    variable_set,
)
from ascend_xla_backend.program.scalars import SIGNATURES, AffineExpr, FloatVariable, names_in

Fault = tuple[Kind, str]
_FlagName = tuple[Operand, ...]  # its two pipes and its id
_SCALARS = {"i": (int, AffineExpr), "f": (float, FloatVariable)}


def require_legal(program: Program) -> None:
    """Raises the first fault that `check_legality` finds."""
    for diagnostic in check_legality(program):
        raise AscendError(diagnostic.message, diagnostic.source)


def check_legality(program: Program) -> Iterator[Diagnostic]:
    """Yields each statement's faults, and each stream's unpaired flags."""
    if not 1 <= program.groups <= program.chip.groups:
        chip = program.chip
        yield Diagnostic("illegal", f"{program.groups} groups; the {chip.name} has {chip.groups}.")
    for core, stream in program.streams.items():
        defined = {"group", "lane"} if core == "vector" else {"group"}
        for item in walk(stream):
            if isinstance(item, Let | Instruction):
                for kind, fault in _faults(item, core, program.chip):
                    yield Diagnostic(kind, f"{item.name} {fault}.", item.source)
            if not isinstance(item, Let):  # the others have their target among their operands
                defined.update(names_in(variable_set(item)))
            if not isinstance(item, While):  # a while's condition is set inside it
                for name in sorted(set(variables_read(item)) - defined):
                    source = getattr(item, "source", None)
                    yield Diagnostic("uninitialised", f"`{name}` is read before it is set.", source)
            defined.update(names_in(variable_set(item)))
        yield from _unpaired_flags(stream)


def _faults(item: Let | Instruction, core: str, chip: Chip) -> Iterator[Fault]:
    if isinstance(item, Let):
        yield from _scalar_faults(item)
    elif item.name in SYNCHRONISATION:
        yield from _flag_faults(item, core, chip)
    elif (form := form_of(item)) and form.core == core:
        yield from (("illegal", fault) for fault in _operand_faults(item, form))
        for tile in item.tiles:
            yield from _tile_faults(tile, chip)
    else:
        places = ", ".join(filter(None, map(place_of, item.operands))) or "no memory"
        yield "illegal", f"has no form on the {core} core with operands in {places}"


def _scalar_faults(item: Let) -> Iterator[Fault]:
    if item.name == "load":
        [window, *others] = item.operands
        if others or not isinstance(window, Window) or window.shape != (1, 1):
            yield "illegal", "takes one window of 1x1"
        return
    kinds = [_SCALARS[letter] for letter in SIGNATURES[item.name][2:]]
    if len(kinds) != len(item.operands) or not all(map(isinstance, item.operands, kinds)):
        yield "illegal", f"takes {', '.join(kind[0].__name__ for kind in kinds)}"


def _operand_faults(item: Instruction, form: Form) -> Iterator[str]:
    pairs = list(zip(item.operands, form.operands, strict=True))
    matrices = [(x, wanted) for x, wanted in pairs if isinstance(x, Tile | Window)]
    placed = [(x, wanted.partition(":")[2]) for x, wanted in matrices if wanted != "tmp"]
    dtypes = tuple(x.dtype for x, _ in placed)
    definition = DEFINITIONS[item.name]
    if dtypes not in form.dtypes:
        yield f"does not take {', '.join(dtypes)}"
    pitches = {x.pitch for x, letters in placed if isinstance(x, Tile) and letters == "rc"}
    if definition.one_pitch and len(pitches) > 1:
        yield "needs its tiles to have one pitch"
    for memory, writes in accesses(item, form):
        if writes and isinstance(memory, Window) and memory.tensor.read_only:
            yield f"writes to `{memory.tensor.name}`, which is read-only"
    sizes = {"1": 1}
    for x, letters in placed:
        fits = all(sizes.setdefault(a, n) == n for a, n in zip(letters, x.shape, strict=False))
        if not fits or not 0 < x.rows <= MAX_SIDE or x.columns < 1:
            yield f"does not take shapes {', '.join(f'{x.rows}x{x.columns}' for x, _ in placed)}"
            return
    if "b" in sizes and sizes["b"] != ceil_div(sizes["c"], 8):
        yield f"needs a mask of one bit for each of {sizes['c']} columns"
    if "corner" in form.operands and not _is_window(item):
        yield f"needs a window that starts on a fractal and lies inside its {dtypes[1]} source"
    for operand, wanted in pairs:
        if wanted in WORDS and operand not in WORDS[wanted]:
            yield f"has no {wanted} mode {operand}"
        if wanted in ("scalar", "variable") and not _is_scalar(operand, dtypes[-1], wanted):
            yield f"cannot use {operand} as a {wanted} of type {dtypes[-1]}"
        if wanted == "scale" and not isinstance(operand, float):
            yield f"cannot use {operand} as a scale, which is a constant float"
        if wanted == "tmp" and isinstance(operand, Tile) and not _is_enough_scratch(operand, item):
            yield f"needs more scratch than {operand.rows}x{operand.columns} {operand.dtype}"
    yield from filter(None, (requirement(item) for requirement in definition.requires))


def _is_window(extract: Instruction) -> bool:
    part, whole = extract.tiles
    corner = extract.operands[2:]
    return all(
        isinstance(start, int)
        and 0 <= start <= extent - size
        and start % fractal_side(part.dtype) == 0
        for start, size, extent in zip(corner, part.shape, whole.shape, strict=True)
    )


def _is_scalar(x: object, dtype: str, wanted: str) -> bool:
    if wanted == "variable" and [str(x)] != names_in(x):
        return False
    return isinstance(x, _SCALARS["f" if dtype in FLOATS else "i"])


def _is_enough_scratch(tmp: Tile, item: Instruction) -> bool:
    model = item.tiles[0 if item.name == "TTRANS" else 1]
    fits = tmp.dtype == model.dtype and tmp.rows >= model.rows and tmp.columns >= model.columns
    return tmp.rows > 0 and tmp.columns > 0 and (fits or item.name == "TSEL")


def _tile_faults(tile: Tile, chip: Chip) -> Iterator[Fault]:
    lines, length = tile.stored_shape
    start = BLOCK_BYTES
    step = BLOCK_BYTES // size_of(tile.dtype)
    end = tile.end
    if tile.buffer != "UB":
        start = FRACTAL_BYTES
        step = fractal_side(tile.dtype)
        end = tile.address + round_up(lines, step) * tile.pitch * size_of(tile.dtype)
    if tile.address % start:
        yield (
            "alignment",
            f"has a tile at {tile.buffer} byte {tile.address}; use a multiple of {start}",
        )
    if tile.pitch % step or tile.pitch < length:
        wanted = f"a multiple of {step}, and at least {length}"
        yield "alignment", f"has a {tile.dtype} tile with a pitch of {tile.pitch}; use {wanted}"
    if tile.address < 0 or end > chip.capacity(tile.buffer):
        free = f"the {chip.name} has {chip.capacity(tile.buffer)} free"
        yield "overflow", f"reaches byte {end} of {tile.buffer}; {free}"


def _flag_faults(item: Instruction, core: str, chip: Chip) -> Iterator[Fault]:
    wanted = SYNCHRONISATION[item.name]
    if [type(x) for x in item.operands] != [str if kind == "pipe" else int for kind in wanted]:
        yield "illegal", f"takes {', '.join(wanted)}"
        return
    pipes = {"pipe_barrier": (*PIPES[core], "ALL"), "signal_core": PIPES[core][1:]}
    limit = chip.core_flags if item.name.endswith("_core") else chip.pipe_flags
    for operand in item.operands:
        if isinstance(operand, str) and operand not in pipes.get(item.name, PIPES[core]):
            yield "illegal", f"cannot name {operand} on the {core} core"
        if isinstance(operand, int) and not 0 <= operand < limit:
            yield "flag", f"uses id {operand}; ids run from 0 to {limit - 1}"


def _unpaired_flags(stream: Body) -> Iterator[Diagnostic]:
    """Finds flags that some path, or some loop's iteration, does not wait for as often as sets."""
    sources: dict[_FlagName, Source | None] = {}
    unpaired: dict[_FlagName, None] = {}

    def balance(body: Body) -> Counter[_FlagName]:
        raised: Counter[_FlagName] = Counter()
        for item in body:
            if isinstance(item, Instruction) and item.name in ("set_flag", "wait_flag"):
                raised[item.operands] += 1 if item.name == "set_flag" else -1
                if raised[item.operands] and item.operands not in unpaired:
                    sources[item.operands] = item.source
            elif inner := [balance(region) for region in regions(item)]:
                expected = inner.pop() if isinstance(item, If) else Counter()
                raised.update(expected)
                for found in inner:
                    unpaired.update(
                        dict.fromkeys(f for f in {*found, *expected} if found[f] != expected[f])
                    )
        return raised

    unpaired.update(dict.fromkeys(flag for flag, count in balance(stream).items() if count))
    for flag in unpaired:
        message = (
            f"flag {', '.join(map(str, flag))} is not paired: each set_flag needs one wait_flag."
        )
        yield Diagnostic("flag", message, sources.get(flag))
