"""K4: the delta rule token by token, on the vector cores, with each head's state kept in UB."""

from collections.abc import Iterator
from dataclasses import replace

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.program.dtypes import ceil_div, size_of
from ascend_xla_backend.program.memory import Window
from ascend_xla_backend.program.program import Program, Tile
from ascend_xla_backend.program.scalars import Index
from ascend_xla_backend.validation.assembler import (
    VECTOR_CORE,
    Assembler,
    require_multiple,
    reshaped,
    rows_of,
    transposed,
    window,
)


def recurrent(
    chip: Chip,
    sequences: int,
    tokens: int,
    heads: tuple[int, int],
    dims: tuple[int, int],
    cores: int,
    span: int = 8,
    dtype: str = "bf16",
) -> Program:
    """`heads` and `dims` are the keys' and the values'. Inputs come `span` tokens at a time.

    If UB has room for two states, one moves while the other is worked on.
    """
    key_heads, value_heads = heads
    key_dim, value_dim = dims
    span = min(span, tokens)
    require_multiple("Hv", value_heads, key_heads)
    require_multiple("K", key_dim, 16)
    # This kernel is in Ascend C, which may use the part of UB that PTO keeps.
    build = Assembler("recurrent", replace(chip, ub_reserved_kib=0), ceil_div(cores, 2))
    core = build.vector
    length = sequences * tokens
    queries, keys = (build.operand(name, dtype, length, key_heads * key_dim) for name in "qk")
    values = build.operand("v", dtype, length, value_heads * value_dim)
    gates = build.operand("g", "f32", length, value_heads * key_dim)
    betas = build.operand("beta", "f32", length, value_heads)
    outputs = build.result("o", dtype, length, value_heads * value_dim)
    states = build.result(
        "state", "f32", sequences * value_heads * key_dim, value_dim, in_place=True
    )

    widths = (key_dim, key_dim, value_dim)
    small = span * (sum(widths) + value_dim) * (4 + size_of(dtype)) + 4 * span * (key_dim + 8)
    free_bytes = build.chip.capacity("UB") - small - 2 * 4 * value_dim
    state_bytes = 4 * key_dim * value_dim
    copies = 2 if 2.5 * state_bytes <= free_bytes else 1
    pieces = next((n for n in (1, 2, 4) if (copies + 1 / n) * state_bytes <= free_bytes), 4)
    slots = [
        (core.tile("UB", "f32", *dims), core.relay("MTE2", "V", "MTE3")) for _ in range(copies)
    ]
    product = core.tile("UB", "f32", key_dim // pieces, value_dim)
    narrow = [core.tile("UB", dtype, span, width) for width in widths]
    q, k, v, g, beta, o = (
        core.tile("UB", "f32", span, n) for n in (*widths, key_dim, 1, value_dim)
    )
    delta, partial_sum = (core.tile("UB", "f32", 1, value_dim) for _ in range(2))
    result = core.tile("UB", dtype, span, value_dim)
    input_relay = core.relay("MTE2", "V")
    result_relay = core.relay("V", "MTE3")
    jobs = sequences * value_heads
    half = product.rows // 2

    def in_pieces(state: Tile, vector: Tile, rows: int) -> Iterator[tuple[Tile, Tile]]:
        """The state, `rows` at a time, and the part of the vector that is a column for them."""
        for first in range(0, key_dim, rows):
            column = replace(vector, address=vector.address + 4 * first)
            yield rows_of(state, first, rows), transposed(reshaped(column, 1, rows))

    def read_out(total: Tile, state: Tile, vector: Tile) -> None:
        for number, piece in enumerate(in_pieces(state, vector, product.rows)):
            core.do("TROWEXPANDMUL", product, *piece)
            core.do("TCOLSUM", partial_sum if number else total, product, product)
            if number:
                core.do("TADD", total, total, partial_sum)

    def update(state: Tile, token: int) -> None:
        core.do("TROWEXPANDMUL", state, state, transposed(rows_of(g, token)))
        read_out(delta, state, rows_of(k, token))
        core.do("TSUB", delta, rows_of(v, token), delta)
        core.do("TROWEXPANDMUL", delta, delta, transposed(rows_of(beta, token)))
        # Ascend C broadcasts by strides, for nothing. In PTO it is cheapest to do so just once.
        spread, outer = (rows_of(product, first, half) for first in (0, half))
        core.do("TEXPANDS", spread, 0.0)
        core.do("TCOLEXPANDADD", spread, spread, delta)
        for rows, column in in_pieces(state, rows_of(k, token), half):
            core.do("TROWEXPANDMUL", outer, spread, column)
            core.do("TADD", rows, rows, outer)
        read_out(rows_of(o, token), state, rows_of(q, token))

    def state_window(job: Index) -> Window:
        return window(states, job * key_dim, 0, dims)

    def fetch(job: Index, slot: int) -> None:
        state, relay = slots[slot % copies]
        with relay.on("MTE2"), core.below(job, jobs):
            core.do("TLOAD", state, state_window(job))

    def load(job: Index, first: Index, count: int, head: Index) -> None:
        key_head = core.let("div", head, value_heads // key_heads)
        sources = zip((queries, keys, values, gates, betas), (*narrow, g, beta), strict=True)
        with input_relay.on("MTE2"), core.below(job, jobs):
            for array, whole in sources:
                tile = rows_of(whole, 0, count)
                column = (key_head if array in (queries, keys) else head) * tile.columns
                core.do("TLOAD", tile, window(array, first, column, tile.shape))

    def steps(job: Index, state: Tile, first: Index, count: int, head: Index) -> None:
        with input_relay.on("V"), core.below(job, jobs):
            for wide, loaded in zip((q, k, v), narrow, strict=True):
                core.do("TCVT", rows_of(wide, 0, count), rows_of(loaded, 0, count), "RINT")
            core.do("TEXP", *[rows_of(g, 0, count)] * 2)
            for token in range(count):
                update(state, token)
        tile = rows_of(result, 0, count)
        with result_relay.on("V"), core.below(job, jobs):
            core.do("TCVT", tile, rows_of(o, 0, count), "RINT")
        with result_relay.on("MTE3"), core.below(job, jobs):
            core.do("TSTORE", window(outputs, first, head * value_dim, tile.shape), tile)

    def walk(job: Index, slot: int) -> None:
        """A job past the last only passes the flags on."""
        state, relay = slots[slot]
        sequence, head = core.divide(job, value_heads)
        first = sequence * tokens
        last = (tokens - 1) // span * span
        with relay.on("V"):
            for token in core.loop(last, step=span):
                load(job, first + token, span, head)
                steps(job, state, first + token, span, head)
            load(job, first + last, tokens - last, head)
            if copies > 1:
                fetch(job + cores, slot + 1)
            steps(job, state, first + last, tokens - last, head)
        with relay.on("MTE3"), core.below(job, jobs):
            core.do("TSTORE", state_window(job), state)
        if copies == 1:
            fetch(job + cores, slot)

    with core.below(VECTOR_CORE, cores):
        fetch(VECTOR_CORE, 0)
        for job in core.loop(jobs, VECTOR_CORE, copies * cores):
            for slot in range(copies):
                walk(job + slot * cores, slot)
        for pipe in ("V", "MTE3"):  # the last fetch was empty
            slots[0][1].take(pipe)
            slots[0][1].give(pipe)
    return build.program()
