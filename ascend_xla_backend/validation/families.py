"""Chooses a row's kernel, and reads that kernel's parameters from the row."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.ir.dtypes import round_up, size_of
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.validation.clauses import Clauses, chip_of, dtypes_of
from ascend_xla_backend.validation.kernels import gated_delta
from ascend_xla_backend.validation.kernels.attention import Tiling, attention
from ascend_xla_backend.validation.kernels.elementwise import add, elementwise, gelu
from ascend_xla_backend.validation.kernels.gemm import gemm
from ascend_xla_backend.validation.kernels.instruction import repeated
from ascend_xla_backend.validation.kernels.loads import Order, loads
from ascend_xla_backend.validation.kernels.recurrent import recurrent
from ascend_xla_backend.validation.rows import Row

MAX_UNROLL = 64
_CORES = "# (?:vector |cube )?cores?"
_FRACTIONS = {"half": 2, "third": 3, "quarter": 4, "sixth": 6, "eighth": 8}
_BUFFERS = {"single": 1, "no double": 1, "double": 2, "triple": 3}


@dataclass(frozen=True)
class Rebuilt:
    program: Program
    bypass_l2: tuple[str, ...] = ()
    on_core: bool = False  # whether the source timed the vector pipe alone, not the launch


@dataclass(frozen=True)
class _Words:
    kernel: str
    chip: Chip
    shape: Clauses
    dtypes: list[str]
    schedule: Clauses


def family_of(row: Row) -> str:
    """The key that its schedule starts with. A lone instruction counts as V4."""
    key = re.match(r"[A-Z]\d+\b|ONE ISOLATED", row.schedule.upper())
    return "" if not key else "V4" if key[0] == "ONE ISOLATED" else key[0]


def rebuild(row: Row) -> Rebuilt:
    """Raises an AscendError that says why, if the row is not one that can be rebuilt."""
    family, kernel = family_of(row), row.kernel.lower()
    read = next(
        (x for key, name, x in _READERS if key == family and re.fullmatch(name, kernel)), None
    )
    if read is None:
        raise AscendError("this kernel has not been rebuilt.")
    shape, schedule = Clauses(row.shape), Clauses(row.schedule)
    schedule.take(family.lower())
    rebuilt = read(_Words(kernel, chip_of(row.device), shape, dtypes_of(row.dtype), schedule))
    shape.finish()
    schedule.finish()
    return rebuilt


def _unrolled(name: str, count: int) -> int:
    if count > MAX_UNROLL:
        raise AscendError(f"{name} is {count}; the limit is {MAX_UNROLL}.")
    return count


def _buffers(schedule: Clauses, default: int) -> int:
    found = schedule.take(rf"({'|'.join(_BUFFERS)})~buffer(?:s|ed|ing)?")
    return _BUFFERS[found[1]] if found else default


def _bypassed(schedule: Clauses, inputs: str, results: str = "") -> tuple[str, ...]:
    schedule.skip("no l2 bypass")
    found = schedule.take(r"(?:(inputs?|loads?|outputs?|all) )?(?:bypass(?:es|ing)? l2|l2 bypass)")
    names = {"outp": results, "all": inputs + results}.get(found[-1][:4], inputs) if found else ""
    return tuple(names)


def _gemm(row: _Words) -> Rebuilt:
    schedule = row.schedule
    shape: Any = tuple(map(row.shape.size, "MNK"))
    base: Any = schedule.numbers("the base block", "base (?:block )?#x#x#", 128, 256, 64)
    schedule.skip("matmul alone")
    if found := schedule.take(r"#x# (?:per core|each)|\(#x#\)"):
        rectangle: Any = tuple(map(int, found[1:]))
        schedule.skip("#x# cores|last column #")
    else:
        split = schedule.numbers("the cores' split", "#x# (?:cube )?cores?")
        sides = zip(shape, split, base, strict=False)
        rectangle = tuple(round_up(-(-size // cores), block) for size, cores, block in sides)
    step = _unrolled("the L1 step", schedule.number("the L1 step", "l1 step[ =]#", 4))
    dtypes = row.dtypes[0], row.dtypes[-1]
    return Rebuilt(gemm(row.chip, shape, rectangle, base, step, _buffers(schedule, 2), dtypes))


def _elementwise(row: _Words) -> Rebuilt:
    schedule, is_add = row.schedule, row.kernel == "add"
    if schedule.take("scalar loop"):
        raise AscendError("a Program cannot write to UB from the scalar unit.")
    schedule.skip("gelu alone")
    shape: Any = row.shape.numbers("the shape", "#x#")
    cores = schedule.number("the cores", _CORES, 2 * row.chip.groups)
    # The source of the GELU gives neither its tile nor its buffers.
    tile = schedule.number("the tile", "tile[ =]#(?: elements)?", *[] if is_add else [8192])
    buffers = _buffers(schedule, 1 if is_add else 2)
    conflicts = schedule.take("(no|without|avoids?) bank~conflicts?|bank~conflict~(free)")
    schedule.skip("(?:with )?bank~conflicts?")
    compute, inputs = (add, "xy") if is_add else (gelu, "x")
    program = elementwise(
        row.chip, compute, inputs, shape, row.dtypes[0], cores, tile, buffers, bool(conflicts)
    )
    return Rebuilt(program, _bypassed(schedule, inputs, "z"))


def _loads(row: _Words) -> Rebuilt:
    schedule, buffer = row.schedule, row.kernel[-2:].upper()
    shape: Any = row.shape.numbers("the shape", "#x#")
    tile: Any = schedule.numbers("the tile", "tile[ =]#x#")
    cores = schedule.number("the cores", _CORES, row.chip.groups * (2 if buffer == "UB" else 1))
    order: Order = "split"
    if schedule.take("(?:every|each) core reads (?:all|everything|the whole matrix)"):
        order = "rotated" if schedule.take("(?:in )?(?:rotated|staggered)(?: order)?") else "same"
        schedule.skip("(?:in )?(?:the )?same order")
    band = schedule.take(f"each column ({'|'.join(_FRACTIONS)})")
    passes = 2 if schedule.take("twice") else schedule.number("the passes", "# times", 1)
    schedule.skip("(?:the )?whole matrix|once|(?:mis|un)?aligned(?: rows| width)?|nd~(?:to|2)~nz")
    bands = _FRACTIONS[band[1]] if band else 1
    program = loads(row.chip, buffer, shape, row.dtypes[0], cores, tile, order, bands, passes)
    return Rebuilt(program, _bypassed(schedule, "x"))


def _instruction(row: _Words) -> Rebuilt:
    dtype, times = row.dtypes[0], row.shape.number("the count", "issued # times", 1)
    repeats = row.shape.number("the repeats", "# repeats?", 0)
    elements = row.shape.number("the size", "# elements", repeats * 256 // size_of(dtype))
    if found := row.schedule.take(r"one isolated (\w+)"):
        return Rebuilt(repeated(row.chip, found[1].upper(), dtype, elements, times), on_core=True)
    if row.schedule.take("stride"):
        raise AscendError("a Program cannot set the stride between blocks.")
    places: dict[str, int] = {}
    while found := row.schedule.take(r"((?:(?:src[01]|dst)=)+)(0x[0-9a-f]{1,8})"):
        places |= dict.fromkeys(found[1].split("=")[:-1], int(found[2], 16))
    if len(places) < 3 or not row.kernel.startswith("vadd"):
        raise AscendError("the row must be a vadd, and give src0, src1 and dst.")
    addresses = [places[name] for name in ("dst", "src0", "src1")]
    return Rebuilt(repeated(row.chip, "TADD", dtype, elements, times, addresses), on_core=True)


def _attention(row: _Words) -> Rebuilt:
    shape, schedule = row.shape, row.schedule
    shape.skip("non~causal")
    schedule.skip("all cores")
    tiling = Tiling(
        schedule.number("the queries", "# query rows(?: each| per core)?", Tiling.queries),
        schedule.number("the keys", "# keys per matmul", Tiling.matmul_keys),
        schedule.number("the keys", "#(?: keys)? per hand~off", Tiling.hand_off_keys),
        schedule.number("the lead", "# tiles? ahead", Tiling.ahead),
        schedule.number("the ring", "ring depth[ =]#", Tiling.ring),
    )
    _unrolled("the count of matmuls in a hand-off", tiling.hand_off_keys // tiling.matmul_keys)
    cores = schedule.number("the cores", _CORES, row.chip.groups)
    sizes = shape.size("heads", 1), shape.size("Sq"), shape.size("Skv"), shape.size("D")
    return Rebuilt(attention(row.chip, *sizes, row.dtypes[0], cores, tiling))


def _heads(shape: Clauses) -> tuple[int, int]:
    both = shape.size("H", 0)
    return (both, both) if both else (shape.size("Hk"), shape.size("Hv"))


def _recurrent(row: _Words) -> Rebuilt:
    shape, schedule = row.shape, row.schedule
    if row.dtypes[-1] != "f32":
        raise AscendError("only a float32 state has been rebuilt.")
    schedule.skip("vector only|state stays in ub")
    span = _unrolled("the window", schedule.number("the window", "#~token windows?", 8))
    cores = schedule.number("the cores", _CORES, 2 * row.chip.groups)
    dtype = next((x for x in row.dtypes if x != "f32"), "bf16")
    sizes = shape.size("B"), shape.size("T"), _heads(shape), (shape.size("K"), shape.size("V"))
    return Rebuilt(recurrent(row.chip, *sizes, cores, span, dtype))


def _gated_delta(row: _Words) -> Rebuilt:
    shape, schedule = row.shape, row.schedule
    side = schedule.size("chunk", 128)
    if {shape.size("K"), shape.size("V")} != {side} or side not in (32, 64, 128):
        raise AscendError("only K = V = chunk has been rebuilt, at 32, 64 or 128.")
    schedule.skip("token~major")
    blocks = schedule.number("the blocks", f"# (?:persistent )?blocks?|{_CORES}", row.chip.groups)
    sizes = shape.number("seqs", "(?:seqs|b)=#"), shape.size("T"), *_heads(shape)
    stage = getattr(gated_delta, row.kernel.removeprefix("gdn_pto_"))
    return Rebuilt(stage(row.chip, gated_delta.Problem(*sizes, side, blocks, row.dtypes[0])))


_READERS: list[tuple[str, str, Callable[[_Words], Rebuilt]]] = [
    ("G1", "gemm.*", _gemm),
    ("G3", "gemm.*", _gemm),
    ("G3", "gelu", _elementwise),
    ("V1", "add", _elementwise),
    ("V2", "load_gm_to_(ub|l1)", _loads),
    ("V4", ".*", _instruction),
    ("F1", ".*attention.*", _attention),
    ("K4", "kda_recurrent_ascendc", _recurrent),
    ("K3", "gdn_pto_(kkt|solve_tril|chunk_h)", _gated_delta),
]
