"""Chooses a row's kernel, and reads that kernel's parameters from the row."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from math import gcd, prod
from typing import get_args

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.program.dtypes import ceil_div, round_up, size_of
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.validation.clauses import Clauses, Dtypes, chip_of, dtypes_of
from ascend_xla_backend.validation.kernels import gated_delta, probes
from ascend_xla_backend.validation.kernels.attention import AttentionTiling, attention
from ascend_xla_backend.validation.kernels.elementwise import add, elementwise, gelu
from ascend_xla_backend.validation.kernels.gemm import gemm
from ascend_xla_backend.validation.kernels.instruction import repeated
from ascend_xla_backend.validation.kernels.loads import Order, loads
from ascend_xla_backend.validation.kernels.recurrent import recurrent
from ascend_xla_backend.validation.rows import Row
from ascend_xla_backend.validation.work import LINE_BYTES

MAX_UNROLL = 64
_CORES = "# (?:vector |cube )?cores?"
_FRACTIONS = {"half": 2, "third": 3, "quarter": 4, "sixth": 6, "eighth": 8}
_BUFFERS = {"single": 1, "no double": 1, "double": 2, "triple": 3}
_ARRAYS = r"\b(?:(?:input|load|read|output|store|write|result)s?|all|[xyz])\b"


@dataclass(frozen=True)
class Length:
    """A size in which the kernel's time is linear, and the kernel at any other value of it."""

    value: int
    step: int
    build: Callable[[int], Program]


@dataclass(frozen=True)
class Rebuilt:
    """A measured kernel as a Program, with how its source timed it."""

    program: Program
    bypass_l2: tuple[str, ...] = ()
    on_core: bool = False  # whether the source timed the vector pipe alone, not the launch
    length: Length | None = None


@dataclass(frozen=True)
class _Words:
    kernel: str
    chip: Chip
    shape: Clauses
    dtypes: Dtypes
    schedule: Clauses


def family_of(row: Row) -> str:
    """Returns the key that a row's schedule starts with. A lone instruction counts as V4."""
    key = re.match(r"[A-Z]\d+\b|(?:ONE|1) ISOLATED", row.schedule.upper())
    return "" if not key else "V4" if "ISOLATED" in key[0] else key[0]


def rebuild(row: Row, chip: Chip | None = None) -> Rebuilt:
    """Rebuilds a row's kernel, or raises an AscendError that says why it cannot.

    `chip` takes the place of the row's own, which it must extend.
    """
    family = family_of(row)
    kernel = row.kernel.lower()
    read = next(
        (x for key, name, x in _READERS if key == family and re.fullmatch(name, kernel)), None
    )
    if read is None:
        raise AscendError("this kernel has not been rebuilt.")
    own = chip_of(row.device)
    if chip and chip.base != own.base:
        raise AscendError(f"it is for the {own.name}, and {chip.name} is a {chip.base}.")
    shape = Clauses(row.shape)
    schedule = Clauses(row.schedule)
    schedule.take(family.lower())
    rebuilt = read(_Words(kernel, chip or own, shape, dtypes_of(row.dtype), schedule))
    shape.finish()
    schedule.finish()
    return rebuilt


def _unrolled(name: str, count: int) -> int:
    if count > MAX_UNROLL:
        raise AscendError(f"{name} is {count}; the limit is {MAX_UNROLL}.")
    return count


def _buffers(schedule: Clauses, default: int) -> int:
    ping_pong = schedule.take("ping~pong(?: buffer(?:s|ing)?)?")
    if found := schedule.take(rf"({'|'.join(_BUFFERS)})~buffer(?:s|ed|ing)?"):
        return _BUFFERS[found[1]]
    count = schedule.number("the buffers", "# buffers?", 2 if ping_pong else default)
    return _unrolled("the count of buffers", count)


def _bypassed(schedule: Clauses, inputs: str, results: str = "") -> tuple[str, ...]:
    """Returns the arrays that bypass L2. `inputs` and `results` have a letter for each."""
    schedule.skip("no l2 bypass")
    groups = {
        **dict.fromkeys(("input", "load", "read"), inputs),
        **dict.fromkeys(("output", "store", "write", "result"), results),
        **{name: name for name in inputs + results},
        "all": inputs + results,
    }
    listed = rf"(?:both )?{_ARRAYS}(?:(?:,|,? and) {_ARRAYS})*"
    names = ""
    while found := schedule.take(
        rf"(?:{listed} )?(?:bypass(?:es|ing)? (?:the )?l2|l2 bypass)(?: (?:for|on) {listed})?"
    ):
        for word in re.findall(_ARRAYS, found[0]) or ["inputs"]:
            if not (group := groups.get(word.removesuffix("s"))):
                raise AscendError(f"this kernel has no {word} to bypass L2.")
            names += group
    return tuple(names)


def _gemm(row: _Words) -> Rebuilt:
    schedule = row.schedule
    m, n, k = map(row.shape.size, "MNK")
    base_m, base_n, base_k = schedule.numbers(
        "the base block", "base (?:block )?#x#x#", 128, 256, 64
    )
    schedule.skip("matmul alone")
    rows, columns = _rectangle(row, (m, n), (base_m, base_n))
    step = _unrolled("the L1 step", schedule.number("the L1 step", "l1 step[ =]#", 4))
    dtypes = row.dtypes.operands, row.dtypes.result
    base = base_m, base_n, base_k
    buffers = _buffers(schedule, 2)
    return Rebuilt(gemm(row.chip, (m, n, k), (rows, columns), base, step, buffers, dtypes))


def _rectangle(row: _Words, shape: tuple[int, ...], base: tuple[int, ...]) -> tuple[int, ...]:
    """Returns a core's part of the result. A bare count gets the smallest, then the squarest."""

    def share(split: tuple[int, ...]) -> tuple[int, ...]:
        sides = zip(shape, split, base, strict=True)
        return tuple(round_up(ceil_div(size, cores), block) for size, cores, block in sides)

    schedule = row.schedule
    split = schedule.numbers("the cores' split", "#x# (?:cube )?cores?", 0, 0)
    count = row.chip.groups if schedule.take("all cores") else schedule.number("cores", _CORES, 0)
    rectangle = schedule.numbers("a core's part", r"#x# (?:per core|each)|\(#x#\)", 0, 0)
    if count and prod(rectangle) == count:  # as in `24 cores (4x6)`
        split = rectangle
        rectangle = (0, 0)
    if count > row.chip.groups:
        raise AscendError(f"it needs {count} core groups; the {row.chip.name} has fewer.")
    if all(rectangle):
        used = tuple(ceil_div(size, side) for size, side in zip(shape, rectangle, strict=True))
    elif all(split):
        used = split
        rectangle = share(split)
    elif count:
        used = (count, 1)
        shares = (share((down, count // down)) for down in range(1, count + 1))
        rectangle = min(shares, key=lambda sides: (prod(sides), sum(sides)))
    else:
        raise AscendError("the row does not give the cores' split.")
    last = (shape[1] - 1) % rectangle[1] + 1
    said = schedule.number("the last column", "last column #", last)
    if split not in ((0, 0), used) or count not in (0, prod(used)) or said != last:
        raise AscendError(
            f"its clauses disagree: {rectangle[0]}x{rectangle[1]} for each core takes "
            f"{used[0]}x{used[1]} cores, with a last column of {last}."
        )
    return rectangle


def _elementwise(row: _Words) -> Rebuilt:
    schedule = row.schedule
    is_add = row.kernel == "add"
    if schedule.take("scalar loop"):
        raise AscendError("a Program cannot write to UB from the scalar unit.")
    schedule.skip("gelu alone")
    shape = row.shape.pair("the shape", "#x#")
    cores = schedule.number("the cores", _CORES, 2 * row.chip.groups)
    # The source of the GELU gives neither its tile nor its buffers.
    tile = schedule.number("the tile", "tile[ =]#(?: elements)?", *[] if is_add else [8192])
    buffers = _buffers(schedule, 1 if is_add else 2)
    conflicts = schedule.take("(no|without|avoids?) bank~conflicts?|bank~conflict~(free)")
    schedule.skip("(?:with )?bank~conflicts?")
    compute, inputs = (add, "xy") if is_add else (gelu, "x")
    program = elementwise(
        row.chip, compute, inputs, shape, row.dtypes.operands, cores, tile, buffers, bool(conflicts)
    )
    return Rebuilt(program, _bypassed(schedule, inputs, "z"))


def _loads(row: _Words) -> Rebuilt:
    schedule = row.schedule
    buffer = row.kernel[-2:].upper()
    shape = row.shape.pair("the shape", "#x#")
    tile = schedule.pair("the tile", "tile[ =]#x#")
    cores = schedule.number("the cores", _CORES, row.chip.groups * (2 if buffer == "UB" else 1))
    reads_all = schedule.take(
        "(?:every|each|all) cores? reads? (?:all|everything|the whole matrix)"
    )
    rotated = schedule.take("(?:in )?(?:rotated|staggered)(?: order)?")
    same = not rotated and schedule.take("(?:in )?(?:the )?same order")
    order: Order = "rotated" if rotated else "same" if same or reads_all else "split"
    bands = _bands(schedule)
    passes = 2 if schedule.take("twice") else schedule.number("passes", "# (?:times|passes)", 1)
    schedule.skip("(?:the )?whole matrix|once|nd~(?:to|2)~nz|read|loaded|each")
    dtype = row.dtypes.operands
    pitch = _pitch(schedule, shape[1], LINE_BYTES // size_of(dtype))
    program = loads(row.chip, buffer, shape, dtype, cores, tile, order, bands, passes, pitch)
    return Rebuilt(program, _bypassed(schedule, "x"))


def _bands(schedule: Clauses) -> int:
    found = schedule.take(f"(?:each|#) column ({'|'.join(_FRACTIONS)}|halve)s?")
    if not found:
        return schedule.number("the bands", "# column (?:band|block|slice)s?", 1)
    bands = _FRACTIONS.get(found[-1], 2)
    if found[1].isdigit() and int(found[1]) != bands:
        raise AscendError(f"{found[0]!r} do not make a whole matrix.")
    return bands


def _pitch(schedule: Clauses, columns: int, line: int) -> int:
    """Rows are padded as little as will make them aligned, or not, if a clause says which."""
    found = schedule.take(
        "(?:rows? |width )?(?:are |is )?(not |non-)?(?:512~b(?:yte)?~)?(mis|un)?aligned"
        "(?: rows| width)?(?: to 512~b(?:ytes)?)?"
    )
    if not found:
        return columns
    return columns + (columns % line == 0) if found[1:] else round_up(columns, line)


def _instruction(row: _Words) -> Rebuilt:
    dtype = row.dtypes.operands
    times = row.shape.number("the count", "issued # times", 1)
    repeats = row.shape.number("the repeats", "# repeats?", 0)
    elements = row.shape.number("the size", "# elements", repeats * 256 // size_of(dtype))
    if found := row.schedule.take(r"1 isolated (\w+)"):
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
    shape = row.shape
    schedule = row.schedule
    shape.skip("non~causal")
    schedule.skip("all cores|non~causal")
    if shape.take("causal") or schedule.take("causal"):
        raise AscendError("causal attention has not been rebuilt.")
    heads = shape.size("heads", 1)
    queries = shape.size("Sq")
    keys = shape.size("Skv")
    rows = schedule.number(
        "the queries", "# query rows(?: each| per core)?", AttentionTiling.queries
    )
    step = schedule.number("the keys", "# keys per matmul", 0)
    usual = gcd(keys, max(step, AttentionTiling.hand_off_keys))
    span = min(keys, schedule.number("the keys", "#(?: keys)? per hand~off", usual))
    tiling = AttentionTiling(
        min(queries, rows),
        min(keys, step) or min(span, AttentionTiling.matmul_keys),
        span,
        schedule.number("the lead", r"(?:q ?k(?:\^?t)? )?# tiles? ahead", AttentionTiling.ahead),
        schedule.number("the ring", "ring depth[ =]#", AttentionTiling.ring),
    )
    _unrolled("the count of matmuls in a hand-off", span // tiling.matmul_keys)
    cores = schedule.number("the cores", _CORES, row.chip.groups)
    sizes = heads, queries, keys, shape.size("D")
    return Rebuilt(attention(row.chip, *sizes, row.dtypes.operands, cores, tiling))


def _heads(shape: Clauses) -> tuple[int, int]:
    both = shape.size("H", 0)
    return (both, both) if both else (shape.size("Hk"), shape.size("Hv"))


def _recurrent(row: _Words) -> Rebuilt:
    shape = row.shape
    schedule = row.schedule
    if row.dtypes.state != "f32":
        raise AscendError("only a float32 state has been rebuilt.")
    schedule.skip("vector only|state stays in ub")
    span = _unrolled("the window", schedule.number("the window", "#~token windows?", 8))
    cores = schedule.number("the cores", _CORES, 2 * row.chip.groups)
    dtype = "bf16" if row.dtypes.operands == "f32" else row.dtypes.operands
    sequences = shape.size("B")
    heads = _heads(shape)
    dims = (shape.size("K"), shape.size("V"))

    def build(tokens: int) -> Program:
        return recurrent(row.chip, sequences, tokens, heads, dims, cores, span, dtype)

    length = Length(shape.size("T"), span, build)
    return Rebuilt(build(length.value), length=length)


def _gated_delta(row: _Words) -> Rebuilt:
    shape = row.shape
    schedule = row.schedule
    chunk = schedule.size("chunk", 128)
    dim = shape.size("K")
    if shape.size("V") != dim or not {chunk, dim} <= {32, 64, 128}:
        raise AscendError("only K = V has been rebuilt, with K and the chunk at 32, 64 or 128.")
    schedule.skip("token~major")
    blocks = schedule.number("the blocks", f"# (?:persistent )?blocks?|{_CORES}", row.chip.groups)
    sequences = shape.number("seqs", "(?:seqs|b)=#")
    heads = _heads(shape)
    stage = getattr(gated_delta, row.kernel.removeprefix("gdn_pto_"))

    def build(tokens: int) -> Program:
        sizes = sequences, tokens, *heads, chunk, dim, blocks
        return stage(row.chip, gated_delta.Sizes(*sizes, row.dtypes.operands))

    length = Length(shape.size("T"), chunk, build)
    return Rebuilt(build(length.value), length=length)


def _times(row: _Words, dtype: str) -> int:
    """Returns how often a probe repeats its work. Each kind of probe has one type."""
    if row.dtypes.operands != dtype:
        raise AscendError(f"this kernel has been rebuilt only for {dtype}.")
    return row.schedule.number("the count", "# times")


def _empty(row: _Words) -> Rebuilt:
    return Rebuilt(probes.empty(row.chip, row.schedule.number("the groups", "# groups?")))


def _signals(row: _Words) -> Rebuilt:
    return Rebuilt(probes.signals(row.chip, row.schedule.number("the count", "# times")))


def _vector_loop(row: _Words) -> Rebuilt:
    shape = row.shape.pair("the shape", "#x#")
    burst = row.schedule.number("the burst", "bursts of #", 1)
    divisions = row.schedule.number("the divisions", "then # divisions?", 0)
    times = _times(row, "f32")
    return Rebuilt(probes.vector_loop(row.chip, row.kernel.upper(), shape, times, burst, divisions))


def _cube_loop(row: _Words) -> Rebuilt:
    m, n, k = map(row.shape.size, "MNK")
    return Rebuilt(probes.cube_loop(row.chip, row.kernel, (m, n, k), _times(row, "f16")))


def _transfers(row: _Words) -> Rebuilt:
    schedule = row.schedule
    cores = next((x for x in get_args(probes.Cores) if schedule.take(x)), None)
    if cores is None:
        raise AscendError(f"the row must give one of: {', '.join(get_args(probes.Cores))}.")
    shared = schedule.number("the tiles", "# shared tiles?", 0)
    tiles = shared or schedule.number("the tiles", "# tiles? each")
    in_flight = _unrolled("the count in flight", schedule.number("the flight", "# in flight", 1))
    traffic = probes.Traffic(cores, tiles, bool(shared), _times(row, "f16"), in_flight)
    shape = row.shape.pair("the tile", "#x#")
    return Rebuilt(probes.transfers(row.chip, row.kernel == "store", shape, traffic))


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
    ("C1", "empty", _empty),
    ("C1", "signals", _signals),
    ("C1", r"t\w+", _vector_loop),
    ("C1", "l1_to_l0[ab]|matmul|l0c_to_(l1|gm)", _cube_loop),
    ("C1", "load|store", _transfers),
]
