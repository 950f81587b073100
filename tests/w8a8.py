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

    def tie_distance(self, x, ways=1):
        """Returns how near any dynamic, symmetric input is to a tie between two steps."""
        parts = np.stack(np.split(np.asarray(x, F), ways, -1))
        steps = parts * (127 / abs(parts).max(-1, keepdims=True))
        return abs(steps % 1 - 0.5).min()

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


class Qwen3Moe:
    """The logits of a Qwen3 with experts, whose projections are W8A8 with a scale for each token.

    Args:
        ways: How many ranks split the inputs of the attention's and the dense MLP's last matrices.
        expert_ways: The same for each expert's.
    """

    def __init__(self, config, tensors, ways=1, expert_ways=1):
        self.config = config
        self.tensors = {name: np.float64(x) for name, x in tensors.items()}
        self.ways = ways
        self.expert_ways = expert_ways
        self.tie_distance = 1.0

    def logits(self, ids):
        self.tie_distance = 1.0
        x = self.tensors["model.embed_tokens.weight"][ids]
        for layer in (f"model.layers.{n}" for n in range(self.config["num_hidden_layers"])):
            x = x + self._attend(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
            x = x + self._feed(self._norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
        return self._norm(x, "model.norm") @ self.tensors["lm_head.weight"].T

    def _norm(self, x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * self.tensors[f"{name}.weight"]

    def _project(self, x, name, ways=1):
        matrix = Int8Matrix.of(self.tensors[f"{name}.weight"])
        self.tie_distance = min(self.tie_distance, matrix.tie_distance(x, ways))
        return matrix(x, ways)

    def _attend(self, x, name):
        width = self.config["head_dim"]
        q, k, v = (self._project(x, f"{name}.{n}_proj").reshape(len(x), -1, width) for n in "qkv")
        angles = np.arange(len(x))[:, None, None] * 10000.0 ** -np.arange(0, 1, 2 / width)

        def turned(heads, norm):
            first, second = np.split(self._norm(heads, f"{name}.{norm}"), 2, -1)
            return (first + 1j * second) * np.exp(1j * angles)

        k, v = (each.repeat(q.shape[1] // k.shape[1], 1) for each in (turned(k, "k_norm"), v))
        scores = np.einsum("thd,shd->hts", turned(q, "q_norm"), k.conj()).real / np.sqrt(width)
        shares = np.tril(np.exp(scores))
        mixed = np.einsum("hts,shd->thd", shares / shares.sum(-1, keepdims=True), v)
        return self._project(mixed.reshape(len(x), -1), f"{name}.o_proj", self.ways)

    def _mlp(self, x, name, ways):
        gate = self._project(x, f"{name}.gate_proj")
        hidden = gate / (1 + np.exp(-gate)) * self._project(x, f"{name}.up_proj")
        return self._project(hidden, f"{name}.down_proj", ways)

    def _feed(self, x, name):
        if f"{name}.gate.weight" not in self.tensors:
            return self._mlp(x, name, self.ways)
        y = np.zeros_like(x)
        for token, scores in enumerate(np.exp(x @ self.tensors[f"{name}.gate.weight"].T)):
            chosen = np.argsort(-scores)[: self.config["num_experts_per_tok"]]
            for expert in chosen:
                output = self._mlp(x[token], f"{name}.experts.{expert}", self.expert_ways)
                y[token] += scores[expert] / scores[chosen].sum() * output
        return y
