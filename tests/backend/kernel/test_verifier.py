"""Each of the verifier's rules fires on IR that breaks it."""

from dataclasses import replace

import jax.numpy as jnp
import pytest

import ascend_xla_backend as ascend
from ascend_xla_backend.kernel import compiler
from ascend_xla_backend.kernel.ir.kernels import TileKernel
from ascend_xla_backend.kernel.ir.operations import Along
from ascend_xla_backend.kernel.ir.verifier import Property, VerificationError, verify
from ascend_xla_backend.program.control import Let
from ascend_xla_backend.program.scalars import variable
from tests.backend.kernel.support import CHIP, machine, placed, tile
from tests.backend.support import as_kernel

LOADS = "%x: f32 4x8 = load @x[0 f32 4x8/8]\n%n: i32 4x8 = load @n[0 i32 4x8/8]\n"
GEMM = "gemm @y[0 f32 16x16/16], @x[0 f32 16x16/16], @w[0 f32 16x16/16]"
BAD_SHAPE = "its shape does not follow"


def fault(kernel, *properties):
    with pytest.raises(VerificationError) as caught:
        verify(kernel, properties, after="some_pass")
    return str(caught.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%r: f32 4x8 = add %x", "operands should be (value, value)"),
        ("%r: f32 4x8 = exp 1.0", "operands should be (tile)"),
        ("%r: f32 4x8 = matmul %x, %x, %x", "operands should be (tile, tile, tile, tile)"),
        ("extract 1.0, %x", "operands should be (variable, tile)"),
        ("%r: f32 0x8 = fill 1.0", "cannot be empty"),
        ("%r: f32 8x8 = exp %x", BAD_SHAPE),
        ("%r: f32 4x8 = add 1.0, 2.0", BAD_SHAPE),
        ("%r: f32 8x8 = broadcast %x", BAD_SHAPE),
        ("%r: f32 4x4 = load @x[0 f32 4x8/8]", BAD_SHAPE),
        ("store @y[0 f32 2x8/8], %x", BAD_SHAPE),
        ("extract s, %x", BAD_SHAPE),
        ("%r: f32 4x8 = transpose %x", BAD_SHAPE),
        ("%r: f32 1x8 = reshape %x", BAD_SHAPE),
        ("%r: f32 2x8 = slice %x {row=3 column=0}", BAD_SHAPE),
        ("%r: f32 8x8 = concat %x, %x {axis=1}", BAD_SHAPE),
        ("%r: f32 1x8 = sum %x {axis=1}", BAD_SHAPE),
        ("%r: f32 1x8 = sum %x {axis=2}", "an axis is 0 or 1"),
        ("%r: f32 4x8 = matmul %x, %x", "4x8 times 4x8 is not 4x8"),
        (GEMM.replace("@w[0 f32 16x16", "@w[0 f32 8x16"), "16x16 times 8x16 is not 16x16"),
        (GEMM + " {transposed=T}", "says of each whether it is transposed"),
        ("%r: f32 4x8 = add %x, %n", "it mixes f32 and i32"),
        ("store @y[0 f32 4x8/8], %n", "it mixes f32 and i32"),
        ("%r: f32 4x8 = TNOTHING %x", "the vector core has no `TNOTHING`"),
        ("%r: i32 4x8 = TEXP %n", "`TEXP` has no form for i32, i32"),
        ("%r: f32 4x8 = load @x[i f32 4x8/8]", "`i` is read before it is set"),
        ("if c:\n  barrier", "`c` is read before it is set.\n  if c:"),
        ("if 1:\n  %e: f32 4x8 = exp %x\n%r: f32 4x8 = log %e", "defined on every path"),
    ],
)
def test_a_malformed_operation_is_found(line, message):
    assert message in fault(tile(LOADS + line))


def test_what_text_cannot_express_is_found_too():
    kernel = tile(LOADS + "%c: f32 1x2 = constant {elements=1,2}")
    load, _, constant = kernel.body
    [instruction] = machine("TEXPANDS UB[0 f32 1x8/8], 1.0").body

    def with_body(*body):
        return fault(replace(kernel, body=body))

    assert "appears twice" in with_body(load, load)
    assert "attribute should be absent" in with_body(replace(load, attribute=Along(0)))
    assert "attribute should be Elements" in with_body(replace(constant, attribute=None))
    assert BAD_SHAPE in with_body(replace(constant, shape=(2, 1)))
    assert "scalar unit has no `tan`" in with_body(Let(variable("s"), "tan", (1,)))
    assert "not belong to the tile dialect" in with_body(instruction)
    assert "not belong to the machine dialect" in fault(replace(machine(""), body=(load,)))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (machine("TEXP UB[0 f32 1x8/8], @x[0 f32 1x8/8]"), "no form of `TEXP`"),
        (machine("TLOAD L1[0 f32 16x16/16], @x[0 f32 16x16/16]"), "not the vector core"),
        (placed(cube="TEXPANDS UB[0 f32 1x8/8], 1.0"), "not the cube core"),
        (placed(cube="gemm @y[0 f32 16x16/16]"), "a gemm has pairs of factors"),
        (placed(vector="TEXPANDS UB[0 i32 1x8/8], job"), "`job` is read before it is set"),
    ],
)
def test_a_malformed_instruction_is_found(kernel, message):
    assert message in fault(kernel)


COUNTEREXAMPLES = {
    Property.LOCAL_TILES: [tile(LOADS + "barrier\n%r: f32 4x8 = exp %x")],
    Property.EXPANDED_INTEGERS: [
        tile(LOADS + "%r: i32 4x8 = xor %n, 1"),
        tile(LOADS + "%r: i32 4x8 = shl %n, %n"),
        tile(LOADS + "%r: i32 4x8 = div %n, 3"),
    ],
    Property.OFFLOADED_MATMULS: [tile("%a: f32 8x8 = fill 1.0\n%r: f32 8x8 = matmul %a, %a")],
    Property.SELECTED_INSTRUCTIONS: [
        tile(LOADS + "%r: f32 4x8 = exp %x"),
        tile(LOADS + "%r: f32 1x8 = sum %x {axis=0}"),
    ],
    Property.LAID_OUT: [
        tile("%r: f32 4x8 = fill 1.0"),
        tile(LOADS + "%r: f32 4x4 = slice %x {row=0 column=1}"),
    ],
    Property.PACKED: [machine("TLOAD UB[0 f32 1x8/8], @t[0 f32 1x8/8]", "temporary t f32[8]")],
    Property.LOWERED_MATMULS: [placed(cube=GEMM)],
}


@pytest.mark.parametrize("required", Property)
def test_a_property_is_required_only_once_it_is_established(required):
    for kernel in COUNTEREXAMPLES[required]:
        verify(kernel, [], after="some_pass")
        assert required.value in fault(kernel, required)


def test_the_tests_verify_every_pass_and_a_fault_names_the_pass_and_the_operation(monkeypatch):
    def drop_the_load(kernel, chip):
        return replace(kernel, body=kernel.body[1:])

    broken = compiler.Pass("careless", TileKernel, drop_the_load)
    monkeypatch.setattr(compiler, "PASSES", (broken, *compiler.PASSES[1:]))
    expected = r"after `careless`: .*\n  %0: f32 4x8 = exp %\?  # support.py:\d+"
    with pytest.raises(VerificationError, match=expected):
        ascend.compile(as_kernel(jnp.exp), jnp.ones((4, 8)))


def test_a_pass_refuses_another_dialect():
    with pytest.raises(TypeError, match="`peel` takes a TileKernel, not a MachineKernel"):
        compiler.PASSES[0].apply(machine(""), CHIP)
