"""K4: the delta rule token by token, on the vector cores, with each head's state kept in UB."""

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.ir.memory import Window
from ascend_xla_backend.ir.scalars import Index
from ascend_xla_backend.program.program import Program
from ascend_xla_backend.validation.builder import (
    VECTOR_CORE,
    Builder,
    require_multiple,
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
    """`heads` and `dims` are the keys' and the values'. Inputs come `span` tokens at a time."""
    (key_heads, value_heads), (key_dim, value_dim), span = heads, dims, min(span, tokens)
    require_multiple("Hv", value_heads, key_heads)
    build = Builder("recurrent", chip, -(-cores // 2))
    core, length = build.vector, sequences * tokens
    queries, keys = (build.operand(name, dtype, length, key_heads * key_dim) for name in "qk")
    values = build.operand("v", dtype, length, value_heads * value_dim)
    gates = build.operand("g", "f32", length, value_heads * key_dim)
    betas = build.operand("beta", "f32", length, value_heads)
    outputs = build.result("o", dtype, length, value_heads * value_dim)
    states = build.result(
        "state", "f32", sequences * value_heads * key_dim, value_dim, in_place=True
    )

    state, product = (core.tile("UB", "f32", *dims) for _ in range(2))
    widths = (key_dim, key_dim, value_dim)
    narrow = [core.tile("UB", dtype, span, width) for width in widths]
    q, k, v, g, beta, o = (
        core.tile("UB", "f32", span, n) for n in (*widths, key_dim, 1, value_dim)
    )
    delta = core.tile("UB", "f32", 1, value_dim)
    result = core.tile("UB", dtype, span, value_dim)
    state_relay = core.relay("MTE2", "V", "MTE3")
    input_relay, result_relay = core.relay("MTE2", "V"), core.relay("V", "MTE3")

    def update(token: int) -> None:
        """Leaves in `product` what sums to the token's output."""
        q_t, k_t, g_t, beta_t = (transposed(rows_of(x, token)) for x in (q, k, g, beta))
        core.do("TROWEXPANDMUL", state, state, g_t)
        core.do("TROWEXPANDMUL", product, state, k_t)
        core.do("TCOLSUM", delta, product, product)
        core.do("TSUB", delta, rows_of(v, token), delta)
        core.do("TROWEXPANDMUL", delta, delta, beta_t)
        # Ascend C broadcasts by strides, for nothing. This is the cheapest way that PTO has.
        core.do("TEXPANDS", product, 0.0)
        core.do("TCOLEXPANDADD", product, product, delta)
        core.do("TROWEXPANDMUL", product, product, k_t)
        core.do("TADD", state, state, product)
        core.do("TROWEXPANDMUL", product, state, q_t)

    def steps(first: Index, count: int, head: Index, home: Window | None) -> None:
        """The last steps are given the state's `home`. As from a queue of Ascend C, it goes there
        as soon as it has been used."""
        key_head = core.let("div", head, value_heads // key_heads)
        sources = zip((queries, keys, values, gates, betas), (*narrow, g, beta), strict=True)
        with input_relay.on("MTE2"):
            for array, whole in sources:
                tile = rows_of(whole, 0, count)
                column = (key_head if array in (queries, keys) else head) * tile.columns
                core.do("TLOAD", tile, window(array, first, column, tile.shape))
        with input_relay.on("V"):
            for wide, loaded in zip((q, k, v), narrow, strict=True):
                core.do("TCVT", rows_of(wide, 0, count), rows_of(loaded, 0, count), "RINT")
            core.do("TEXP", *[rows_of(g, 0, count)] * 2)
            for token in range(count):
                update(token)
                if home and token == count - 1:
                    state_relay.give("V")
                    with state_relay.on("MTE3"):
                        core.do("TSTORE", home, state)
                core.do("TCOLSUM", rows_of(o, token), product, product)
        tile = rows_of(result, 0, count)
        with result_relay.on("V"):
            core.do("TCVT", tile, rows_of(o, 0, count), "RINT")
        with result_relay.on("MTE3"):
            core.do("TSTORE", window(outputs, first, head * value_dim, tile.shape), tile)

    last = (tokens - 1) // span * span
    with core.below(VECTOR_CORE, cores):
        for job in core.loop(sequences * value_heads, VECTOR_CORE, cores):
            sequence, head = core.divide(job, value_heads)
            place = window(states, job * key_dim, 0, dims)
            with state_relay.on("MTE2"):
                core.do("TLOAD", state, place)
            state_relay.take("V")
            for token in core.loop(last, step=span):
                steps(sequence * tokens + token, span, head, None)
            steps(sequence * tokens + last, tokens - last, head, place)
    return build.program()
