"""W8A8's arithmetic in NumPy, written from its definition and sharing no code with the package."""

from dataclasses import dataclass

import numpy as np

from ling_jax.kernels.weight import InputQuantisation, Weight

F = np.float32
SCHEMES = ["dynamic", "dynamic_asymmetric", "static", "static_asymmetric"]


@dataclass(frozen=True)
class Int8Matrix:
    """Integers [out, in], a scale for each row, and the way in which its inputs are quantised."""

    integers: np.ndarray
    scales: np.ndarray
    scheme: str = "dynamic"
    input_scale: float = 1.0
    input_zero: int = 0

    @classmethod
    def of(cls, values, scheme="dynamic", reach=4.0):
        """Quantises a matrix. A static scale is for inputs of up to about `reach`."""
        values = np.asarray(values, F)
        scales = abs(values).max(1) / F(127)
        integers = np.rint(values / scales[:, None]).astype(np.int8)
        zero = -9 if scheme == "static_asymmetric" else 0
        return cls(integers, scales, scheme, F(reach / 127), zero)

    def quantised(self, x):
        """Returns the whole steps that stand for x, counted from zero, and their size."""
        x = np.asarray(x, F)
        if self.scheme == "dynamic":
            largest = np.maximum(abs(x).max(-1, keepdims=True), F(1e-30))
            return np.rint(x * (F(127) / largest)), largest / 127
        step, zero = F(self.input_scale), self.input_zero
        if self.scheme == "dynamic_asymmetric":
            lowest = x.min(-1, keepdims=True, initial=0)
            step = (x.max(-1, keepdims=True, initial=1e-30) - lowest) * F(1 / 255)
            zero = -128 - np.rint(lowest / step)
        return np.clip(np.rint(x * (1 / step)) + zero, -128, 127) - zero, step

    def __call__(self, x, ways=1):
        """Returns x @ matrix.T, with the inputs split `ways` ways that are each quantised alone."""
        total = 0
        parts = zip(np.split(x, ways, -1), np.split(self.integers, ways, -1), strict=True)
        for inputs, integers in parts:
            steps, size = self.quantised(inputs)
            total += np.float64(steps) @ np.float64(integers).T * size
        return total * self.scales

    def as_weight(self):
        is_static = self.scheme.startswith("static")
        is_asymmetric = self.scheme.endswith("asymmetric")
        inputs = InputQuantisation(
            np.full((1, 1), self.input_scale, F) if is_static else None,
            np.full((1, 1), self.input_zero, np.int32) if is_static and is_asymmetric else None,
            self.integers.sum(1, np.int32, keepdims=True) if is_asymmetric else None,
        )
        data = self.integers.view(np.uint8).copy()
        block = 1, data.shape[1]
        return Weight(data, self.scales[:, None].copy(), "w8a8", block=block, inputs=inputs)
