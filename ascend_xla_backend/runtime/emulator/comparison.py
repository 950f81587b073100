"""Compares a Program's results on the emulator with its kernel's on Pallas's interpreter.

The two round differently, and a kernel may magnify that without limit. So a difference counts only
if it is far more than either's own results move when the inputs move by one unit in the last place
(ulp). The emulator's count too, as XLA may simplify a sensitive expression away.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout

import jax
import jax.numpy as jnp
import numpy as np

from ascend_xla_backend.checker.diagnostics import Diagnostic
from ascend_xla_backend.program.control import walk
from ascend_xla_backend.program.dtypes import FLOATS, NUMPY
from ascend_xla_backend.program.memory import Tensor, Tile, Window
from ascend_xla_backend.program.program import Instruction, Interpret, Program
from ascend_xla_backend.runtime.emulator.launch import run

MAX_BYTES = 2**26  # of a launch's arrays; the interpreter may copy them at every step of the grid
# Differences that need no explaining, relative to a value plus the mean size of its array.
_ROUNDING = {"f32": 1e-3, "f16": 1e-2, "bf16": 5e-2}
_MARGIN = 8  # times the effect of one ulp
# A near tie can fall the other way, and a kernel can be sensitive to values that it makes itself.
# So an unexplained difference is only a warning, unless it is this large in this share of a result.
_GROSS = 5e-2
_WIDESPREAD = 1e-2


def poisoned_results(program: Program, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Runs a Program without printing. What it leaves unset has every bit set: NaN, for a float."""
    with redirect_stdout(io.StringIO()):
        return [np.asarray(x) for x in run(program, *operands, shuffle=0)]


def rounded_types(program: Program) -> set[str]:
    """Returns the types to which a Program converts floats, or scales its accumulators."""
    found = set()
    for item in walk(program.cube + program.vector):
        if isinstance(item, Instruction) and item.name.startswith(("TCVT", "TMOV", "TSTORE")):
            result, source = (x.dtype for x in item.operands if isinstance(x, Tile | Window))
            if result != source and (source in FLOATS or item.name == "TSTORE_SCALED"):
                found.add(result)
    return found


def compare_with_interpreter(
    program: Program, operands: Sequence[np.ndarray], results: Sequence[np.ndarray]
) -> list[Diagnostic]:
    """Reports the `poisoned_results` that are not the interpreter's, or why it cannot tell.

    A Program that was parsed from text has no kernel to compare with.
    """
    if program.interpret is None:
        return []
    if sum(x.size for x in {*program.operands, *program.results}) > MAX_BYTES:
        return [_not_compared(f"the arrays are over {MAX_BYTES >> 20} MiB. Try smaller shapes")]
    try:
        expected = _interpreted(program.interpret, operands)
    except Exception as error:  # JAX has no one type for what its interpreter lacks
        reason = f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")
        return [_not_compared(f"it cannot run this kernel ({reason})")]

    floats = _float_types(program)
    narrowest = max(floats, key=_ROUNDING.__getitem__, default="f32")
    spreads: list[np.ndarray] = []  # worked out only if there is a difference to explain
    diagnostics = []
    for number, tensor in enumerate(program.results):
        wanted = expected[number]
        difference = _difference(results[number], wanted)
        size = _size(wanted)
        if tensor.dtype in FLOATS:
            allowed = _ROUNDING[narrowest] * size
            gross = _GROSS * size
        else:  # rounding can move an integer by 1
            allowed = gross = np.full_like(size, bool(floats))
        if not (difference > allowed).any():
            continue
        if not spreads:
            nudged = list(_nudged(operands, NUMPY[narrowest]))
            on_emulator = _spreads(results, [poisoned_results(program, x) for x in nudged])
            on_xla = _spreads(expected, [_interpreted(program.interpret, x) for x in nudged])
            spreads = list(map(np.maximum, on_emulator, on_xla))
        unexplained = difference > np.maximum(allowed, _MARGIN * spreads[number])
        if unexplained.any():
            is_error = (unexplained & (difference > gross)).mean() > _WIDESPREAD
            diagnostics.append(_mismatch(tensor, results[number], wanted, unexplained, is_error))
    return diagnostics


def _float_types(program: Program) -> set[str]:
    """Returns the floating-point types of a Program's arrays, and those that it rounds to."""
    arrays = {x.dtype for x in (*program.operands, *program.results)}
    rounded = {x if x in FLOATS else "f32" for x in rounded_types(program)}
    return arrays.intersection(FLOATS) | rounded


def _interpreted(interpret: Interpret, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    with redirect_stdout(io.StringIO()):
        results = interpret(operands)
        jax.effects_barrier()
    return results


def _is_float(x: np.ndarray) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _difference(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Returns the size of each difference, or zero where the kernel leaves an element unset."""
    with np.errstate(invalid="ignore"):
        found = actual.astype(np.float64)
        wanted = expected.astype(np.float64)
        difference = np.nan_to_num(abs(found - wanted), nan=np.inf, posinf=np.inf)
    if _is_float(expected):
        is_unset = np.isnan(wanted)
    else:
        # The interpreter leaves the least integer. A byte may hold a type with another mark.
        is_marked = expected.itemsize == 1 or expected == np.iinfo(expected.dtype).min
        is_unset = (~actual == 0) & is_marked
    return np.where(is_unset | (found == wanted), 0, difference)


def _size(expected: np.ndarray) -> np.ndarray:
    sizes = abs(np.nan_to_num(expected.astype(np.float64), posinf=0, neginf=0))
    size: np.ndarray = sizes + sizes.sum() / max(np.count_nonzero(sizes), 1)
    return size


def _nudged(operands: Sequence[np.ndarray], narrowest: np.dtype) -> Iterator[list[np.ndarray]]:
    """Yields the operands with their floats one ulp larger, smaller, and either way at random."""
    random = np.random.default_rng(0)
    ulp = float(jnp.finfo(narrowest).eps)

    def nudge(x: np.ndarray, directions: Sequence[int]) -> np.ndarray:
        if not _is_float(x):
            return x
        factors = 1 + ulp * random.choice(directions, x.shape)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(x.astype(np.float64) * factors).astype(x.dtype)

    for directions in ([1], [-1], [-1, 1]):
        yield [nudge(x, directions) for x in operands]


def _spreads(
    results: Sequence[np.ndarray], nearby: Sequence[Sequence[np.ndarray]]
) -> Iterator[np.ndarray]:
    """Yields the most that any element of each result moves, or infinity for one that overflows."""
    for result, *others in zip(results, *nearby, strict=True):
        moves = np.max([_difference(x, result) for x in others], axis=0)
        yield np.where(np.isinf(moves), np.inf, moves[np.isfinite(moves)].max(initial=0))


def _not_compared(reason: str) -> Diagnostic:
    message = f"the results were not compared with Pallas's interpreter: {reason}."
    return Diagnostic("limit", message, None, "unproved")


def _mismatch(
    tensor: Tensor, actual: np.ndarray, expected: np.ndarray, where: np.ndarray, is_error: bool
) -> Diagnostic:
    first = tuple(int(x) for x in np.argwhere(where)[0])
    cause = (
        "Unless the kernel uses values that it has not set, this is a fault in the compiler or in "
        "a registered rule: please report it."
        if is_error
        else "A near tie, or rounding that the kernel magnifies, can do this."
    )
    message = (
        f"`{tensor.name}` differs from Pallas's interpreter in {where.sum():,} of {where.size:,} "
        f"elements. At {list(first)} the emulator gives {actual[first]!s}, and the interpreter "
        f"{expected[first]!s}. {cause}"
    )
    return Diagnostic("mismatch", message, None, "error" if is_error else "warning")
