"""What every compile checks, at a cost independent of trip counts.

That is data paths, types, shapes, alignment, buffer limits, and that flags come in pairs.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from ascend_xla_backend.checker.diagnostics import Diagnostic, Kind
from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError, Source
from ascend_xla_backend.program.control import Body, If, Let, regions, variables_read, walk
from ascend_xla_backend.program.dtypes import FLOATS, round_up, size_of
from ascend_xla_backend.program.instructions import (
    ONE_PITCH,
    PIPES,
    SYNCHRONISATION,
    WORDS,
    Form,
    form_of,
    place_of,
)
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import (
    BLOCK_BYTES,
    FRACTAL_BYTES,
    Instruction,
    Program,
    Tile,
    fractal_side,
    variable_set,
)
from ascend_xla_backend.program.scalars import SIGNATURES, AffineExpr, FloatVariable, names_in

Fault = tuple[Kind, str]
MAX_SIDE = 4095  # the most rows in a transfer, and the longest side of a matmul
_SCALARS = {"i": (int, AffineExpr), "f": (float, FloatVariable)}


def require_legal(program: Program) -> None:
    for diagnostic in check_legality(program):
        raise AscendError(diagnostic.message, diagnostic.source)


def check_legality(program: Program) -> Iterator[Diagnostic]:
    if not 1 <= program.groups <= program.chip.groups:
        chip = program.chip
        yield Diagnostic("illegal", f"{program.groups} groups; the {chip.name} has {chip.groups}.")
    for core, stream in program.streams.items():
        defined = {"group", "lane"} if core == "vector" else {"group"}
        for item in walk(stream):
            if isinstance(item, Let | Instruction):
                for kind, fault in _faults(item, core, program.chip):
                    yield Diagnostic(kind, f"{item.name} {fault}.", item.source)
            defined.update(names_in(variable_set(item)) if not isinstance(item, Let) else ())
            if not hasattr(item, "head"):  # a while's condition is set inside it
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
        for operand in item.operands:
            yield from _tile_faults(operand, chip) if isinstance(operand, Tile) else ()
    else:
        places = ", ".join(filter(None, map(place_of, item.operands))) or "no memory"
        yield "illegal", f"has no form on the {core} core with operands in {places}"


def _scalar_faults(item: Let) -> Iterator[Fault]:
    if item.name == "load":
        [window, *others] = item.operands
        if (
            others
            or not isinstance(window, Window)
            or window.shape != (1, 1)
            or window.dtype == "u8"
        ):
            yield "illegal", "takes one window of 1x1"
        return
    kinds = [_SCALARS[letter] for letter in SIGNATURES[item.name][2:]]
    if len(kinds) != len(item.operands) or not all(map(isinstance, item.operands, kinds)):
        yield "illegal", f"takes {', '.join(kind[0].__name__ for kind in kinds)}"


def _operand_faults(item: Instruction, form: Form) -> Iterator[str]:
    pairs = list(zip(item.operands, form.operands, strict=True))
    placed = [(x, wanted.partition(":")[2]) for x, wanted in pairs if ":" in wanted]
    dtypes, first = tuple(x.dtype for x, _ in placed), item.operands[0]
    if dtypes not in form.dtypes:
        yield f"does not take {', '.join(dtypes)}"
    if item.name == "TCMPS" and "i32" in dtypes and item.operands[-1] != "EQ":
        yield "compares integers only for equality"
    if item.name in ONE_PITCH and len({x.pitch for x, letters in placed if letters == "rc"}) > 1:
        yield "needs its tiles to have one pitch"
    if isinstance(first, Window) and first.tensor.read_only:
        yield f"writes to `{first.tensor.name}`, which is read-only"
    sizes = {"1": 1}
    for x, letters in placed:
        fits = all(sizes.setdefault(a, n) == n for a, n in zip(letters, x.shape, strict=False))
        if not fits or not 0 < x.rows <= MAX_SIDE or x.columns < 1:
            yield f"does not take shapes {', '.join(f'{x.rows}x{x.columns}' for x, _ in placed)}"
    if "b" in sizes and sizes["b"] != -(-sizes["c"] // 8):
        yield f"needs a mask of one bit for each of {sizes['c']} columns"
    if "corner" in form.operands and not _is_window(*item.operands):
        yield f"needs a window that starts on a fractal and lies inside its {dtypes[1]} source"
    for x, wanted in pairs:
        if wanted in WORDS and x not in WORDS[wanted]:
            yield f"has no {wanted} mode {x}"
        if wanted in ("scalar", "variable") and not _is_scalar(x, dtypes[-1], wanted):
            yield f"cannot use {x} as a {wanted} of type {dtypes[-1]}"
        if wanted == "tmp" and not _is_enough_scratch(x, item):
            yield f"needs more scratch than {x.rows}x{x.columns} {x.dtype}"


def _is_window(part: Tile, whole: Tile, *corner: object) -> bool:
    return all(
        isinstance(start, int)
        and 0 <= start <= room - size
        and start % fractal_side(part.dtype) == 0
        for start, size, room in zip(corner, part.shape, whole.shape, strict=True)
    )


def _is_scalar(x: object, dtype: str, wanted: str) -> bool:
    if wanted == "variable" and [str(x)] != names_in(x):
        return False
    return isinstance(x, _SCALARS["f" if dtype in FLOATS else "i"])


def _is_enough_scratch(tmp: Tile, item: Instruction) -> bool:
    model = item.operands[0 if item.name == "TTRANS" else 1]
    fits = tmp.dtype == model.dtype and tmp.rows >= model.rows and tmp.columns >= model.columns
    return tmp.rows > 0 and tmp.columns > 0 and (fits or item.name == "TSEL")


def _tile_faults(tile: Tile, chip: Chip) -> Iterator[Fault]:
    lines, length = tile.shape[::-1] if tile.transposed else tile.shape
    start, step, end = BLOCK_BYTES, BLOCK_BYTES // size_of(tile.dtype), tile.end
    if tile.buffer != "UB":
        start, step = FRACTAL_BYTES, fractal_side(tile.dtype)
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
    """Each way through the stream, and each turn of a loop, must wait as often as it sets."""
    sources: dict[object, Source | None] = {}
    unpaired: dict[Any, None] = {}

    def balance(body: Body) -> Counter[object]:
        raised: Counter[object] = Counter()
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
