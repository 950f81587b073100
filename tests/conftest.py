import gc
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ["ASCEND_VERIFY_IR"] = "1"  # check the kernel compiler's IR after every pass
jax.config.update("jax_num_cpu_devices", 8)  # for layouts; it is too late once a test has run
# Compiling is most of the tests' time. The variables reach the processes that they start.
gc.set_threshold(50_000)  # as the commands do
for option, value in (
    ("jax_disable_most_optimizations", True),
    ("jax_persistent_cache_min_compile_time_secs", 0.2),
):
    jax.config.update(option, value)
    os.environ[option.upper()] = str(value)


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """One compile cache for the whole run and its workers, and none of the user's schedules."""
    base = tmp_path_factory.getbasetemp()
    root = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(root / "cache"))
        patch.setenv("ASCEND_SCHEDULES", str(base / "schedules.json"))
        yield


@pytest.fixture(params=["portable", "avx2", "avx512", "avx512_vnni", "avx512_bf16"])
def instruction_set(request):
    """Runs a test on each of the cpu backend's instruction sets."""
    from ling_jax.kernels.library import choose_instruction_set, instruction_sets

    if request.param not in instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LING_CPU_ISA", request.param)
        yield choose_instruction_set()
    choose_instruction_set()
