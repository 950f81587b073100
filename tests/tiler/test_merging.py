"""Merged launches, against the same launches run one by one."""

from functools import cache
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import ascend_xla_backend as ascend
from ascend_xla_backend.graph.merging.schedule import merge_launches
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.steps import Branch, Buffer, Collective, Launch, Loop
from tests.backend.test_export import assert_passes_both_checks, needs_headers

SIDE = 32
MATRIX = jax.ShapeDtypeStruct((SIDE, SIDE), np.float32)
PARALLEL = pltpu.CompilerParams(dimension_semantics=("parallel",))


def by_rows(name, function, steps, operands=1, whole=0, out=MATRIX, **options):
    """A kernel over blocks of rows. Its last `whole` operands are not split."""

    def kernel(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    rows = pl.BlockSpec((out.shape[0] // steps, out.shape[1]), lambda i: (i, 0))
    specs = [rows] * (operands - whole) + [pl.BlockSpec(out.shape, lambda i: (0, 0))] * whole
    call = pl.pallas_call(
        kernel, out, grid=(steps,), in_specs=specs, out_specs=rows, name=name,
        compiler_params=PARALLEL, **options,
    )  # fmt: skip
    [program] = ascend.compile(call, *[out] * operands)
    return program


def take_rows():
    def kernel(rows, x, out):
        out[...] = x[...]

    spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(2,),
        in_specs=[pl.BlockSpec((16, SIDE), lambda i, rows: (rows[0, i] & 1, 0))],
        out_specs=pl.BlockSpec((16, SIDE), lambda i, rows: (i, 0)),
    )
    call = pl.pallas_call(kernel, MATRIX, grid_spec=spec, name="take")
    [program] = ascend.compile(call, jax.ShapeDtypeStruct(MATRIX.shape, np.int32), MATRIX)
    return program


@cache
def kernels():
    """They use each kind of core, few groups and many, constants, workspace, and other views."""
    words = jax.ShapeDtypeStruct((SIDE // 2, 2 * SIDE), np.int32)

    def ramp(x):
        return x / 2 + jax.lax.broadcasted_iota(np.float32, x.shape, 1)

    programs = [
        by_rows("ramp", ramp, 1),
        by_rows("mean", lambda x, y: (x + y) / 2, 4, operands=2),
        by_rows("wide", lambda x, y: x - y.sum(0) / 64, 32, operands=2, whole=1),
        by_rows("update", jnp.maximum, 2, operands=2, input_output_aliases={0: 0}),
        by_rows("product", lambda x, y: x @ y, 1, operands=2),
        by_rows("mixed", lambda x, y: jnp.tanh((x / 9) @ y), 2, operands=2, whole=1),
        by_rows("truncate", lambda x: x & -256, 1, out=words),
        by_rows("scale", lambda x, y: x * jnp.tanh(y[0, 0]), 1, operands=2),
        take_rows(),
    ]
    return {program.name: program for program in programs}


def matrices(count, role="temporary"):
    return [Buffer(f"{role}{n}", role, "f32", MATRIX.shape) for n in range(count)]


def launch(name, *buffers):
    """The last buffer is the result."""
    return Launch(kernels()[name], buffers[:-1], buffers[-1:], scope=name)


def random_steps(seed):
    random = Random(seed)
    given = matrices(3, "donated")
    written = list(given)
    steps = []
    for fresh in matrices(14):
        name = random.choice(list(kernels()))
        operands = random.sample(written[-5:], len(kernels()[name].operands))
        overwritten = random.choice([x for x in written if x not in operands])
        result = operands[0] if name == "update" else random.choice([fresh, fresh, overwritten])
        written += [fresh] * (result is fresh)
        steps.append(launch(name, *operands, result))
    return given, tuple(steps)


def operands_of(step, memory):
    pairs = zip(step.program.operands, step.operands, strict=True)
    return [memory[buffer].view(NUMPY[x.dtype]).reshape(x.shape) for x, buffer in pairs]


def run(steps, given, is_checked=False):
    """The bytes of every buffer after the steps."""
    values = np.random.default_rng(0).standard_normal((len(given), SIDE * SIDE), np.float32)
    memory = dict(zip(given, values.view(np.uint8), strict=True))
    for number, step in enumerate(steps):
        operands = operands_of(step, memory)
        program = step.program
        if is_checked:
            program = ascend.parse(str(program))
            assert ascend.check(program, operands) == []
        results = ascend.run(program, *operands, shuffle=number if is_checked else None)
        for buffer, result in zip(step.results, results, strict=True):
            memory[buffer] = np.asarray(result).reshape(-1).view(np.uint8)
    return {buffer: values.tobytes() for buffer, values in memory.items()}


def modelled(steps):
    zeros = np.zeros(MATRIX.shape, np.int32)
    scalars = [[zeros.reshape(x.shape) for x in step.program.operands] for step in steps]
    return sum(ascend.profile(x.program, y).time_us for x, y in zip(steps, scalars, strict=True))


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 24))]
)
def test_merged_steps_give_the_same_bytes_in_less_time(seed):
    given, steps = random_steps(seed)
    merged = merge_launches(steps)
    assert len(merged) < len(steps)
    assert run(merged, given, is_checked=True) == run(steps, given)
    assert modelled(merged) < modelled(steps)


def test_independent_launches_share_one_and_their_arithmetic_adds_up():
    x, y, *results = matrices(5)
    names = "wide", "product", "mixed"
    steps = [launch(name, x, y, out) for name, out in zip(names, results, strict=True)]
    [merged] = merge_launches(tuple(steps))
    assert (merged.operands, merged.results) == ((x, y), tuple(results))
    assert (merged.program.name, merged.scope) == ("mixed", "mixed")
    for unit in ("cube_us", "vector_us"):
        parts = sum(getattr(ascend.profile(x.program).roofline, unit) for x in steps)
        whole = getattr(ascend.profile(merged.program).roofline, unit)
        assert whole == pytest.approx(parts, rel=0.05)


def chain():
    x, a, b, c, d = matrices(5)
    steps = launch("ramp", x, a), launch("product", a, x, b), launch("mean", a, b, c)
    return x, (*steps, launch("scale", x, c, d))


def test_a_chain_of_small_launches_runs_on_one_group():
    x, steps = chain()
    [merged] = merge_launches(steps)
    assert (merged.program.groups, merged.operands) == (1, (x,))


def test_what_controls_an_address_is_computed_in_an_earlier_launch():
    x, rows, out = matrices(3)
    steps = launch("truncate", x, rows), launch("take", rows, x, out)
    assert merge_launches(steps) == steps


def test_index_arithmetic_is_kept_apart_from_data_so_that_it_can_be_computed_alone():
    [x] = matrices(1, "argument")
    table = Buffer("table", "argument", "i32", MATRIX.shape)
    rows, y, out = matrices(3)
    index = launch("truncate", table, rows)
    merged = merge_launches((index, launch("ramp", x, y), launch("take", rows, y, out)))
    assert merged[0] is index


def test_equal_layers_share_their_programs_and_collectives_keep_their_order():
    [x] = matrices(1, "argument")
    steps = []
    for _ in range(6):
        a, b, c, total = matrices(4)
        steps += [launch("ramp", x, a), launch("truncate", x, b), launch("mean", a, b, c)]
        steps.append(Collective("all_reduce", "f32", ((0, 1),), c, total))
        x = total
    merged = merge_launches(tuple(steps))
    assert merged[1::2] == tuple(steps[3::4])
    assert len({id(step.program) for step in merged[::2]}) == 1


def test_loops_and_branches_are_merged_inside_and_nothing_passes_what_they_touch():
    x, steps = chain()
    flag, before, after = matrices(3)
    [*_, last] = steps
    loop = Loop((), flag, (Branch(flag, (steps, ())),))
    around = launch("ramp", x, before), loop, launch("ramp", *last.results, after)
    first, merged, final = merge_launches(around)
    assert (first, final) == (around[0], around[2])
    assert [len(case) for case in merged.body[0].cases] == [1, 0]


@needs_headers
@pytest.mark.slow
def test_a_merged_program_passes_the_exports_checks(tmp_path):
    x, steps = chain()
    y, z = matrices(2)
    [merged] = merge_launches((*steps, launch("mixed", x, x, y), launch("ramp", x, z)))
    values = np.random.default_rng(0).standard_normal(MATRIX.shape, np.float32)
    assert_passes_both_checks(ascend.Call(merged.program, (values,)), tmp_path / "merged")
