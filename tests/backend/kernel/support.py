"""Runs one pass on a few lines of IR."""

from textwrap import dedent, indent

from ascend_xla_backend.chip import find_chip
from ascend_xla_backend.kernel.compiler import PASSES
from ascend_xla_backend.kernel.ir.parser import parse_kernel
from ascend_xla_backend.kernel.ir.printer import format_kernel
from ascend_xla_backend.kernel.ir.verifier import verify
from ascend_xla_backend.program.program import Program

CHIP = find_chip("910B3")
ARRAYS = """
operand x f32[4096]
operand w f32[4096]
operand n i32[4096]
operand h f16[4096]
result y f32[4096]
result m i32[4096]
"""
PACKED = "constant constants u8[0]\nworkspace workspace u8[4096]"


def lines(text):
    return dedent(text).strip("\n").rstrip()


def kernel(dialect, header, **sections):
    parts = [f"{name}:\n{indent(lines(body), '  ')}" for name, body in sections.items()]
    return parse_kernel("\n".join([f"{dialect} kernel test", lines(ARRAYS), header, *parts]))


def tile(body, header=""):
    return kernel("tile", header, body=body)


def machine(body, header=""):
    return kernel("machine", header, body=body)


def placed(cube="", vector=""):
    return kernel("placed", f"{PACKED}\ngroups 1", cube=cube, vector=vector)


def run(name, before, chip=CHIP):
    """Applies the named pass to a well-formed kernel, and verifies what it gives."""
    [step] = (step for step in PASSES if step.name == name)
    verify(before, [], after="the test")
    after = step.apply(before, chip)
    if not isinstance(after, Program):
        verify(after, [step.establishes], after=name)
    return after


def section(kernel, heading="body"):
    """The text of one of a kernel's bodies."""
    _, _, rest = format_kernel(kernel).partition(f"\n{heading}:\n")
    body = []
    for line in rest.splitlines():
        if not line.startswith(" "):
            break
        body.append(line)
    return lines("\n".join(body))


def assert_rewrites(name, before, after, header=""):
    assert section(run(name, tile(before, header))) == lines(after)


def assert_keeps(name, body, header=""):
    assert_rewrites(name, body, body, header)
