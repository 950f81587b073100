"""Steps between the samples, under stacks whose constants are made up."""

import pytest

from ling_jax import LingError
from ling_jax.engine.scheduler import Plan, Work
from ling_jax.planner.samples import Grid, Sample, Samples
from ling_jax.planner.stacks import Constants, find_stack
from ling_jax.planner.stages import StageCost, through_pipeline
from ling_jax.planner.step_times import StepTimes
from sharding import find_topology
from sharding.cost import Collective, collective_us

A3 = find_topology("a3")
SUM = Collective("all-reduce", ((0, 1),), 4096)


def prefill_us(tokens, keys):
    return 1000 + 10 * tokens + tokens * keys / 100


def decode_us(rows, keys):
    return 1000 + 10 * rows + rows * keys / 10


def times(stages=1, sent=(), **constants):
    def grid(time_us, sizes, keys):
        def sample(size, length):
            return Sample(
                size, length, [StageCost(time_us(size, length) / stages, 100, sent)] * stages
            )

        by_tokens = [sample(size, keys) for size in sizes]
        return Grid(by_tokens, [by_tokens[-1], sample(sizes[-1], 4 * keys)])

    samples = Samples(grid(prefill_us, (64, 4096), 2048), grid(decode_us, (1, 8, 32), 1000))
    stack = Constants(**constants)
    return StepTimes(samples, stack, A3, A3.mode(stack.collectives))


def step_us(times, *plans):
    return 1e6 * times.step(plans).seconds


def decoding(rows, keys=500):
    return Plan(decode=[Work(None, keys, 1)] * rows)


def test_times_that_are_linear_in_tokens_and_in_keys_are_met_between_the_samples():
    assert step_us(times(), decoding(20, 2500)) == pytest.approx(decode_us(20, 2500))
    chunk = Plan(prefill=[Work(None, 0, 200), Work(None, 3000, 600)])
    keys = (200 * 100 + 600 * 3300) / 800
    assert step_us(times(), chunk) == pytest.approx(prefill_us(800, keys))


def test_replicas_wait_for_the_slowest():
    assert step_us(times(), decoding(2), decoding(9), Plan()) == pytest.approx(decode_us(9, 500))


def test_a_pass_takes_the_longer_of_the_hosts_time_and_the_devices():
    eager = times(step_us=7, sequence_us=3, decode_launch_us=20, decode_factor=0.5)
    assert step_us(eager, decoding(1)) == pytest.approx(7 + 3 + 100 * 20)
    assert step_us(eager, decoding(32, 4000)) == pytest.approx(7 + 96 + decode_us(32, 4000) / 2)


def test_a_mixed_pass_reads_the_weights_once():
    both = Plan(decode=decoding(8).decode, prefill=[Work(None, 0, 100)])
    apart = step_us(times(), both)
    assert apart == pytest.approx(decode_us(8, 500) + prefill_us(100, 50))
    assert step_us(times(mixes_prefill=True), both) == pytest.approx(apart - 1000)


def test_collectives_are_in_the_stacks_mode():
    for mode in ("default", "aiv", "eager"):
        extra = step_us(times(sent=[(SUM, 3)], collectives=mode), decoding(1)) - decode_us(1, 500)
        assert extra == pytest.approx(3 * collective_us(SUM, A3, A3.mode(mode)))


def test_a_pipeline_is_as_slow_as_its_slowest_stage_after_it_has_filled():
    assert through_pipeline([[1, 1, 1]] * 4) == 6
    assert through_pipeline([[1, 5, 2]] * 4) == 1 + 4 * 5 + 2
    step = times(stages=4).step([decoding(32)])
    assert 1e6 * step.seconds == pytest.approx(7 / 4 * decode_us(8, 500))
    assert step.busy_share == pytest.approx(4 / 7)


def test_a_stack_file_reads_as_people_save_it(tmp_path):
    path = tmp_path / "my stack.toml"
    path.write_bytes(b'\xef\xbb\xbfformat = "1"\r\n\r\nstep_us = 250\r\nrollback = "replay"\r\n')
    assert find_stack(str(path)).constants == Constants(step_us=250.0, rollback="replay")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps_us = 1", "unknown key, `steps_us`. Write `step_us`"),
        ("step_us = -1", "`step_us` in .* is -1. Give a number from 0"),
        ("format = 2\nstep_us = 1", "format 1"),
        ("", "sets no constant"),
    ],
)
def test_a_bad_stack_file_is_refused_with_the_reason(tmp_path, text, message):
    (tmp_path / "stack.toml").write_text(text)
    with pytest.raises(LingError, match=message):
        find_stack(str(tmp_path / "stack.toml"))
