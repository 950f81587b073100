"""Compares generated kernels, modelled, with the times that others measured for Huawei's operators.

    python scripts/bench_vendor_operators.py [--rows FILE] [--only PATTERN]

Each operator is written in plain jax.numpy, and compiled with its default schedule. The rows and
their sources are in vendor_operators.csv. docs/tuning.md gives the method and the figures.
"""

import argparse
import csv
from collections import defaultdict
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from statistics import median
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

import ascend_xla_backend as ascend

ROWS = Path(__file__).with_name("vendor_operators.csv")


def matmul(x: Array, w: Array) -> Array:
    return x @ w.T


def dynamic_quant(x: Array) -> tuple[Array, Array]:
    x = x.astype(jnp.float32)
    scale = jnp.abs(x).max(-1, keepdims=True) / 127
    return jnp.round(x / scale).astype(jnp.int8), scale


def w8a8_matmul(x: Array, token_scale: Array, w: Array, channel_scale: Array) -> Array:
    total = jnp.matmul(x, w.T, preferred_element_type=jnp.int32)
    return (total * token_scale * channel_scale).astype(jnp.bfloat16)


def w8a8_linear(x: Array, w: Array, channel_scale: Array) -> Array:
    return w8a8_matmul(*dynamic_quant(x), w, channel_scale)


def rms_norm(x: Array, weight: Array) -> Array:
    wide = x.astype(jnp.float32)
    scale = lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)
    return (wide * scale * weight).astype(x.dtype)


def add_rms_norm(x: Array, residual: Array, weight: Array) -> tuple[Array, Array]:
    total = x + residual
    return rms_norm(total, weight), total


def swiglu(x: Array) -> Array:
    gate, up = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * up


def moe_gating_topk(logits: Array, bias: Array) -> tuple[Array, Array]:
    """DeepSeek-V3's routing: the best 8 experts of the best 4 groups of 8."""
    scores = jax.nn.sigmoid(logits.astype(jnp.float32))
    groups = (scores + bias).reshape(len(scores), 8, -1)
    _, best = lax.top_k(lax.top_k(groups, 2)[0].sum(-1), 4)
    is_kept = (best[..., None] == jnp.arange(8)).any(1)
    _, chosen = lax.top_k(jnp.where(is_kept[..., None], groups, 0).reshape(scores.shape), 8)
    weights = jnp.take_along_axis(scores, chosen, -1)
    return chosen, weights / weights.sum(-1, keepdims=True)


def argmax(x: Array) -> Array:
    return x.argmax(-1)


def sort(x: Array) -> Array:
    return jnp.argsort(x, -1)


class Operator(NamedTuple):
    """A function, and its arguments as `TYPE:AXES`. An axis is a size that a row names, or 1."""

    family: str
    function: Callable[..., Array | tuple[Array, Array]]
    arguments: str


_ROWS = "bfloat16:rows,cols"
OPERATORS = {
    operator.function.__name__: operator
    for operator in (
        Operator("matmul", matmul, "bfloat16:M,K bfloat16:N,K"),
        Operator("W8A8 matmul", w8a8_matmul, "int8:M,K float32:M,1 int8:N,K float32:N"),
        Operator("W8A8 matmul", w8a8_linear, "bfloat16:M,K int8:N,K float32:N"),
        Operator("vector", rms_norm, f"{_ROWS} bfloat16:cols"),
        Operator("vector", add_rms_norm, f"{_ROWS} {_ROWS} bfloat16:cols"),
        Operator("vector", swiglu, _ROWS),
        Operator("vector", dynamic_quant, _ROWS),
        Operator("vector", moe_gating_topk, f"{_ROWS} float32:cols"),
        Operator("vector", argmax, "float32:rows,cols"),
        Operator("vector", sort, "float32:rows,cols"),
    )
}


def arguments_of(operator: Operator, shape: str) -> list[ShapeDtypeStruct]:
    sizes = {"1": "1", **dict(size.split("=") for size in shape.split())}
    specs = (argument.split(":") for argument in operator.arguments.split())
    return [
        ShapeDtypeStruct(tuple(int(sizes[axis]) for axis in axes.split(",")), jnp.dtype(dtype))
        for dtype, axes in specs
    ]


def modelled_us(row: dict[str, str]) -> float:
    """Returns the time of the operator's launches. L2 is cold at the first."""
    operator = OPERATORS[row["operator"]]
    arguments = arguments_of(operator, row["shape"])
    executable = ascend.jit(operator.function, target=row["chip"]).compile(*arguments)
    return ascend.profile(executable).time_us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=Path, default=ROWS, help="a CSV like vendor_operators.csv")
    parser.add_argument("--only", default="*", help="a pattern for the operators, such as 'w8a8*'")
    options = parser.parse_args()
    ratios = defaultdict(list)
    for row in csv.DictReader(options.rows.read_text(encoding="utf-8-sig").splitlines()):
        if fnmatch(row["operator"], options.only):
            ours = modelled_us(row)
            measured = float(row["time_us"])
            ratios[OPERATORS[row["operator"]].family].append(ours / measured)
            title = f"{row['id']} {row['operator']:16} {row['shape']:24}"
            print(f"{title} {ours:9.1f} {measured:9.1f} {ours / measured:6.2f}", flush=True)
    print("\n| Operators | Rows | Best | Median | Worst |\n|---|---|---|---|---|")
    for family, own in ratios.items():
        print(f"| {family} | {len(own)} | {min(own):.2f} | {median(own):.2f} | {max(own):.2f} |")


if __name__ == "__main__":
    main()
