"""The exported kernel's arguments."""

from ascend_xla_backend.program.memory import Tensor
from ascend_xla_backend.program.program import Program

C_TYPES = {
    "f32": "float", "f16": "half", "bf16": "bfloat16_t",
    "i32": "int32_t", "i16": "int16_t", "i8": "int8_t", "i4": "int4b_t",
    "u32": "uint32_t", "u16": "uint16_t", "u8": "uint8_t",
}  # fmt: skip


def arguments_of(program: Program) -> list[Tensor]:
    """Lists the kernel's arrays. An operand that is also a result appears once."""
    return [
        *dict.fromkeys(program.operands + program.results),
        program.constants,
        program.workspace,
    ]


def pointer_name(tensor: Tensor, dtype: str) -> str:
    return f"{tensor.name}_{dtype}"
