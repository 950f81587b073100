"""The modelled times of the steps that an engine ran."""

import jax
import numpy as np
import pytest

import ascend_xla_backend as ascend
from ling_jax.engine.modelled import StepLog
from ling_jax.modules.base import Stream
from sharding import Layout, cost


def test_a_log_times_the_calls_of_one_stretch_by_their_own_arguments_and_slowest_replica():
    def step(weights, counts):
        return jax.lax.fori_loop(0, counts[0], lambda _, x: x * x, weights)

    executable = ascend.jit(step).compile(np.zeros((8, 64), "f"), np.zeros(1, np.int32))
    log = StepLog(Layout(dp=2))
    for count in range(12):
        log.add(count, executable, (np.array([count // 2, count], np.int32),))
    each_ms = [ascend.profile(executable, [None, np.int32([n])]).time_us / 1000 for n in range(12)]
    assert log.time_ms(2, 5) == pytest.approx(sum(each_ms[2:5]))
    assert log.time_ms(0, 12) == pytest.approx(sum(each_ms), rel=0.02)  # from four of them
    assert log.time_ms(12, 13) == 0


def test_stages_overlap_until_the_host_waits_and_a_stream_takes_time_to_arrive():
    x = np.zeros((8, 64), "f")
    executable = ascend.jit(lambda x: x * x).compile(x)
    stage_ms = ascend.profile(executable).time_us / 1000
    layout = Layout(pp=2)
    transfer = cost.Collective("permute", ((0, 1),), x.nbytes)
    hand_over_ms = cost.collective_us(transfer, layout.topology) / 1000

    log = StepLog(layout)
    for step, micro_batches in enumerate([1, 3]):
        for _ in range(micro_batches):
            log.add(step, executable, (x,), stage=0)
            log.add(step, executable, (Stream(x),), stage=1)
        log.wait()
    assert log.time_ms(0, 1) == pytest.approx(2 * stage_ms + hand_over_ms)
    assert log.time_ms(1, 2) == pytest.approx(4 * stage_ms + hand_over_ms)
    assert log.time_ms(0, 2) == pytest.approx(6 * stage_ms + 2 * hand_over_ms)
