"""The int4 quantiser's choice of scales."""

import jax.numpy as jnp
import numpy as np

from ling_jax.kernels.library import choose_instruction_set, quantise
from ling_jax.kernels.weight import Weight

VALUES = np.random.default_rng(0).standard_t(8, (16384, 32)).astype(np.float32)


def test_the_search_errs_less_than_a_scale_taken_from_the_extreme_value():
    data, scales = quantise(VALUES, "int4")
    searched = Weight(jnp.asarray(data), jnp.asarray(scales), "int4", block=(1, 32)).dequantised()
    scale = np.take_along_axis(VALUES, abs(VALUES).argmax(1)[:, None], 1) / -8
    plain = np.rint(VALUES / scale).clip(-8, 7) * scale
    assert np.mean((searched - VALUES) ** 2) < 0.95 * np.mean((plain - VALUES) ** 2)


def test_every_instruction_set_chooses_the_same_scales(instruction_set, monkeypatch):
    values = np.float32(VALUES * np.logspace(-40, 37, len(VALUES))[:, None])
    actual = quantise(values, "int4")
    monkeypatch.setenv("LING_CPU_ISA", "portable")
    choose_instruction_set()
    assert [x.tobytes() for x in actual] == [x.tobytes() for x in quantise(values, "int4")]


def test_a_groups_scale_does_not_depend_on_its_neighbours(instruction_set):
    values = VALUES[:37].copy()
    values[3], values[5, 7], values[6, 0] = 0, np.nan, np.inf
    together = quantise(values, "int4")[1]
    alone = np.concatenate([quantise(group[None], "int4")[1] for group in values])
    assert together.tobytes() == alone.tobytes()
    assert together[3] == 0
    assert not np.isfinite(together[5:7].astype(np.float32)).any()
