"""The type rules of the tile dialect: the operands, shape and element type of each operation."""

from collections.abc import Sequence
from math import prod
from types import UnionType

from ascend_xla_backend.kernel.ir.gemm import Gemm
from ascend_xla_backend.kernel.ir.operations import (
    COMPARISONS,
    ELEMENTWISE,
    OP_SIGNATURES,
    Along,
    Kind,
    Op,
    OperandType,
    Shape,
    Value,
    broadcast_shape,
)
from ascend_xla_backend.program.dtypes import size_of
from ascend_xla_backend.program.instructions import INSTRUCTIONS
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.scalars import Scalar, Variable

_CLASSES: dict[OperandType, type | UnionType] = {
    OperandType.TILE: Op,
    OperandType.SCALAR: Scalar,
    OperandType.VALUE: Value,
    OperandType.WINDOW: Window,
    OperandType.VARIABLE: Variable,
}
_CHANGE_THE_DTYPE = COMPARISONS | {Kind.CONVERT, Kind.BITCAST, Kind.MATMUL, Kind.STORE_MATMUL}
# The types of the result and of the operand, where a kind fixes them.
_FIXED_DTYPES = {
    Kind.UNSIGNED: ("f16", "i8"),
    Kind.UNPACK: ("f16", "i8"),
    Kind.PACK: ("i8", "f16"),
}


def type_fault(op: Op) -> str | None:
    """Describes the first rule that an operation breaks, if it breaks any."""
    return _signature_fault(op) or _shape_fault(op) or _dtype_fault(op)


def gemm_fault(windows: Sequence[Window], transposed: Sequence[bool]) -> str | None:
    """Describes what is wrong with a gemm's result and factors, if anything is."""
    if len(transposed) != len(windows) - 1 or len(transposed) % 2 or not transposed:
        return "a gemm has pairs of factors, and says of each whether it is transposed."
    gemm = Gemm.of(windows, transposed)
    factors = [factor.shape for product in gemm.products for factor in product]
    return _product_fault(factors, gemm.result.shape)


def _signature_fault(op: Op) -> str | None:
    signature = OP_SIGNATURES[op.kind]
    wanted = signature.fixed + signature.repeated
    while signature.repeated and len(wanted) < len(op.operands):
        wanted += signature.repeated
    classes = map(_CLASSES.__getitem__, wanted)
    if len(wanted) != len(op.operands) or not all(map(isinstance, op.operands, classes)):
        return f"its operands should be ({', '.join(wanted)})."
    is_left_out = op.attribute is None and signature.is_attribute_optional
    if not (is_left_out or isinstance(op.attribute, signature.attribute or type(None))):
        name = signature.attribute.__name__ if signature.attribute else "absent"
        return f"its attribute should be {name}."
    if isinstance(op.attribute, Along) and op.axis not in (0, 1):
        return "an axis is 0 or 1."
    return None


def _shape_fault(op: Op) -> str | None:
    if min(op.shape) < 1:
        return "a tile cannot be empty."
    if op.kind in (Kind.MATMUL, Kind.STORE_MATMUL):
        return _product_fault([x.shape for x in op.tiles], (op.written or op).shape)
    if op.kind is Kind.GEMM:
        return gemm_fault(op.windows, op.transposed)
    return None if _has_right_shape(op) else "its shape does not follow from its operands'."


def _product_fault(factors: Sequence[Shape], result: Shape) -> str | None:
    for (rows, depth), (other_depth, columns) in zip(factors[::2], factors[1::2], strict=True):
        if depth != other_depth or (rows, columns) != result:
            left = f"{rows}x{depth}"
            return f"{left} times {other_depth}x{columns} is not {result[0]}x{result[1]}."
    return None


def _has_right_shape(op: Op) -> bool:
    rows, columns = op.shape
    shapes = [x.shape for x in op.tiles]
    if op.kind in ELEMENTWISE:
        broadcasts = all(r in (1, rows) and c in (1, columns) for r, c in shapes)
        if op.kind is Kind.BROADCAST:
            return broadcasts
        return broadcasts and bool(shapes) and broadcast_shape(op.tiles) == op.shape
    match op.kind:
        case Kind.LOAD:
            return op.window.shape == op.shape
        case Kind.STORE | Kind.STORE_ADD:
            return op.window.shape == op.input.shape == op.shape
        case Kind.EXTRACT:
            return op.input.shape == (1, 1)
        case Kind.CONSTANT:
            return op.elements.shape == op.shape
        case Kind.TRANSPOSE:
            return op.input.shape == (columns, rows)
        case Kind.RESHAPE:
            return prod(op.input.shape) == rows * columns
        case Kind.BITCAST:
            row_bytes = op.input.shape[1] * size_of(op.input.dtype)
            return (op.input.shape[0], row_bytes) == (rows, columns * size_of(op.dtype))
        case Kind.UNPACK:
            return op.shape == (op.input.shape[0], 2 * op.input.shape[1])
        case Kind.PACK:
            return op.input.shape == (rows, 2 * columns)
        case Kind.REPEAT:
            return op.input.shape[0] == rows and columns % op.input.shape[1] == 0
        case Kind.STRIDE:
            return op.input.shape in ((rows, 2 * columns), (rows, 4 * columns))
        case Kind.GATHER:
            return op.input.shape == op.shape
        case Kind.SCATTER:
            return shapes[0] == shapes[1]
        case Kind.SORT:
            return rows == 1 and shapes[0] == shapes[1] == (1, columns / 2)
        case Kind.MERGE:
            return rows == 1 and shapes[0] == op.shape
        case Kind.SLICE:
            axes = zip(op.corner, op.shape, op.input.shape, strict=True)
            return all(0 <= start <= whole - size for start, size, whole in axes)
        case Kind.CONCAT:
            across = 1 - op.axis
            length = sum(shape[op.axis] for shape in shapes)
            return length == op.shape[op.axis] and all(
                x[across] == op.shape[across] for x in shapes
            )
        case Kind.SUM | Kind.AMAX:
            across = 1 - op.axis
            return op.shape[op.axis] == 1 and op.shape[across] == op.input.shape[across]
    # An instruction's shapes are checked in the Program, once it has addresses.
    return op.kind in (Kind.PTO, Kind.FILL, Kind.PRINT, Kind.BARRIER, Kind.SCRATCH)


def _dtype_fault(op: Op) -> str | None:
    if op.kind is Kind.PTO:
        return _instruction_fault(op)
    if op.kind in _FIXED_DTYPES:
        result, operand = wanted = _FIXED_DTYPES[op.kind]
        return None if (op.dtype, op.input.dtype) == wanted else f"it takes {operand} to {result}."
    tiles = op.tiles
    if op.kind is Kind.SORT:
        is_right = [x.dtype for x in (op, *tiles)] == ["i32", "f32", "i32"]
        return None if is_right else "it takes f32 keys and i32 positions to i32 pairs."
    if op.kind in (Kind.GATHER, Kind.SCATTER):
        *tiles, positions = tiles
        if positions.dtype != "i32":
            return "positions are i32."
    if op.kind is Kind.SELECT:  # the mask has a type of its own
        tiles = [x for x in op.operands[1:] if isinstance(x, Op)]
    dtypes = {x.dtype for x in tiles}
    if op.kind not in _CHANGE_THE_DTYPE:
        dtypes.add(op.dtype)
    if op.kind in (Kind.LOAD, Kind.STORE, Kind.STORE_ADD):
        dtypes.add(op.window.dtype)
    if len(dtypes) > 1 and op.kind not in (Kind.MATMUL, Kind.STORE_MATMUL):
        return f"it mixes {' and '.join(sorted(dtypes))}."
    return None


def _instruction_fault(op: Op) -> str | None:
    opcode = op.pto.opcode
    forms = [form for form in INSTRUCTIONS.get(opcode, ()) if form.core == "vector"]
    if not forms:
        return f"the vector core has no `{opcode}`."
    dtypes = (op.dtype, *(x.dtype for x in op.tiles))
    if not any(dtypes in form.dtypes for form in forms):
        return f"`{opcode}` has no form for {', '.join(dtypes)}."
    return None
