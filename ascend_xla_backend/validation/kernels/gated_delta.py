"""K3: three stages of chunked Gated DeltaNet, on persistent blocks.

Arrays are [token, head x channel], but for the gates' running sums and beta, which are
[head, token]. Each vector core takes half of a tile's rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.program.memory import Tensor, Window
from ascend_xla_backend.program.program import FRACTAL_BYTES, GROUP, LANE, Program, Tile
from ascend_xla_backend.program.scalars import Index
from ascend_xla_backend.validation.assembler import (
    Assembler,
    Core,
    flat,
    part,
    require_multiple,
    reshaped,
    rows_of,
    transposed,
    window,
)
from ascend_xla_backend.validation.kernels.cube import Factor, Multiplier

FRACTAL = 16


@dataclass(frozen=True)
class Sizes:
    """The shape of a problem, and how it is split into chunks and blocks."""

    sequences: int
    tokens: int  # in each
    key_heads: int
    heads: int
    chunk: int
    dim: int  # of a key, and of a value
    blocks: int
    dtype: str = "f16"

    def __post_init__(self) -> None:
        require_multiple("T", self.tokens, self.chunk)
        require_multiple("Hv", self.heads, self.key_heads)
        require_multiple("the chunk", self.chunk, 2 * FRACTAL)

    @property
    def length(self) -> int:
        return self.sequences * self.tokens

    def chunks(self, core: Core) -> Iterator[tuple[Index, Index]]:
        """Yields the first token and the head of each chunk that falls to this block."""
        for job in core.loop(self.length // self.chunk * self.heads, GROUP, self.blocks):
            chunk, head = core.divide(job, self.heads)
            yield chunk * self.chunk, head

    def tile_of(self, array: Tensor, token: Index, head: Index, width: int = 0) -> Window:
        """A chunk of a head, which has `dim` channels unless `width` says otherwise."""
        width = width or self.dim
        return window(array, token, head * width, (self.chunk, width))

    def keys_of(self, core: Core, k: Tensor, token: Index, head: Index) -> Window:
        return self.tile_of(k, token, core.let("div", head, self.heads // self.key_heads))


def _half(whole: Window) -> Window:
    return part(whole, LANE * (whole.rows // 2), 0, (whole.rows // 2, whole.columns))


def kkt(chip: Chip, problem: Sizes) -> Program:
    """A[i, j] = (k_i . k_j) exp(min(g_i + log beta_i - g_j, 0)), under a mask."""
    side = problem.chunk
    half = problem.chunk // 2
    dim = problem.dim
    dtype = problem.dtype
    build = Assembler("kkt", chip, problem.blocks, 2 * side * side * 2)
    k = build.operand("k", dtype, problem.length, problem.key_heads * dim)
    gates = build.operand("g", "f32", problem.heads, problem.length)
    betas = build.operand("beta", dtype, problem.heads, problem.length)
    masks = build.operand("mask", "f32", side, side)
    a = build.result("a", dtype, problem.length, problem.heads * side)
    ready = 0
    free = 1

    def slots(core: Core) -> Iterator[tuple[Index, Index, Window]]:
        parity = core.let("copy", 0)
        for token, head in problem.chunks(core):
            yield (
                token,
                head,
                part(build.scratch(0, dtype, side, side), parity * side, 0, (side, side)),
            )
            core.assign(parity, 1 - parity)

    core = build.cube
    keys = core.tile("L1", dtype, side, dim)
    total = core.tile("L0C", "f32", side, side)
    left = core.tile("L0A", dtype, side, dim)
    right = core.tile("L0B", dtype, dim, side)
    for token, head, slot in slots(core):
        core.do("wait_core", free)
        with core.in_sequence():
            core.do("TLOAD", keys, problem.keys_of(core, k, token, head))
            core.do("TEXTRACT", left, keys)
            core.do("TEXTRACT", right, transposed(keys))
            core.do("TMATMUL", total, left, right)
            core.do("TSTORE", slot, total)
            core.do("signal_core", "FIX", ready)
    for _ in range(2):
        core.do("wait_core", free)

    core = build.vector
    mask, decay, wide = (core.tile("UB", "f32", half, side) for _ in range(3))
    narrow = core.tile("UB", dtype, half, side)
    beta = core.tile("UB", dtype, 1, half)
    g_j, g_i, log_beta = (core.tile("UB", "f32", 1, n) for n in (side, half, half))
    core.do("TLOAD", mask, _half(masks.whole()))
    for _ in range(2):
        core.do("signal_core", "MTE2", free)
    for token, head, slot in slots(core):
        with core.in_sequence():
            core.do("TLOAD", g_j, window(gates, head, token, g_j.shape))
            core.do("TLOAD", g_i, window(gates, head, token + LANE * half, g_i.shape))
            core.do("TLOAD", beta, window(betas, head, token + LANE * half, beta.shape))
            core.do("TCVT", log_beta, beta, "RINT")
            core.do("TLOG", log_beta, log_beta)
            core.do("TADD", g_i, g_i, log_beta)
            core.do("TMULS", g_j, g_j, -1.0)
            core.do("TCOLEXPAND", decay, g_j)
            core.do("TROWEXPANDADD", decay, decay, transposed(g_i))
            core.do("TMINS", decay, decay, 0.0)
            core.do("TEXP", decay, decay)
            core.do("wait_core", ready)
            core.do("TLOAD", narrow, _half(slot))
            core.do("signal_core", "MTE2", free)
            core.do("TCVT", wide, narrow, "RINT")
            core.do("TMUL", wide, wide, decay)
            core.do("TMUL", wide, wide, mask)
            core.do("TCVT", narrow, wide, "RINT")
            core.do("TSTORE", _half(problem.tile_of(a, token, head, side)), narrow)
    return build.program()


def solve_tril(chip: Chip, problem: Sizes) -> Program:
    """X = (I + M)^-1 from -M, on the cube alone, where a sum has to be a sum of products.

    Diagonal blocks are placed at their fractals' addresses. The emulator does not lay fractals
    out as the cube does, so it cannot check this kernel's numbers.
    """
    side = problem.chunk
    dtype = problem.dtype
    build = Assembler("solve_tril", chip, problem.blocks)
    a = build.operand("a", dtype, problem.length, problem.heads * side)
    constants = build.operand("identity_and_zero", dtype, 2 * side, side)
    inverse = build.result("x", "f32", problem.length, problem.heads * side)
    core = build.cube
    one, zero, m, x, y = (core.tile("L1", dtype, side, side) for _ in range(5))
    totals = cycle(
        [(core.tile("L0C", "f32", side, side), core.relay("M", "FIX")) for _ in range(2)]
    )
    multiplier = Multiplier(core, dtype, side, side, side)
    m_relay = core.relay("MTE2", "MTE1")

    def diagonal(source: Tile, size: int, first: int, step: int, slot: Tile) -> None:
        """Fills `slot` with every `step`th block of the diagonal, and zeros."""
        core.do("TEXTRACT", slot, zero)
        for corner in range(first * size, side, step * size):
            address = slot.address + corner // FRACTAL * (side // FRACTAL + 1) * FRACTAL_BYTES
            block = replace(slot, address=address, rows=size, columns=size, pitch=size)
            core.do("TEXTRACT", block, source, corner, corner)

    def compute(result: Tile | Window, *products: tuple[Factor, Factor]) -> None:
        total, relay = next(totals)
        with relay.on("M"):
            for number, factors in enumerate(products):
                multiplier.multiply(total, *factors, add=number > 0)
        with relay.on("FIX"):
            core.do("TMOV" if isinstance(result, Tile) else "TSTORE", result, total)
        if isinstance(result, Tile):
            core.order("FIX", "MTE1")

    for number, tile in enumerate((one, zero)):
        core.do("TLOAD", tile, window(constants, number * side, 0, tile.shape))
    for token, head in problem.chunks(core):
        with m_relay.on("MTE2"):
            core.do("TLOAD", m, problem.tile_of(a, token, head, side))
        with m_relay.on("MTE1"):
            power: Factor = partial(diagonal, m, FRACTAL, 0, 1)
            compute(x, (one, one), (one, power))
            for _ in range(3):
                compute(y, (power, power))
                compute(x, (x, one), (x, y))
                power = y
            # Neighbouring blocks merge: X = X_even + X_odd (I - M X_even).
            size = FRACTAL
            while size < side:
                even, odd = (partial(diagonal, x, size, first, 2) for first in (0, 1))
                size *= 2
                compute(y, (one, one), (m, even))
                result = x if size < side else problem.tile_of(inverse, token, head, side)
                compute(result, (even, one), (odd, y))
    return build.program()


def chunk_h(chip: Chip, problem: Sizes) -> Program:
    """For each sequence and head, chunk after chunk: V' = U - W S, then S = S decayed + K^T V'."""
    chunk = problem.chunk
    dim = problem.dim
    dtype = problem.dtype
    heads = problem.heads
    half = chunk // 2
    side = max(chunk, dim)
    count = problem.tokens // chunk
    build = Assembler("chunk_h", chip, problem.blocks, 3 * side * dim * 2)
    k = build.operand("k", dtype, problem.length, problem.key_heads * dim)
    w, u = (build.operand(name, dtype, problem.length, heads * dim) for name in "wu")
    gates = build.operand("g", "f32", heads, problem.length)
    v = build.result("v", dtype, problem.length, heads * dim)
    snapshots = build.result("h", dtype, problem.sequences * count * dim, heads * dim)
    shared, decayed, recalled, update = (
        build.scratch(slot * side * dim * 2, dtype, rows, dim)
        for slot, rows in ((0, dim), (1, chunk), (2, chunk), (2, dim))
    )
    to_cube = 0
    to_vector = 1

    def walks(core: Core) -> Iterator[tuple[Index, Iterator[Index]]]:
        """Yields each head, with the numbers of its chunks."""
        for job in core.loop(problem.sequences * heads, GROUP, problem.blocks):
            sequence, head = core.divide(job, heads)
            yield head, core.loop((sequence + 1) * count, sequence * count)

    core = build.cube
    first = core.tile("L1", dtype, chunk, dim)
    second = core.tile("L1", dtype, side, dim)
    slots = core.tile("L0A", dtype, chunk, dim), core.tile("L0B", dtype, side, dim)
    totals = core.tile("L0C", "f32", side, dim)
    for head, numbers in walks(core):
        for number in numbers:
            token = number * chunk
            for a, b, view, product in (
                (problem.tile_of(w, token, head), shared, first, recalled),
                (decayed, problem.tile_of(v, token, head), transposed(first), update),
            ):
                left = reshaped(slots[0], *view.shape)
                total = reshaped(totals, view.rows, dim)
                staged, right = (reshaped(x, b.rows, dim) for x in (second, slots[1]))
                core.do("wait_core", to_cube)
                with core.in_sequence():
                    core.do("TLOAD", first, a)
                    core.do("TLOAD", staged, b)
                    core.do("TEXTRACT", left, view)
                    core.do("TEXTRACT", right, staged)
                    core.do("TMATMUL", total, left, right)
                    core.do("TSTORE", product, total)
                    core.do("signal_core", "FIX", to_vector)

    core = build.vector
    state, wide, spare = (core.tile("UB", "f32", n // 2, dim) for n in (dim, chunk, side))
    staging, keys = (core.tile("UB", dtype, n // 2, dim) for n in (side, chunk))
    other, narrow = (rows_of(x, 0, half) for x in (spare, staging))
    other_state, narrow_state = (rows_of(x, 0, dim // 2) for x in (spare, staging))
    g = core.tile("UB", "f32", 1, half)
    last = core.tile("UB", "f32", 1, 1)
    for head, numbers in walks(core):
        core.do("TEXPANDS", state, 0.0)
        for number in numbers:
            token = number * chunk
            snapshot = window(snapshots, number * dim, head * dim, (dim, dim))
            with core.in_sequence():
                core.do("TCVT", narrow_state, state, "RINT")
                core.do("TSTORE", _half(shared), narrow_state)
                core.do("TSTORE", _half(snapshot), narrow_state)
                core.do("signal_core", "MTE3", to_cube)

                core.do("TLOAD", keys, _half(problem.keys_of(core, k, token, head)))
                core.do("TLOAD", narrow, _half(problem.tile_of(u, token, head)))
                core.do("TLOAD", g, window(gates, head, token + LANE * half, g.shape))
                core.do("TLOAD", last, window(gates, head, token + chunk - 1, last.shape))
                core.do("TROWEXPANDSUB", g, g, transposed(last))
                core.do("TMULS", g, g, -1.0)
                core.do("TEXP", g, g)
                core.do("TCVT", wide, keys, "RINT")
                core.do("TROWEXPANDMUL", wide, wide, transposed(g))
                core.do("TCVT", keys, wide, "RINT")
                core.do("TCVT", wide, narrow, "RINT")

                core.do("wait_core", to_vector)
                core.do("TLOAD", narrow, _half(recalled))
                core.do("TCVT", other, narrow, "RINT")
                core.do("TSUB", wide, wide, other)
                core.do("TCVT", narrow, wide, "RINT")
                core.do("TSTORE", _half(problem.tile_of(v, token, head)), narrow)
                core.do("TSTORE", _half(decayed), keys)
                core.do("signal_core", "MTE3", to_cube)

                core.do("TEXP", last, last)
                core.do("TROWEXPANDMUL", flat(state), flat(state), transposed(last))
                core.do("wait_core", to_vector)
                core.do("TLOAD", narrow_state, _half(update))
                core.do("TCVT", other_state, narrow_state, "RINT")
                core.do("TADD", state, state, other_state)
    return build.program()
