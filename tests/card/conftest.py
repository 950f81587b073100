"""The `stand_in` fixture: a CANN installation and eight cards, played by tests/stand_in.

It sets ASCEND_HOME_PATH, for this process and its children, so the product finds it unaided. A test
that takes it is marked `slow`, and skips without ACL_INCLUDE. control.py has the details:

    stand_in.configure(devices=0)                   # or soc=, cube_cores=, memory_bytes=, ...
    stand_in.configure(host_tensors=True)           # PyTorch's CPU tensors pass as a card's
    stand_in.fail("aclrtMalloc", 207001, after=2)   # any ACL or HCCL function; also stall
    stand_in.fault("matmul", 507035)                # also hang, corrupt and crash
    stand_in.break_compiler("no space left")
    stand_in.use_clock("changed.toml", noise=0.01)  # event times follow the timing model
    before = stand_in.counters()
    assert (stand_in.counters() - before).allocations == 0
    subprocess.run(command, env=stand_in.environment)
    [child] = stand_in.child_counters()

A misuse, such as a use after free, fails the test even if its code was ignored, unless the test
calls `take_misuses`. Between tests the settings, faults and counters are reset, but memory and
streams stay, so that a fixture may hold a model: such a fixture takes `module_stand_in`.
`stand_in.restart()` frees those too. Outside pytest, run `python -m tests.stand_in COMMAND...`.
"""

import os
from pathlib import Path

import pytest

from ascend_xla_backend.runtime.acl import card
from tests.stand_in import StandIn
from tests.stand_in.installation import install


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "module_stand_in" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def stand_in_home(request):
    """The stand-in's folder. Workers and later runs share it, until its sources change."""
    if not os.environ.get("ACL_INCLUDE"):
        pytest.skip("ACL_INCLUDE does not name Huawei's ACL and HCCL headers")
    return install(Path(os.environ["ACL_INCLUDE"]), request.config.cache.mkdir("stand_in"))


@pytest.fixture(scope="module")
def module_stand_in(stand_in_home):
    """To each module, both the stand-in and the runtime look as they do in a new process."""
    with StandIn(stand_in_home) as stand_in, pytest.MonkeyPatch.context() as patch:
        stand_in.restart()
        patch.setattr(card, "_PROCESS", card._Process())
        yield stand_in
        card.close_card()


@pytest.fixture
def stand_in(module_stand_in):
    module_stand_in.reset()
    yield module_stand_in
    misuses = module_stand_in.take_misuses()
    module_stand_in.reset()
    assert not misuses, "\n".join(misuses)
