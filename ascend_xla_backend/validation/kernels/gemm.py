"""G1, and G3's matmul: C = A B^T, with a rectangle of C for each cube core."""

from ascend_xla_backend.chip import Chip
from ascend_xla_backend.program.dtypes import ceil_div
from ascend_xla_backend.program.program import GROUP, Program
from ascend_xla_backend.program.scalars import Index
from ascend_xla_backend.validation.assembler import Assembler, require_multiple, transposed, window
from ascend_xla_backend.validation.kernels.cube import Multiplier


def gemm(
    chip: Chip,
    shape: tuple[int, int, int],
    rectangle: tuple[int, int],
    base: tuple[int, int, int] = (128, 256, 64),
    l1_step: int = 4,
    buffers: int = 2,
    dtypes: tuple[str, str] = ("f16", "f32"),
) -> Program:
    """Builds a GEMM of (M, N, K). Each load brings `l1_step` steps along K into one slot of L1."""
    m, n, k = shape
    base_m, base_n, base_k = base
    depth = base[2] * l1_step
    for name, *sizes in zip("MNK", shape, (base_m, base_n, depth), strict=True):
        require_multiple(name, *sizes)
    for name, *sizes in zip(("a core's M", "a core's N"), rectangle, base, strict=False):
        require_multiple(name, *sizes)
    down = ceil_div(m, rectangle[0])
    across = ceil_div(n, rectangle[1])
    build = Assembler("gemm", chip, down * across)
    core = build.cube
    dtype = dtypes[0]
    a = build.operand("a", dtype, m, k)
    b = build.operand("b", dtype, n, k)
    c = build.result("c", dtypes[1], m, n)
    panels = [
        (
            core.tile("L1", dtype, base_m, depth),
            core.tile("L1", dtype, base_n, depth),
            core.relay("MTE2", "MTE1"),
        )
        for _ in range(buffers)
    ]
    multiplier = Multiplier(core, dtype, *base, buffers)
    total = core.tile("L0C", "i32" if dtype == "i8" else "f32", base_m, base_n)
    total_relay = core.relay("M", "FIX")

    def accumulate(row: Index, column: Index, panel: Index, slot: int, is_first: bool) -> None:
        left, right, relay = panels[slot % buffers]
        with relay.on("MTE2"):
            core.do("TLOAD", left, window(a, row, panel * depth, left.shape))
            core.do("TLOAD", right, window(b, column, panel * depth, right.shape))
        with relay.on("MTE1"):
            for step in range(l1_step):
                adds = step > 0 or not is_first
                multiplier.multiply(total, left, transposed(right), adds, step * base_k)

    j, i = core.divide(GROUP, down)
    top = i * rectangle[0]
    edge = j * rectangle[1]
    bottom = core.let("min", top + rectangle[0], m)
    end = core.let("min", edge + rectangle[1], n)
    for row in core.loop(bottom, top, base_m):
        for column in core.loop(end, edge, base_n):
            with total_relay.on("M"):
                accumulate(row, column, 0, 0, is_first=True)
                for panel, slot in core.unrolled(k // depth - 1, buffers):
                    accumulate(row, column, panel + 1, slot + 1, is_first=False)
            with total_relay.on("FIX"):
                core.do("TSTORE", window(c, row, column, total.shape), total)
    return build.program()
