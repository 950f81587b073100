"""Times the chunked KDA kernel on the emulator against Pallas's own interpreter.

python scripts/bench_emulator.py
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import typer

from ascend_xla_backend.jax_types import PyTree
from ling_jax import kernels


def random_inputs(tokens: int, heads: int, width: int = 128) -> list[jax.Array]:
    random = np.random.default_rng(0)
    q, k, v = random.standard_normal((3, 1, tokens, heads, width), np.float32)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    g = -5 * random.random(q.shape, np.float32) ** 4
    return jax.device_put([q, k, v, g, random.random(q.shape[:3], np.float32)])


def prepare(backend: str, tokens: int, heads: int) -> tuple[Callable[[], PyTree], float]:
    """A compiled call, and the seconds that tracing and lowering took."""
    inputs = random_inputs(tokens, heads)
    started = time.perf_counter()
    lowered = jax.jit(partial(kernels.kda, backend=backend)).lower(*inputs)
    seconds = time.perf_counter() - started
    return partial(lowered.compile(), *inputs), seconds


def seconds_of(call: Callable[[], PyTree]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - started


def main(tokens: int = 2048, heads: int = 8, rounds: int = 7) -> None:
    """float32. All calls take turns in each round, and each figure is a median over the rounds."""
    emulator, lowering = prepare("ascend", tokens, heads)
    interpreter, _ = prepare("pallas", tokens, heads)
    difference = np.abs(np.asarray(emulator()[0]) - np.asarray(interpreter()[0])).max()
    lengths = [tokens // 4, tokens // 2, tokens * 2, tokens * 4]
    calls = [interpreter, emulator, *(prepare("ascend", length, heads)[0] for length in lengths)]
    times = [[seconds_of(call) for call in calls] for _ in range(rounds + 1)][1:]
    slow, fast, *others = (statistics.median(column) for column in zip(*times, strict=True))

    print(f"KDA, T={tokens}, {heads} heads; outputs differ by {difference:.1e}")
    print(f"tracing and lowering  {lowering:.2f} s")
    print(f"interpret=True        {slow * 1e3:.0f} ms")
    print(f"emulator              {fast * 1e3:.0f} ms")
    print(f"ratio                 {statistics.median(row[0] / row[1] for row in times):.1f}")
    for length, seconds in sorted(zip([tokens, *lengths], [fast, *others], strict=True)):
        print(f"T={length:<6} {seconds * 1e3:6.0f} ms  {seconds / length * 1e6:5.1f} us a token")


if __name__ == "__main__":
    typer.run(main)
