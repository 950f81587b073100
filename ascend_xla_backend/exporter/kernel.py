"""A Program as a C++17 header: a function for each kind of core, the entry point and a launcher."""

import hashlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np

from ascend_xla_backend.exporter.arguments import C_TYPES, arguments_of, pointer_name
from ascend_xla_backend.program.control import Body, For, If, Let, While, walk
from ascend_xla_backend.program.dtypes import FLOATS, round_up, size_of
from ascend_xla_backend.program.instructions import DEFINITIONS, WORDS
from ascend_xla_backend.program.memo import once_per_program
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import (
    Instruction,
    Operand,
    Program,
    Tile,
    fractal_side,
    variable_set,
)
from ascend_xla_backend.program.scalars import (
    AffineExpr,
    FloatVariable,
    Index,
    Scalar,
    names_in,
    wrap_int32,
)

MAX_NAME = 80  # characters of a kernel's name in its symbol, which also names its file

_TILE_TYPES = {
    ("UB", False): "Ub", ("UB", True): "UbColumn",
    ("L1", False): "L1", ("L1", True): "L1Transposed",
    ("L0A", False): "TileLeft", ("L0B", False): "TileRight", ("L0C", False): "TileAcc",
}  # fmt: skip
_EXPRESSIONS = {
    "copy": "{}", "mul": "int32_t(int64_t({}) * {})", "select": "{} ? {} : {}",
    "and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}",
    "eq": "{} == {}", "ne": "{} != {}", "lt": "{} < {}", "le": "{} <= {}",
    "min": "scalar::min<int32_t>({}, {})", "max": "scalar::max<int32_t>({}, {})",
    **{name: f"scalar::{name}({{}}, {{}})" for name in ("div", "rem", "shl", "shr")},
    "fcopy": "{}", "fselect": "{} ? {} : {}", "float": "float({})", "int": "scalar::to_int({})",
    "fadd": "{} + {}", "fsub": "{} - {}", "fmul": "{} * {}", "fdiv": "{} / {}",
    "feq": "{} == {}", "fne": "{} != {}", "flt": "{} < {}", "fle": "{} <= {}",
    "fmin": "scalar::min({}, {})", "fmax": "scalar::max({}, {})",
}  # fmt: skip
_PREFIXES = {
    "compare": "CmpMode::",
    "rounding": "RoundMode::CAST_",
    "pattern": "MaskPattern::",
}
_MODES = {word: _PREFIXES[kind] + word for kind, words in WORDS.items() for word in words}
_SYNCHRONISATION = {
    "set_flag": "set_flag(PIPE_{}, PIPE_{}, EVENT_ID{})",
    "wait_flag": "wait_flag(PIPE_{}, PIPE_{}, EVENT_ID{})",
    "pipe_barrier": "pipe_barrier(PIPE_{})",
    "signal_core": "signal_core<PIPE_{}>({})",
    "wait_core": "wait_flag_dev({})",
}


@dataclass(frozen=True)
class _Tall(Tile):
    """A tile that is declared with more rows than are valid."""

    declared_rows: int = 0


@once_per_program
def entry_point(program: Program) -> str:
    """Returns the kernel's symbol. Kernels share one only if their text is equal."""
    digest = hashlib.sha256(str(program).encode()).hexdigest()
    return f"{program.name[:MAX_NAME]}_kernel_{digest[:10]}"


def launcher(program: Program) -> str:
    """Returns the name of the host function that launches a kernel."""
    return f"launch_{entry_point(program)}"


def kernel_header(program: Program) -> str:
    """Returns a kernel's source."""
    entry = entry_point(program)
    names = [f"{tensor.name}_bytes" for tensor in arguments_of(program)]
    parameters = ",\n    ".join(f"__gm__ uint8_t* {name}" for name in names)
    pointers = ", ".join(f"arrays[{number}]" for number in range(len(names)))
    cube, vector = (_Function(program, body).text() for body in (program.cube, program.vector))
    return f"""\
// {program.name}, for the {program.chip.name}.
// Exported by ling-jax from a Pallas kernel, whose lines the comments give.
// A tile is named by its buffer, byte address, type and shape.
#pragma once

#include "support.h"

#if HAS_TILES && (defined(__DAV_CUBE__) || defined(__CPU_SIM))
AICORE inline void cube_of_{entry}(int64_t group,
    {parameters}) {{
{cube}}}
#endif

#if HAS_TILES && (defined(__DAV_VEC__) || defined(__CPU_SIM))
AICORE inline void vector_of_{entry}(int64_t group, int64_t lane,
    {parameters}) {{
  set_mask_norm();
  set_vector_mask(-1, -1);
{vector}}}
#endif

#if !defined(__CPU_SIM) && !defined(__COSTMODEL)
extern "C" __global__ AICORE void {entry}(uint64_t flags,
    {parameters}) {{
#if HAS_TILES
  set_ffts_base_addr(flags);
#ifdef __DAV_CUBE__
  cube_of_{entry}(get_block_idx(), {", ".join(names)});
#endif
#ifdef __DAV_VEC__
  vector_of_{entry}(get_block_idx(), get_subblockid(), {", ".join(names)});
#endif
#endif
}}

void {launcher(program)}(void* stream, uint64_t flags, uint8_t* const* arrays) {{
  LAUNCH({entry}, {program.groups}, stream)(flags, {pointers});
}}
#else
void {launcher(program)}(void*, uint64_t, uint8_t* const* arrays) {{
  run_on_host({program.groups}, [&](int group, int lane) {{
    if (lane < 0) return cube_of_{entry}(group, {pointers});
    vector_of_{entry}(group, lane, {pointers});
  }});
}}
#endif
"""


class _Function:
    """Writes one core's function, declaring the tiles and pointers that its statements use."""

    def __init__(self, program: Program, body: Body) -> None:
        self.program = program
        self.body = body
        self.tiles: dict[Tile, str] = {}
        self.pointers: dict[str, str] = {}
        targets = [variable_set(item) for item in walk(body) if not isinstance(item, For)]
        self.variables = list(dict.fromkeys(filter(None, targets)))
        self.source: object = None

    def text(self) -> str:
        code = list(self.statements(self.body, "  "))
        head = list(self.pointers.values())
        for kind, c_type in ((AffineExpr, "int64_t"), (FloatVariable, "float")):
            names = [f"{_index(x)} = 0" for x in self.variables if isinstance(x, kind)]
            head += (f"{c_type} {', '.join(names[i : i + 8])};" for i in range(0, len(names), 8))
        head += (_declaration(tile, name) for tile, name in self.tiles.items())
        declarations = "".join(f"  {line}\n" for line in head)
        statements = "".join(f"{line}\n" for line in code)
        return f"{declarations}\n{statements}" if head else statements

    def statements(self, body: Body, indent: str) -> Iterator[str]:
        inner = indent + "  "
        for item in body:
            if isinstance(item, For):
                i, start, stop = map(_index, (item.index, item.start, item.stop))
                yield f"{indent}for (int64_t {i} = {start}; {i} < {stop}; {i} += {item.step}) {{"
                yield from self.statements(item.body, inner)
            elif isinstance(item, If):
                yield f"{indent}if ({_scalar(item.condition)}) {{"
                yield from self.statements(item.body, inner)
                if item.otherwise:
                    yield f"{indent}}} else {{"
                yield from self.statements(item.otherwise, inner)
            elif isinstance(item, While):
                yield f"{indent}while (true) {{"
                yield from self.statements(item.head, inner)
                yield f"{inner}if (!{_scalar(item.condition)}) break;"
                yield from self.statements(item.body, inner)
            else:
                if item.source and item.source != self.source and item.name not in _SYNCHRONISATION:
                    self.source = item.source
                    yield f"{indent}// {item.source}"
                if isinstance(item, Let):
                    yield f"{indent}{self.let(item)};"
                elif item.name == "PRINT":
                    yield f"{indent}// The kernel prints here, on the emulator only."
                else:
                    yield f"{indent}{self.instruction(item)};"
                continue
            self.source = None
            yield f"{indent}}}"

    def let(self, item: Let) -> str:
        window = item.operands[0]
        if not isinstance(window, Window):
            scalars = (_scalar(x) for x in item.operands if not isinstance(x, Window))
            value = _EXPRESSIONS[item.name].format(*scalars)
            return f"{_index(item.target)} = {value}"
        place = self.place(window)
        value = f"scalar::read_bfloat16({place})" if window.dtype == "bf16" else f"*({place})"
        value = value if window.tensor.read_only else f"scalar::read_fresh({place})"
        inside = [
            f"{_index(x)} > 0" for x in (window.valid_rows, window.valid_columns) if x is not None
        ]
        return f"{_index(item.target)} = " + (
            f"{' && '.join(inside)} ? +{value} : 0" if inside else value
        )

    def instruction(self, item: Instruction) -> str:
        name = item.name
        if name in _SYNCHRONISATION:
            return _SYNCHRONISATION[name].format(*item.operands)
        if name == "TPREFETCH":
            return self.prefetch(item)
        if any(isinstance(operand, Window) for operand in item.operands):
            return self.transfer(item)
        if target := variable_set(item):
            return f"{_index(target)} = {self.tile(item.tiles[0])}.GetValue(0)"
        arguments = [self.argument(item, operand) for operand in _as_pto_wants(item)]
        function = DEFINITIONS[name].pto or name
        if DEFINITIONS[name].accumulates:  # PTO names the accumulator again as a source
            arguments.insert(0, arguments[0])
        elif function == "TCVT" and item.tiles[0].dtype not in FLOATS:
            arguments.append("SaturationMode::ON")
        elif name == "TEXTRACT" and len(arguments) == 2:
            arguments += ["0", "0"]
        elif name == "TCOLSUM":
            arguments.append("false")
        elif name == "TGATHER":  # scratch of the positions' type, which only 16-bit tables use
            arguments.append(arguments[-1])
        elif name == "TGATHER_PATTERN":
            pattern = arguments.pop()
            function += f"<{', '.join(map(_tile_type, item.tiles))}, {pattern}>"
        elif name == "TMRGSORT":  # PTO counts a run in floats, two to a pair
            arguments[-1] = f"2 * {arguments[-1]}"
        return f"{function}({', '.join(arguments)})"

    def argument(self, item: Instruction, operand: Operand) -> str:
        assert not isinstance(operand, Window)
        if isinstance(operand, Tile):
            return self.tile(operand)
        if isinstance(operand, str):
            return _MODES[operand]
        if item.name == "TEXTRACT":
            return str(operand)
        dtype = item.tiles[-1].dtype
        if dtype == "f32" or (dtype == "i32" and isinstance(operand, int)):
            return _scalar(operand)
        return f"{C_TYPES[dtype]}({_index(operand) if dtype == 'i32' else _scalar(operand)})"

    def transfer(self, item: Instruction) -> str:
        [tile] = item.tiles
        window = item.window
        near = self.tile(tile) if window.is_whole else str(tile.address)
        far = self.place(window)
        verb = "load" if item.name == "TLOAD" else "store"
        arguments = [near, far] if item.name == "TLOAD" else [far, near]
        # A single row has no use for its array's stride, which may not fit the instruction.
        template = str(window.columns if window.rows == 1 else window.stride)
        if not window.is_whole:
            verb += "_edge"
            template = f"{_tile_type(tile, '-1, -1')}, {template}"
            arguments.append(_clipped(window.rows, window.valid_rows))
            arguments.append(_clipped(window.columns, window.valid_columns))
        if item.name == "TSTORE_ADD":
            arguments.append("Add()")
        elif isinstance(scale := item.operands[-1], float):
            bits = int(np.float32(scale).view(np.uint32))
            arguments.append(f"Scale{{{bits:#x} /* {scale:g} */}}")
        return f"{verb}<{template}>({', '.join(arguments)})"

    def prefetch(self, item: Instruction) -> str:
        window = item.window
        stride = window.columns if window.rows == 1 else window.stride
        rows = _clipped(window.rows, window.valid_rows)
        columns = _clipped(window.columns, window.valid_columns)
        scratch = self.tile(item.tiles[0])
        return f"prefetch<{stride}>({scratch}, {self.place(window)}, {rows}, {columns})"

    def place(self, window: Window) -> str:
        tensor = window.tensor
        c_type = f"__gm__ {C_TYPES[window.dtype]}*"
        name = pointer_name(tensor, window.dtype)
        start = f"{tensor.name}_bytes"
        if tensor is self.program.workspace:
            start = f"({start} + group * {tensor.size})"
        self.pointers[name] = f"{c_type} {name} = ({c_type}){start};"
        return (
            name if window.offset == 0 else f"{name} + {_index(window.offset)}".replace("+ -", "- ")
        )

    def tile(self, tile: Tile) -> str:
        if tile not in self.tiles:
            name = f"{tile.buffer.lower()}_{tile.address}_{tile.dtype}_{tile.rows}x{tile.columns}"
            name += "t" * tile.transposed
            self.tiles[tile] = f"{name}_{len(self.tiles)}" if name in self.tiles.values() else name
        return self.tiles[tile]


def _as_pto_wants(item: Instruction) -> list[Operand]:
    """Gives tiles the types that PTO takes, and widens some into their own padding.

    On the device, TEXPANDS takes any tile for a contiguous one. The simulator's TCMPS and TSEL
    take a mask for one unbroken stream of bits, and its row reductions want as many rows in the
    source as the result has room for.
    """
    if views := DEFINITIONS[item.name].views:
        return [_viewed(x, dtype) for x, dtype in zip_longest(item.operands, views)]
    if item.name in ("TROWSUM", "TROWMAX"):
        result, source, tmp = item.tiles
        if source.rows != result.pitch:
            return [result, _Tall(**vars(source), declared_rows=result.pitch), tmp]

    def widened(x: Operand) -> Operand:
        if not isinstance(x, Tile):
            return x
        if item.name == "TSEL":
            return x if x.dtype == "u8" else replace(x, columns=round_up(x.columns, 8))
        return replace(x, columns=x.pitch // 8 if x.dtype == "u8" else x.pitch)

    is_affected = item.name in ("TEXPANDS", "TCMPS", "TSEL")
    return list(map(widened, item.operands) if is_affected else item.operands)


def _viewed(x: Operand, dtype: str | None) -> Operand:
    """Returns a tile's bytes as another type. For i4, the pitch still counts bytes."""
    if dtype is None or not isinstance(x, Tile):
        return x
    if dtype == "i4":
        return replace(x, dtype=dtype, columns=2 * x.columns)
    parts = size_of(x.dtype) // size_of(dtype)
    return replace(x, dtype=dtype, columns=parts * x.columns, pitch=parts * x.pitch)


def _declaration(tile: Tile, name: str) -> str:
    assign = f"TASSIGN({name}, {tile.address});"
    if tile.dtype == "i4":  # it may have more columns than its pitch, which a type cannot say
        return f"{_tile_type(tile, '-1, -1')} {name}({tile.rows}, {tile.columns}); {assign}"
    if tile.buffer in ("L0A", "L0B"):
        # Unless it is told that they are padded to 16, the cube takes float32 as padded to 8.
        assign += f" {name}.SetKAligned({str(tile.dtype == 'f32').lower()});"
    return f"{_tile_type(tile)} {name}; {assign}"


def _clipped(size: int, valid: Index | None) -> str:
    return str(size) if valid is None else f"scalar::min<int64_t>({_index(valid)}, {size})"


def _tile_type(tile: Tile, valid: str = "") -> str:
    lines = tile.columns if tile.transposed else getattr(tile, "declared_rows", tile.rows)
    lines = lines if tile.buffer == "UB" else round_up(lines, fractal_side(tile.dtype))
    rows, columns = (tile.pitch, lines) if tile.transposed else (lines, tile.pitch)
    sizes = f"{rows}, {columns}, {valid or f'{tile.rows}, {tile.columns}'}"
    return f"{_TILE_TYPES[tile.buffer, tile.transposed]}<{C_TYPES[tile.dtype]}, {sizes}>"


def _index(x: Scalar) -> str:
    """Spells an expression. A name that the compiler did not make is kept clear of keywords."""
    text = re.sub(r"\b(?!(?:group|lane|job)\b)[a-z]\w*", _variable_name, str(x))
    return re.sub(r"(?<=.)([+*-])", r" \1 ", text)


def _variable_name(match: re.Match[str]) -> str:
    return match[0] if re.fullmatch(r"[a-z]+\d+b?", match[0]) else f"{match[0]}_value"


def _scalar(x: Scalar) -> str:
    """Spells an operand of scalar arithmetic, which is int32 or float32."""
    if isinstance(x, float):
        sign = "-" * (math.copysign(1, x) < 0)
        with np.errstate(over="ignore"):
            size = np.float32(abs(x))
        if not np.isfinite(size):
            return '__builtin_nanf("")' if np.isnan(size) else f"{sign}__builtin_inff()"
        return f"{sign}{size!s}f"
    if isinstance(x, int):
        return str(wrap_int32(x))
    return _index(x) if names_in(x) == [str(x)] else f"int32_t({_index(x)})"
