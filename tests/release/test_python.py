"""Every name in each `__all__` still takes the calls that it took, and gives what it gave."""

from importlib import import_module

import jax.numpy as jnp
import pytest

import ascend_xla_backend as ascend
from ling_jax import LLM
from sharding import find_topology
from tests.release.compare import python_breaks
from tests.release.describe import describe
from tests.release.support import RELEASE, released

PACKAGES = released("python")


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_keeps_its_names_and_their_signatures(package):
    module = import_module(package)
    assert PACKAGES[package].keys() <= set(module.__all__)
    breaks = [
        f"{name}: {text}"
        for name, old in PACKAGES[package].items()
        for text in python_breaks(old, describe(getattr(module, name)))
    ]
    assert breaks == []


def live_objects():
    """Returns objects whose attributes no class in an `__all__` declares."""
    program = ascend.parse((RELEASE.parent / "program.format1.txt").read_text(encoding="utf-8"))
    profile = ascend.profile(program, [[0, 1, 2, 3]])
    with pytest.raises(ascend.AscendError) as raised:
        ascend.parse("nonsense")
    return {
        "LLM": LLM(RELEASE / "checkpoint", "xla", max_model_len=64),
        "AscendError": raised.value,
        "AscendError.source": raised.value.source,
        "Chip.speeds": program.chip.speeds,
        "Program.operands[0]": program.operands[0],
        "Profile": profile,
        "Profile.critical_path[0]": profile.critical_path[0],
        "Profile.timeline[0]": profile.timeline[0],
        "Tiled": ascend.tile(jnp.exp),
        "Topology.levels[0]": find_topology("a2").levels[0],
    }


def test_objects_keep_their_attributes():
    objects = live_objects()
    gone = [
        f"{owner}.{name}"
        for owner, names in released("attributes").items()
        for name in names
        if not hasattr(objects[owner], name)
    ]
    assert gone == []
