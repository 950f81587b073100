"""The IR's text holds all that the later passes need."""

from dataclasses import replace

import numpy as np
import pytest

from ascend_xla_backend.calls import trace_calls
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.kernel.compiler import PASSES, compile_call, lower_call
from ascend_xla_backend.kernel.ir.parser import parse_kernel
from ascend_xla_backend.kernel.ir.printer import format_kernel
from tests.backend.kernel.support import machine, tile
from tests.backend.random_kernels import RandomKernel


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(x, marks=pytest.mark.slow) for x in range(4, 20))]
)
def test_a_kernel_that_goes_through_text_before_every_pass_gives_the_same_program(seed):
    random = RandomKernel(seed)
    [(avals, params, chip)] = trace_calls(
        random.with_pallas, [random.table, random.x], {}, random.chip
    )
    kernel = lower_call(avals, params, chip, last="frontend")
    for step in PASSES:
        text = format_kernel(kernel)
        kernel = parse_kernel(text)
        assert format_kernel(kernel) == text
        kernel = step.apply(kernel, chip)
    # The IR's text leaves out the count of the kernel's own arithmetic.
    assert str(kernel) == str(replace(compile_call(avals, params, chip), arithmetic=()))


@pytest.mark.parametrize("repeats", [1, 100])
def test_a_constant_keeps_its_bits_whether_it_is_listed_or_encoded(repeats):
    values = np.float32([-0.0, 0.1, 1e-45, np.inf] * repeats)
    listed = ",".join(map(repr, values.tolist()))
    text = format_kernel(tile(f"%0: f32 1x{values.size} = constant {{elements={listed}}}"))
    [constant] = parse_kernel(text).body
    assert constant.elements.tobytes() == values.tobytes()


def test_a_dynamic_grid_and_an_array_updated_in_place_are_read_back():
    text = (
        "tile kernel k\noperand n i32[] = 3\noperand y f32[8]\nresult y f32[8]\n"
        "parallel g < s0\nbuffers 2\nprologue:\n  s0 = load @n[0 i32 1x1/1]\nbody:\n  barrier\n"
    )
    kernel = parse_kernel(text)
    assert kernel.interface.operands[1] is kernel.interface.results[0]
    assert format_kernel(kernel) == text


@pytest.mark.parametrize(
    ("dialect", "line", "message"),
    [
        (tile, "%0: f32 1x8 = tan 1.0", "there is no operation `tan`"),
        (tile, "%0: f32 1x8 = exp %9", "no earlier line defines `%9`"),
        (tile, "fill 1.0", "`fill` gives a tile"),
        (tile, "%0: f32 1x8 = barrier", "`barrier` gives no tile"),
        (tile, "%0: f32 1x8 = fill 1.0 {axis=0}", "`fill` takes no attribute"),
        (tile, "%0: f32 1x8 = concat {axis=down}", "needs a whole number for `axis`"),
        (tile, "%0: f32 1x8 = constant {elements=1,2}", "expected 8 elements"),
        (tile, "%0: f32 1x8 = exp UB[0 f32 1x8/8]", "does not belong to the tile dialect"),
        (tile, "%0: f32 1x8 = load @z[0 f32 1x8/8]", "there is no array `z`"),
        (machine, "gemm 1.0", "`gemm` takes only windows"),
        (machine, "TNOTHING 1.0", "there is no instruction `TNOTHING`"),
    ],
)
def test_bad_text_gets_a_message_with_its_line(dialect, line, message):
    with pytest.raises(AscendError, match=f"^kernel text:10: .*{message}"):
        dialect(line)
