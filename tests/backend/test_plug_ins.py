import jax
import numpy as np
import pytest

import ascend_xla_backend as ascend
from ascend_xla_backend.chip import find_chip
from tests.backend.support import as_kernel, normal

A, B = normal(100, 300), normal(300, 200, seed=1) / 16


def layer(a, b):
    return jax.nn.softmax(a @ b) * a[:, :200]


def chip_file(tmp_path, text):
    (tmp_path / "mine.toml").write_bytes(("\ufeff" + text).replace("\n", "\r\n").encode())
    return tmp_path / "mine.toml"


def test_a_small_chip_gets_smaller_pieces_and_the_same_numbers(tmp_path):
    sizes = "ub_kib = 16.0\nub_reserved_kib = 8\nl1_kib = 64\nl0a_kib = 32\nl0c_kib = 8\n"
    path = chip_file(tmp_path, f'extends = "910B4"\n{sizes}pipe_flags = 2\ncore_flag_depth = 1\n')
    [program] = ascend.compile(as_kernel(layer), A, B, target=path)
    assert (program.chip.name, program.chip.clock_mhz) == ("mine", 1500)
    assert ascend.check(program) == []
    assert ascend.parse(str(program)).chip == program.chip
    np.testing.assert_allclose(ascend.run(program, A, B, shuffle=0)[0], layer(A, B), atol=1e-5)


def test_what_cannot_be_cut_to_fit_is_an_error_that_lists_the_tiles(tmp_path):
    path = chip_file(tmp_path, "ub_kib = 3\nub_reserved_kib = 0\n")
    with pytest.raises(ascend.AscendError) as caught:
        ascend.compile(as_kernel(lambda a: a.T), A[:8, :8], target=path)
    lines = str(caught.value).splitlines()
    assert lines[0].startswith("test_plug_ins.py:") and "the mine has 3 KiB free" in lines[0]
    assert "float32" in lines[1] and "(line" in lines[1] and lines[-1] == "Try a smaller block."


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ub_kb = 1", "has no `ub_kb`"),
        ("groups = 0", "`groups` is 0; give a whole number from 1"),
        ('groups = "many"', "`groups` is 'many'"),
        ("groups = ", "not valid TOML.*line 1"),
        ('extends = "TPU"', "no chip 'TPU'"),
        ("# nothing yet", "is empty"),
        ('name = "a b"', "cannot be named"),
        ("format = 2", "format 1"),
    ],
)
def test_a_bad_chip_file_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(ascend.AscendError, match=f"mine.toml.*{message}"):
        ascend.compile(as_kernel(layer), A, B, target=chip_file(tmp_path, text + "\n"))


def test_a_chip_can_be_made_without_its_vector_costs_and_estimates():
    chip = find_chip("910B1")
    figures = {k: v for k, v in vars(chip).items() if k not in ("vector_costs", "estimates")}
    assert ascend.Chip(**figures) == chip


def test_a_chips_file_sets_a_vector_operations_cost(tmp_path):
    (tmp_path / "slow.toml").write_text("exp = { cycles = 20 }")

    def time_on(chip):
        [program] = ascend.compile(as_kernel(jax.lax.exp), normal(64, 128), target=chip)
        return ascend.profile(program).time_us

    extra_us = (20 - 2) * (64 * 128 * 4 / 256) / 1800  # for each repeat of 256 bytes
    assert time_on(tmp_path / "slow.toml") - time_on("910B3") == pytest.approx(extra_us, rel=0.05)


def test_a_chip_file_may_have_any_name_and_its_format_in_quotes(tmp_path):
    (path := tmp_path / "my chip (2).toml").write_text('format = "1"\nextends = "910B4"')
    chip = find_chip(path)
    assert (chip.name, chip.base) == ("my_chip__2_", "910B4")
