"""Prints the modelled times of the vLLM plug-in's functions, beside Huawei's measured operators."""

import ascend_xla_backend as ascend
from ascend_xla_backend.chip import find_chip
from ascend_xla_backend.validation.rows import read_rows
from ling_jax.plug_in.examples import chunked_arguments, recurrent_arguments
from ling_jax.plug_in.kernels import KdaShape, compile_functions, schedule_for

# The function, the chip, the heads, the sequences, their length, and the measured row.
CASES = (
    ("chunk_kda", "910_9362", 4, 1, 4096, "m001"),
    ("chunk_kda", "910_9362", 32, 1, 4096, "m004"),
    ("chunk_kda", "910_9362", 4, 32, 1, None),
    ("fused_recurrent_kda", "910B3", 4, 32, 1, None),
    ("fused_recurrent_kda", "910B3", 96, 1, 1, "m027"),
    ("fused_recurrent_kda", "910B3", 96, 16, 1, "m028"),
    ("fused_recurrent_kda", "910B3", 96, 64, 4, "m030"),
)


def modelled_us(function: str, chip: ascend.Chip, shape: KdaShape, lengths: list[int]) -> float:
    chunked, recurrent = compile_functions(shape, chip)
    if function == "chunk_kda":
        arguments = chunked_arguments(lengths, schedule_for(shape, chip).chunk)
        return ascend.profile(chunked, arguments).time_us
    return ascend.profile(recurrent, recurrent_arguments(lengths, shape)).time_us


def main() -> None:
    measured = {row.id: row.time_us for row in read_rows()}
    print("| Function | Chip | Heads | Sequences x tokens | Modelled, us | Huawei's, measured |")
    print("|---|---|---|---|---|---|")
    for function, chip, heads, sequences, length, row in CASES:
        time = modelled_us(function, find_chip(chip), KdaShape(heads), [length] * sequences)
        theirs = f"{measured[row]:,.0f} ({row})" if row else ""
        batch = f"{sequences} x {length:,}"
        print(f"| `{function}` | {chip} | {heads} | {batch} | {time:,.0f} | {theirs} |")


if __name__ == "__main__":
    main()
