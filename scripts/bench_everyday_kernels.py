"""Prints the modelled times of everyday kernels, written plainly, beside those of their bytes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

import ascend_xla_backend as ascend


class Case(NamedTuple):
    """A function of whole arrays. Each grid step takes `rows` rows of the tallest ones."""

    title: str
    function: Callable[..., tuple[Array, ...]]
    rows: int
    arrays: list[ShapeDtypeStruct]


def second_nibble(words: Array) -> tuple[Array]:
    return (words >> 4 & 15,)


def interleaved_rope(x: Array, cos: Array, sin: Array) -> tuple[Array]:
    pairs = x.astype(jnp.float32).reshape(x.shape[0], -1, 2)
    even = pairs[..., 0]
    odd = pairs[..., 1]
    quarter_turn = jnp.stack([-odd, even], axis=-1).reshape(x.shape)
    return ((x * cos + quarter_turn * sin).astype(x.dtype),)


def best_experts(logits: Array) -> tuple[Array, Array]:
    weights, experts = lax.top_k(jax.nn.sigmoid(logits), 8)
    return weights, experts


def w4a16_matmul(codes: Array, scales: Array, x: Array) -> tuple[Array]:
    """The low halves of a row's bytes are its earlier weights. A scale covers 32 of them."""
    words = codes.astype(jnp.int32)
    halves = [(half & 15) - 8 for half in (words, words >> 4)]
    weights = jnp.concatenate(halves, axis=1).astype(jnp.float32) * scales.repeat(32, axis=1)
    return (jnp.dot(weights.astype(x.dtype), x.T, preferred_element_type=jnp.float32),)


def _array(dtype: str, *shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.dtype(dtype))


_ANGLES = _array("float32", 16384, 64)
_WEIGHTS = [_array("int8", 5120, 1280), _array("float32", 5120, 80)]
CASES = [
    Case("Shift and mask", second_nibble, 16, [_array("int32", 4096, 512)]),
    Case("RoPE on pairs", interleaved_rope, 64, [_array("bfloat16", 16384, 64), _ANGLES, _ANGLES]),
    Case("Top 8 of 512", best_experts, 16, [_array("float32", 4096, 512)]),
    Case("Int4 matmul", w4a16_matmul, 32, [*_WEIGHTS, _array("bfloat16", 16, 2560)]),
]


def compiled(case: Case) -> ascend.Program:
    height = max(array.shape[0] for array in case.arrays)
    results = jax.eval_shape(case.function, *case.arrays)

    def block(array: ShapeDtypeStruct) -> pl.BlockSpec:
        if array.shape[0] < height:
            return pl.BlockSpec()
        return pl.BlockSpec((case.rows, array.shape[1]), lambda step: (step, 0))

    def kernel(*refs: jax.Ref) -> None:
        inputs = [ref[...] for ref in refs[: len(case.arrays)]]
        for ref, result in zip(refs[len(inputs) :], case.function(*inputs), strict=True):
            ref[...] = result

    call = pl.pallas_call(
        kernel,
        results,
        grid=(height // case.rows,),
        in_specs=list(map(block, case.arrays)),
        out_specs=tuple(map(block, results)),
    )
    [program] = ascend.compile(call, *case.arrays, target="910B3")
    return program


def main() -> None:
    for case in CASES:
        profile = ascend.profile(compiled(case))
        print(f"| {case.title} | {profile.time_us:.0f} | {profile.roofline.hbm_us:.1f} |")


if __name__ == "__main__":
    main()
