"""What every compile checks: data paths, types, shapes, alignment, buffer limits and flags."""

from collections import Counter
from collections.abc import Iterator

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.ir.control import segments
from ascend_xla_backend.ir.dtypes import FLOATS, size_of
from ascend_xla_backend.ir.scalars import Real, Sum
from ascend_xla_backend.program.instructions import (
    PIPES,
    SYNCHRONISATION,
    WORDS,
    Form,
    form_of,
    place_of,
)
from ascend_xla_backend.program.program import (
    BLOCK_BYTES,
    FRACTAL_BYTES,
    Instruction,
    Program,
    Tile,
)


def check_legality(program: Program) -> None:
    for core, stream in (("cube", program.cube), ("vector", program.vector)):
        for segment in segments(stream):
            raised: Counter[tuple[object, ...]] = Counter()
            for item in segment:
                if isinstance(item, Instruction):
                    for fault in _faults(item, core, program.chip, raised):
                        raise AscendError(f"{item.name} {fault}.", item.source)
            for flag in +raised:
                raise AscendError(f"set_flag {flag} in {program.name} is never waited for.")


def _faults(
    item: Instruction, core: str, chip: Chip, raised: Counter[tuple[object, ...]]
) -> Iterator[str]:
    if item.name in SYNCHRONISATION:
        yield from _flag_faults(item, core, chip, raised)
        return
    form = form_of(item)
    if form is None or form.core != core:
        places = ", ".join(filter(None, map(place_of, item.operands)))
        yield f"has no form on the {core} core with operands in {places}"
        return
    yield from _operand_faults(item, form)
    for operand in item.operands:
        if isinstance(operand, Tile):
            yield from _tile_faults(operand, chip)


def _operand_faults(item: Instruction, form: Form) -> Iterator[str]:
    pairs = list(zip(item.operands, form.operands, strict=True))
    placed = [(x, wanted.partition(":")[2]) for x, wanted in pairs if ":" in wanted]
    dtypes = tuple(x.dtype for x, _ in placed)
    if dtypes not in form.dtypes:
        yield f"does not take {', '.join(dtypes)}"
    if item.name.startswith("TCMP") and "i32" in dtypes and item.operands[-1] != "EQ":
        yield "compares integers only for equality"
    sizes = {"1": 1}
    for x, letters in placed:
        for letter, size in zip(letters, x.shape, strict=False):
            if letter != "_" and sizes.setdefault(letter, size) != size:
                shapes = ", ".join(f"{x.rows}x{x.columns}" for x, _ in placed)
                yield f"does not take shapes {shapes}"
    for x, wanted in pairs:
        if wanted in WORDS and x not in WORDS[wanted]:
            yield f"has no {wanted} mode {x}"
        kinds = (float, Real) if dtypes[-1] in FLOATS else (int, Sum)
        if wanted in ("scalar", "variable") and not isinstance(x, kinds):
            yield f"cannot use {x} as a scalar of type {dtypes[-1]}"


def _tile_faults(tile: Tile, chip: Chip) -> Iterator[str]:
    alignment = BLOCK_BYTES if tile.buffer == "UB" else FRACTAL_BYTES
    if tile.address % alignment or tile.pitch * size_of(tile.dtype) % BLOCK_BYTES:
        yield (
            f"has a tile at {tile.buffer} byte {tile.address} with a pitch of {tile.pitch}; tiles "
            f"start on {alignment} bytes and rows on {BLOCK_BYTES}"
        )
    if tile.address < 0 or tile.end > chip.capacity(tile.buffer):
        yield (
            f"reaches byte {tile.end} of {tile.buffer}; the {chip.name} has "
            f"{chip.capacity(tile.buffer)} free"
        )


def _flag_faults(
    item: Instruction, core: str, chip: Chip, raised: Counter[tuple[object, ...]]
) -> Iterator[str]:
    pipes = {"pipe_barrier": (*PIPES[core], "ALL"), "signal_core": PIPES[core][1:]}
    limit = chip.core_flags if item.name.endswith("_core") else chip.pipe_flags
    for operand in item.operands:
        if isinstance(operand, str) and operand not in pipes.get(item.name, PIPES[core]):
            yield f"cannot name {operand} on the {core} core"
        if isinstance(operand, int) and not 0 <= operand < limit:
            yield f"uses id {operand}; ids run from 0 to {limit - 1}"
    if item.name.endswith("_flag"):
        raised[item.operands] += 1 if item.name == "set_flag" else -1
        if raised[item.operands] not in (0, 1):
            yield f"{item.operands} is not paired: each set needs one wait before the next"
