"""Which stored schedule a kernel takes."""

import pytest

from ascend_xla_backend.tuning.store import Entry, save
from ling_jax.kernels import tuned
from ling_jax.kernels.attention.schedule import AttentionSchedule
from ling_jax.kernels.dense.schedule import MatmulSchedule


@pytest.fixture
def found(tmp_path, monkeypatch):
    """Stores a schedule at each count of tokens, and gives the count that a shape then finds."""
    monkeypatch.setattr(tuned, "SHIPPED", tmp_path / "shipped.json")
    monkeypatch.setenv("ASCEND_SCHEDULES", str(tmp_path / "own.json"))

    def found(counts, stored, **wanted):
        kind, field = (
            (AttentionSchedule, "pages") if "heads" in stored else (MatmulSchedule, "rows")
        )
        for n in counts:
            save(Entry("k", {"tokens": n, **stored}, "910B3", {field: n}, 1), tuned.SHIPPED)
        schedule = tuned.tuned_schedule(kind, "k", stored | wanted, "ascend")
        return schedule and getattr(schedule, field)

    return found


def test_a_matmul_finds_one_at_every_step_size(found):
    steps = {1: 1, 8: 1, 16: 32, 200: 32, 256: 512, 3000: 4096, 2**20: 4096}
    matrix = {"inputs": 2560, "outputs": 512}
    assert {n: found([1, 32, 512, 4096], matrix, tokens=n) for n in steps} == steps


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ({"tokens": 4096, "outputs": 4096}, 6144),
        ({"tokens": 1024}, None),
        ({"tokens": 6144, "outputs": 512}, None),
        ({"tokens": 6144, "outputs": 65536}, None),
    ],
)
def test_a_matmul_takes_none_that_was_tuned_for_a_far_shape(found, wanted, expected):
    assert found([6144], {"inputs": 6144, "outputs": 6144}, **wanted) == expected


@pytest.mark.parametrize(("tokens", "heads"), [(2, 1), (2**20, 128)])
def test_kda_and_mla_find_one_at_any_size(found, tokens, heads):
    assert found([512], {"heads": 4}, tokens=tokens, heads=heads) == 512
