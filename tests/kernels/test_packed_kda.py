"""The plug-in's kernels, with their pipes in a random order. tests/card holds their contract."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

import ascend_xla_backend as ascend
from ling_jax import LingError
from ling_jax.cli.vllm_plugin import vllm_plugin
from ling_jax.kernels import KdaSchedule
from ling_jax.kernels.delta_rule.packed.batch import PackedBatch
from ling_jax.kernels.delta_rule.packed.chunked import chunk_kda
from ling_jax.kernels.delta_rule.packed.recurrent import LINE, Slots, recurrent_kda
from ling_jax.planner.inputs import find_deployment
from ling_jax.plug_in.kernels import KdaShape
from sharding import Layout
from tests.kernels.test_kda import by_definition, random_inputs
from tests.support import relative_error


def packed(lengths):
    """Returns a batch, its states [sequences, heads, value, key], and the expected results."""
    *inputs, states = random_inputs(len(lengths), max(lengths))
    outputs, finals = [], []
    for n, length in enumerate(lengths):
        output, final = by_definition(*(x[n : n + 1, :length] for x in inputs), states[n : n + 1])
        outputs.append(output.reshape(length, -1))
        finals.append(final[0].mT)
    is_real = np.arange(max(lengths)) < np.array(lengths)[:, None]
    q, k, v, g, beta = (x[is_real].reshape(sum(lengths), -1) for x in inputs)
    counts = np.int32(len(lengths)), np.int32(sum(lengths)), np.cumsum([0, *lengths], dtype="i4")
    batch = PackedBatch(*counts, np.float32([32**-0.5, 1]), 3 * q, 2 * k, v, g, beta)
    return batch, states.mT, np.concatenate(outputs), np.stack(finals)


def run_checked(function, *arguments):
    step = ascend.jit(function)
    assert ascend.check(step.compile(*arguments), arguments) == []
    with ascend.emulate(shuffle=0):
        return step(*arguments)


def test_packed_chunks_equal_the_recurrence():
    batch, states, expected, finals = packed([33, 1, 14])
    function = partial(chunk_kda, schedule=KdaSchedule("staged", chunk=16, band=4, value_split=2))
    output, final, _ = run_checked(function, batch, np.int32((48 + 3 * 15) // 16), states)
    assert relative_error(output, expected) < 1e-5 and relative_error(final, finals) < 1e-5


def test_a_state_passes_through_shared_and_null_slots():
    batch, states, expected, finals = packed([4, 3])
    pool = np.concatenate([np.full_like(states[:1], np.nan), states])
    layout = np.int32([3, pool[0].size // LINE, 4])
    slots = Slots(layout, np.int32([0, 0, 1, 1, 2, 0, 2, 0]), np.int32([3, 1]))
    output, lines = run_checked(recurrent_kda, batch, slots, jnp.reshape(pool, (-1, LINE)))
    null, *kept = np.reshape(lines, pool.shape)
    assert relative_error(output, expected) < 1e-5 and relative_error(kept, finals) < 1e-5
    assert np.isnan(null).all()


def test_a_models_config_gives_a_ranks_share():
    flash = find_deployment("flash", Layout()).config
    assert KdaShape.of(flash, tp=8) == KdaShape(heads=4, head_dim=128, lower_bound=-5.0)
    with pytest.raises(LingError, match="tp=5 does not divide 32"):
        KdaShape.of(flash, tp=5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 0}, "takes 1 to 128"),
        ({"heads": 4, "tp": 2}, "Give either"),
        ({"heads": 4, "head_dim": 100}, "100 wide"),
        ({"heads": 4, "lower_bound": 5.0}, "must be negative"),
        ({"heads": 4}, "already exists"),
    ],
)
def test_the_command_refuses_bad_options_and_keeps_the_folder(tmp_path, options, message):
    (tmp_path / "mine").touch()
    with pytest.raises(LingError, match=message):
        vllm_plugin(tmp_path, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
