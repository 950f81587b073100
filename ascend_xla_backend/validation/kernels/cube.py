"""The cube's inner step, which every kernel with a matmul shares."""

from collections.abc import Callable
from itertools import cycle

from ascend_xla_backend.program.program import Tile
from ascend_xla_backend.validation.assembler import Core, reshaped

# An L1 tile, or something that fills a tile of L0 from L1 in its own way.
Factor = Tile | Callable[[Tile], None]


class Multiplier:
    """Extracts each pair of factors into L0A and L0B, whose slots it takes in turn."""

    def __init__(self, core: Core, dtype: str, m: int, n: int, k: int, slots: int = 2) -> None:
        self._core = core
        self._depth = k
        self._slots = cycle(
            [
                (
                    core.tile("L0A", dtype, m, k),
                    core.tile("L0B", dtype, k, n),
                    core.relay("MTE1", "M"),
                )
                for _ in range(slots)
            ]
        )

    def multiply(
        self, total: Tile, a: Factor, b: Factor, add: bool = False, depth: int = 0
    ) -> None:
        """Emits one product. `depth` is where along k the factors begin in their tiles."""
        left, right, relay = next(self._slots)
        if isinstance(a, Tile):  # the product may be smaller than the slots
            k = min(left.columns, a.columns - depth)
            left = reshaped(left, total.rows, k)
            right = reshaped(right, k, total.columns)
        with relay.on("MTE1"):
            for slot, factor, corner in ((left, a, (0, depth)), (right, b, (depth, 0))):
                if isinstance(factor, Tile):
                    self._core.do("TEXTRACT", slot, factor, *corner)
                else:
                    factor(slot)
        with relay.on("M"):
            self._core.do("TMATMUL_ACC" if add else "TMATMUL", total, left, right)

    def multiply_whole(self, total: Tile, a: Tile, b: Tile, add: bool = False) -> None:
        """Emits a product in as many steps along k as the slots need."""
        for depth in range(0, a.columns, self._depth):
            self.multiply(total, a, b, add or depth > 0, depth)
