"""No Program changes unnoticed. The random kernels are compared where they are run."""

import pytest

from tests.backend import baseline

pytestmark = pytest.mark.skipif(
    not baseline.is_comparable(), reason="the Programs were recorded with another version of JAX"
)
QUICK = ["kernel/kda_chunked.bfloat16", "kernel/matmul.float32", "tiled/layer", "tiled/decay"]
OTHERS = [x for x in baseline.recorded()["programs"] if x not in QUICK and "random/" not in x]


@pytest.mark.parametrize("name", QUICK + [pytest.param(x, marks=pytest.mark.slow) for x in OTHERS])
def test_the_program_is_the_recorded_one(name):
    assert baseline.digest_of(baseline.cases()[name]()) == baseline.recorded()["programs"][name]
