"""F1: flash attention in four stages, which pass their tiles through rings in the workspace."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.program.dtypes import size_of
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import GROUP, LANE, Program, Tile
from ascend_xla_backend.program.scalars import Index
from ascend_xla_backend.validation.assembler import (
    Assembler,
    Core,
    Relay,
    flat,
    part,
    require_multiple,
    reshaped,
    transposed,
    window,
)
from ascend_xla_backend.validation.kernels.cube import Multiplier

SCORES_READY, WEIGHTS_READY, VALUES_READY = range(3)


@dataclass(frozen=True)
class AttentionTiling:
    """The block sizes and the pipeline's depth. The defaults are those of the source."""

    queries: int = 128  # for each cube core
    matmul_keys: int = 128
    hand_off_keys: int = 256
    ahead: int = 4  # how many hand-offs Q K^T runs before P V
    ring: int = 8


def attention(
    chip: Chip,
    heads: int,
    queries: int,
    keys: int,
    dim: int,
    dtype: str,
    cores: int,
    tiling: AttentionTiling,
) -> Program:
    require_multiple("Sq", queries, tiling.queries)
    require_multiple("Skv", keys, tiling.hand_off_keys)
    require_multiple("a hand-off", tiling.hand_off_keys, tiling.matmul_keys)
    require_multiple(
        "a core's queries", tiling.queries, 16 * tiling.hand_off_keys // tiling.matmul_keys
    )
    require_multiple("D", dim, 16)
    require_multiple("a matmul's count of keys", tiling.matmul_keys, 16)
    if not tiling.ahead < tiling.ring < chip.core_flag_depth:
        raise AscendError(f"a ring of {tiling.ring} cannot run {tiling.ahead} tiles ahead.")
    return _Attention(chip, heads, queries, keys, dim, dtype, cores, tiling).program()


class _Attention(Assembler):
    def __init__(
        self,
        chip: Chip,
        heads: int,
        queries: int,
        keys: int,
        dim: int,
        dtype: str,
        cores: int,
        tiling: AttentionTiling,
    ) -> None:
        rows = tiling.queries
        span = tiling.hand_off_keys
        layout = (("f32", span), (dtype, span), ("f32", dim))
        slot_bytes = sum(rows * columns * size_of(kind) for kind, columns in layout)
        self.blocks = heads * queries // rows
        super().__init__("attention", chip, min(cores, self.blocks), slot_bytes * tiling.ring)
        self.tiling = tiling
        self.queries = queries
        self.keys = keys
        self.dim = dim
        self.dtype = dtype
        self.q = self.operand("q", dtype, heads * queries, dim)
        self.k, self.v = (self.operand(name, dtype, heads * keys, dim) for name in "kv")
        self.o = self.result("o", "f32", heads * queries, dim)
        byte = 0
        rings = []
        for kind, columns in layout:
            size = rows * columns * size_of(kind)
            rings.append(
                [self.scratch(byte + n * size, kind, rows, columns) for n in range(tiling.ring)]
            )
            byte += size * tiling.ring
        self.scores, self.weights, self.values = rings
        self._write_cube()
        self._write_vector()

    def _pipeline(self, core: Core, lead: Callable[..., None], follow: Callable[..., None]) -> None:
        """Each stage takes a hand-off's number and its slot in the rings."""
        count = self.keys // self.tiling.hand_off_keys
        ring = self.tiling.ring
        ahead = min(self.tiling.ahead, count)
        for number in range(ahead):
            lead(number, number)
        for iteration, slot in core.unrolled(count - ahead, ring):
            lead(iteration + ahead, (slot + ahead) % ring)
            follow(iteration, slot)
        for number in range(count - ahead, count):
            follow(number, number % ring)

    def _write_cube(self) -> None:
        core = self.cube
        dim = self.dim
        dtype = self.dtype
        rows = self.tiling.queries
        step = self.tiling.matmul_keys
        span = self.tiling.hand_off_keys
        width = max(step, dim)
        size = size_of(dtype)

        def slots_in(buffer: str, each: int, least: int, most: int) -> int:
            """Returns how many slots of `each` bytes to put in what is left of a buffer."""
            return max(least, min(most, (self.chip.capacity(buffer) - core.used(buffer)) // each))

        def staged() -> tuple[Tile, Tile, Relay]:
            tiles = core.tile("L1", dtype, step, dim), core.tile("L1", dtype, rows, step)
            return *tiles, core.relay("MTE2", "MTE1")

        q = core.tile("L1", dtype, rows, dim)
        q_relay = core.relay("MTE2", "MTE1")
        inputs = cycle([staged() for _ in range(slots_in("L1", step * (dim + rows) * size, 1, 4))])
        totals = cycle(
            [
                (core.tile("L0C", "f32", rows, width), core.relay("M", "FIX"))
                for _ in range(slots_in("L0C", rows * width * 4, 1, 2))
            ]
        )
        sides = ("L0A", rows), ("L0B", width)
        depth = 16 * min(slots_in(x, 2 * 16 * side * size, 1, width // 16) for x, side in sides)
        multiplier = Multiplier(core, dtype, rows, width, depth)

        def score(first_key: Index, number: Index, slot: int) -> None:
            for key in range(0, span, step):
                k, _, relay = next(inputs)
                total, total_relay = next(totals)
                total = reshaped(total, rows, step)
                with relay.on("MTE2"):
                    core.do("TLOAD", k, window(self.k, first_key + number * span + key, 0, k.shape))
                with relay.on("MTE1"), total_relay.on("M"):
                    multiplier.multiply_whole(total, q, transposed(k))
                with total_relay.on("FIX"):
                    core.do("TSTORE", part(self.scores[slot], 0, key, total.shape), total)
            core.do("signal_core", "FIX", SCORES_READY)

        def weigh(first_key: Index, number: Index, slot: int) -> None:
            total, total_relay = next(totals)
            total = reshaped(total, rows, dim)
            core.do("wait_core", WEIGHTS_READY)
            with total_relay.on("M"):
                for key in range(0, span, step):
                    v, p, relay = next(inputs)
                    with relay.on("MTE2"):
                        core.do(
                            "TLOAD", v, window(self.v, first_key + number * span + key, 0, v.shape)
                        )
                        core.do("TLOAD", p, part(self.weights[slot], 0, key, p.shape))
                    with relay.on("MTE1"):
                        multiplier.multiply_whole(total, p, v, add=key > 0)
            with total_relay.on("FIX"):
                core.do("TSTORE", self.values[slot], total)
            core.do("signal_core", "FIX", VALUES_READY)

        for block in core.loop(self.blocks, GROUP, self.groups):
            first_key = core.let("div", block, self.queries // rows) * self.keys
            with q_relay.on("MTE2"):
                core.do("TLOAD", q, window(self.q, block * rows, 0, q.shape))
            with q_relay.on("MTE1"):
                self._pipeline(core, partial(score, first_key), partial(weigh, first_key))

    def _write_vector(self) -> None:
        """A core takes half of the queries, in slices with at most half a matmul's scores."""
        core = self.vector
        tiling = self.tiling
        span = self.tiling.hand_off_keys
        rows = tiling.queries // 2
        height = rows * tiling.matmul_keys // span
        free_bytes = self.chip.capacity("UB") - 4 * rows * (2 * self.dim + 3 + tiling.ring)
        while height * span * (3 * 4 + size_of(self.dtype)) > free_bytes and height % 16 == 0:
            height //= 2
        inputs = cycle(
            [(core.tile("UB", "f32", height, span), core.relay("MTE2", "V")) for _ in range(2)]
        )
        spare = core.tile("UB", "f32", height, span)
        p = core.tile("UB", self.dtype, height, span)
        p_relay = core.relay("V", "MTE3")
        update = core.tile("UB", "f32", rows, self.dim)
        update_relay = core.relay("MTE2", "V")
        o = core.tile("UB", "f32", rows, self.dim)
        o_relay = core.relay("V", "MTE3")
        peaks, sums, *decays = (core.tile("UB", "f32", 1, rows) for _ in range(2 + tiling.ring))
        fresh = core.tile("UB", "f32", 1, height)

        def mine(ring: Window, first: int, tile: Tile) -> Window:
            return part(ring, LANE * rows + first, 0, tile.shape)

        def softmax(_: Index, slot: int) -> None:
            core.do("wait_core", SCORES_READY)
            for first in range(0, rows, height):
                s, relay = next(inputs)
                peak, total, decay = (
                    Tile("UB", x.address + 4 * first, "f32", 1, height, height)
                    for x in (peaks, sums, decays[slot])
                )
                with relay.on("MTE2"):
                    core.do("TLOAD", s, mine(self.scores[slot], first, s))
                with relay.on("V"):
                    core.do("TROWMAX", transposed(fresh), s, spare)
                    core.do("TMAX", fresh, fresh, peak)
                    core.do("TSUB", decay, peak, fresh)
                    core.do("TMOV", peak, fresh)
                    core.do("TROWEXPANDSUB", s, s, transposed(peak))
                    for x in (decay, s):
                        core.do("TMULS", x, x, self.dim**-0.5)
                        core.do("TEXP", x, x)
                    core.do("TROWSUM", transposed(fresh), s, spare)
                    core.do("TMUL", total, total, decay)
                    core.do("TADD", total, total, fresh)
                    with p_relay.on("V"):
                        core.do("TCVT", flat(p), flat(s), "RINT")
                with p_relay.on("MTE3"):
                    core.do("TSTORE", mine(self.weights[slot], first, p), p)
            core.do("signal_core", "MTE3", WEIGHTS_READY)

        def accumulate(_: Index, slot: int) -> None:
            core.do("wait_core", VALUES_READY)
            with update_relay.on("MTE2"):
                core.do("TLOAD", update, mine(self.values[slot], 0, update))
            with update_relay.on("V"):
                core.do("TROWEXPANDMUL", o, o, transposed(decays[slot]))
                core.do("TADD", o, o, update)

        for block in core.loop(self.blocks, GROUP, self.groups):
            with o_relay.on("V"):
                for tile, start in ((o, 0.0), (sums, 0.0), (peaks, -1e30)):
                    core.do("TEXPANDS", tile, start)
                self._pipeline(core, softmax, accumulate)
                core.do("TROWEXPANDDIV", o, o, transposed(sums))
            with o_relay.on("MTE3"):
                core.do(
                    "TSTORE", window(self.o, block * tiling.queries + LANE * rows, 0, o.shape), o
                )
