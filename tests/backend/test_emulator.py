"""Single instructions on the emulator."""

import json

import numpy as np
import pytest

import ascend_xla_backend as ascend
from ascend_xla_backend.runtime.emulator.launch import launch
from tests.backend.instruction_cases import Cases, all_cases
from tests.backend.support import as_kernel


@pytest.mark.parametrize("shuffle", [None, 0])
def test_each_instruction_gives_numpys_result(shuffle):
    cases = all_cases()
    results = ascend.run(cases.program(), *cases.operands, shuffle=shuffle)
    for (name, expected), result in zip(cases.expected.items(), results, strict=True):
        np.testing.assert_array_equal(np.float64(result), np.float64(expected), err_msg=name)


@pytest.mark.parametrize("position", [-1, 20, 72])
def test_a_position_outside_the_table_or_in_its_padding_is_a_fault(position):
    cases = Cases()
    cases.add("TGATHER", cases.words(1, 8), cases.words(3, 20), np.full((1, 8), position, np.int32))
    with pytest.raises(ascend.AscendError, match=f"TGATHER.* position {position}, outside"):
        ascend.run(cases.program(), *cases.operands)


def printing(text):
    values = [("float32", []), ("uint32", [2]), ("bool", [])]
    header = {"format": text, "values": [{"dtype": x, "shape": shape} for x, shape in values]}
    cases = Cases()
    cases.add("TEXPANDS", cases.words(1, 8), 0)
    record = np.int32([[np.float32(0.25).view(np.int32), 7, -1, 1, 99]])
    cases.add_print(json.dumps(header), record)
    return cases.program(), *cases.operands


def test_print_formats_its_record(capsys):
    ascend.run(*printing("é {:.3f} {} {}"))
    assert capsys.readouterr().out == f"é 0.250 {np.uint32([7, 2**32 - 1])} True\n"
    with pytest.raises(ascend.AscendError, match="format that does not fit"):
        ascend.run(*printing("{} {} {} {}"))


def product(left, right, vector_bits):
    [call] = ascend.record(as_kernel(lambda x, y: x @ y), left, right)
    [result] = launch(call.program, call.operands, vector_bits=vector_bits)
    return result


ZEROS = {
    "below": np.triu,
    "above": np.tril,
    "off a band": lambda x: np.triu(np.tril(x, 9), -9),
    "everywhere": np.zeros_like,
}


@pytest.mark.parametrize("vector_bits", [128, 256, 512])
@pytest.mark.parametrize("zeros", ZEROS)
def test_skipping_a_factors_zeros_changes_no_product(zeros, vector_bits):
    random = np.random.default_rng(0)
    left = np.float32(random.integers(1, 9, (44, 61)))
    right = np.float32(random.integers(1, 9, (61, 83)))
    left, right = ZEROS[zeros](left), np.triu(right)
    np.testing.assert_array_equal(product(left, right, vector_bits), left @ right)

    left[3, 60] = np.nan
    right[0, 70] = np.inf
    with np.errstate(invalid="ignore"):
        expected = (left[:, :, None] * right).sum(axis=1)
    np.testing.assert_array_equal(product(left, right, vector_bits), expected)
