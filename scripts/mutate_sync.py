"""Removes each synchronisation from Ling's kernels in turn, to test the checker.

python scripts/mutate_sync.py

A mutant is harmful if, in some random pipe order, it gives other numbers or hangs. The checker
must report every harmful one. It may report more: a race need not show in the orders tried.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import typer
from kernel_cases import CASES

import ascend_xla_backend as ascend
from ascend_xla_backend.program.control import Body, map_basic_blocks, regions
from ascend_xla_backend.program.instructions import SYNCHRONISATION
from ascend_xla_backend.program.program import Instruction
from ascend_xla_backend.runtime.emulator.launch import faults_as_errors, launch


def synchronisations(program: ascend.Program) -> Iterator[list[Instruction]]:
    """A barrier on any pipe, a cross-core signal or wait, or a flag's set together with its wait.

    A flag that a loop carries goes whole, so that what is left is still paired.
    """
    begun: dict[object, list[Instruction]] = defaultdict(list)
    depths: dict[int, int] = {}
    for item, depth in nested_instructions(program.cube + program.vector):
        if item.name in ("set_flag", "wait_flag"):
            depths[id(item)] = depth
            uses = begun[item.operands]
            uses.append(item)
            if item.name == "wait_flag" and depth == depths[id(uses[0])]:
                yield begun.pop(item.operands)
        elif item.name in SYNCHRONISATION:
            yield [item]


def nested_instructions(body: Body, depth: int = 0) -> Iterator[tuple[Instruction, int]]:
    for item in body:
        if isinstance(item, Instruction):
            yield item, depth
        for region in regions(item):
            yield from nested_instructions(region, depth + 1)


def without(program: ascend.Program, removed: list[Instruction]) -> ascend.Program:
    gone = set(map(id, removed))
    cube, vector = (
        map_basic_blocks(stream, lambda segment: tuple(x for x in segment if id(x) not in gone))
        for stream in (program.cube, program.vector)
    )
    return replace(program, cube=cube, vector=vector)


def results(
    program: ascend.Program, operands: tuple[np.ndarray, ...], orders: int
) -> Iterator[bytes | None]:
    """What each order gives. A hang or a fault gives None, and ends them."""
    run = jax.jit(lambda seed: launch(program, operands, shuffle=seed))
    try:
        with faults_as_errors():
            for seed in range(orders):
                yield b"".join(np.asarray(x).tobytes() for x in run(seed))
    except ascend.AscendError:
        yield None


def is_reported(program: ascend.Program, operands: tuple[np.ndarray, ...]) -> bool:
    return any(x.severity == "error" for x in ascend.check(program, operands))


def survey(call: ascend.Call, orders: int, every: int = 1) -> Counter[str]:
    """Counts of mutants: all, harmful, reported, and missed, which is harmful but not reported."""
    [expected] = set(results(call.program, call.operands, orders))
    counts = Counter[str]()
    assert expected is not None and not is_reported(call.program, call.operands)
    for removed in list(synchronisations(call.program))[::every]:
        mutant = without(call.program, removed)
        harmful = any(x != expected for x in results(mutant, call.operands, orders))
        reported = is_reported(mutant, call.operands)
        counts.update(mutants=1, harmful=harmful, reported=reported, missed=harmful > reported)
    return counts


def main(orders: int = 16, every: int = 1) -> None:
    columns = "mutants", "harmful", "reported", "missed"
    print(f"{'':16}" + "".join(f"{name:>10}" for name in columns))
    for case in CASES.values():
        function, arguments = case(jnp.float32, "ascend")
        for call in ascend.record(function, *arguments):
            counts = survey(call, orders, every)
            print(
                f"{call.program.name:16}" + "".join(f"{counts[x]:10}" for x in columns), flush=True
            )


if __name__ == "__main__":
    typer.run(main)
