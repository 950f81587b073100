"""The PyTorch wrapper that every export holds, on CPU tensors through the stand-in."""

import ctypes
import os
import re
import runpy
import subprocess
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import pytest

import ascend_xla_backend as ascend
from tests.card.staging import Staging
from tests.operators.conftest import build  # noqa: F401
from tests.operators.support import write_request
from tests.stand_in.raw import Card

torch = pytest.importorskip("torch", reason="PyTorch is not installed: see the `torch` extra")
pytestmark = pytest.mark.slow


def wrapper_in(folder, npu=None):
    """Runs the folder's own copy of the wrapper, with `npu` for torch_npu if that is given."""
    names = runpy.run_path(str(folder / "ascend_torch.py"))
    if npu:
        names["load"].__globals__["Npu"] = lambda: npu
    return SimpleNamespace(**names)


@pytest.fixture(scope="module")
def exported(tmp_path_factory, module_stand_in):
    """A built library whose function updates an argument, takes a mask and has two results."""

    def add(total, x, mask):
        return total.at[1].add(x[1]), jnp.where(mask, x * 2, 0)

    x = jnp.zeros((4, 8))
    executable = ascend.jit(add, donate_argnums=0).compile(x, x, x > 0)
    folder = ascend.export(executable, tmp_path_factory.mktemp("add"))
    subprocess.run(["make", "--silent", "-C", folder, "library"], check=True)
    return folder


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/ling-jax/torch"


def test_an_operators_package_runs_from_torch_and_is_built_once(build, stand_in, cache):  # noqa: F811
    write_request("y = jnp.tanh(x @ x.T)", "return y @ (x - x.mean(0))", shape=(16, 32))
    assert build().status == "passed"
    wrapper = wrapper_in(Path("out/package/library"), Staging(stand_in))
    x = torch.rand(16, 32, generator=torch.Generator().manual_seed(0)) - 0.5
    expected = torch.tanh(x @ x.T) @ (x - x.mean(0))
    torch.testing.assert_close(wrapper.load()["f"](x), expected, rtol=1e-4, atol=1e-4)

    stand_in.break_compiler("the disk is full")
    assert list(wrapper.load().functions) == ["f"]
    [library] = cache.glob("*.so")
    library.unlink()
    with pytest.raises(wrapper.LibraryError, match=r"(?s)did not build.*the disk is full"):
        wrapper.load()
    assert [path.suffix for path in cache.iterdir()] == [".lock"]
    assert len(build().unchanged) == 7


def test_arguments_are_checked_and_a_donated_one_is_updated(exported, stand_in):
    wrapper = wrapper_in(exported, Staging(stand_in))
    add = wrapper.load()["add"]
    total, x = torch.ones(4, 8), torch.arange(32.0).reshape(4, 8)
    mask = x > 9
    for error, message, arguments in [
        (TypeError, "takes 3 tensors", (total, x)),
        (TypeError, "1 of add is not a tensor", (total, x.numpy(), mask)),
        (ValueError, r"float16\[4, 8\], but .* torch.float32\[4, 8\]", (total, x.half(), mask)),
        (ValueError, r"float32\[2, 8\], but", (total, x[:2], mask)),
        (ValueError, "not dense", (total, torch.ones(8, 4).T, mask)),
        (ValueError, "is on meta", (total, x.to("meta"), mask)),
    ]:
        with pytest.raises(error, match=message):
            add(*arguments)
    with pytest.raises(ValueError, match=r"float32\[5, 8\], but"):
        add.launch_within(total, x, mask, torch.ones(5, 8))

    updated, doubled = add(total, x, mask)
    assert updated is total
    assert torch.equal(total[1], 1 + x[1]) and (total[[0, 2, 3]] == 1).all()
    assert torch.equal(doubled, 2 * x * mask)
    stand_in.fail("aclrtGetHardwareSyncAddr", 207000)
    with pytest.raises(wrapper.LaunchError, match="207000: aclrtGetHardwareSyncAddr"):
        add(total, x, mask)


def test_a_call_is_queued_on_torchs_stream_and_never_waits(exported, stand_in, monkeypatch):
    stand_in.configure(host_tensors=True)
    stream = SimpleNamespace(_as_parameter_=ctypes.c_void_p(Card(stand_in).stream))
    npu = SimpleNamespace(device=nullcontext, current_stream=lambda: stream)
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    monkeypatch.setattr(torch.ops.npu, "get_npu_format", lambda _: 2, raising=False)
    library = wrapper_in(exported).load()
    monkeypatch.setattr(library.npu, "check", lambda *_: None)
    x = torch.ones(4, 8)
    before = stand_in.counters()
    _, doubled = library["add"](x.clone(), x, x > 0)
    assert torch.equal(doubled, 2 * x)
    assert set((stand_in.counters() - before).calls) == {"aclrtGetHardwareSyncAddr", "LAUNCH"}
    assert library.prepare(x.device) is library.prepare(x.device)

    monkeypatch.setattr(torch.ops.npu, "get_npu_format", lambda _: 29)
    with pytest.raises(ValueError, match="in the ND format"):
        library["add"](x.clone(), x, x > 0)


def test_the_wrong_device_chip_or_version_is_refused(exported, stand_in, monkeypatch):
    wrapper = wrapper_in(exported)
    x = torch.ones(4, 8)
    with pytest.raises(wrapper.LibraryError, match="Move them to an NPU"):
        wrapper.load()["add"](x, x, x > 0)

    def check(name, cores):
        card = SimpleNamespace(name=name, cube_core_num=cores)
        npu = SimpleNamespace(get_device_properties=lambda _: card)
        monkeypatch.setattr(torch, "npu", npu, raising=False)
        wrapper.Npu().check(SimpleNamespace(type="npu"), "910B2", 24)

    check("Ascend910_9382", 24)
    for card in [("Ascend910B3", 20), ("Ascend950PR_9599", 36)]:
        with pytest.raises(wrapper.LibraryError, match=f"is an {card[0]}"):
            check(*card)

    wrapper.load.__globals__["VERSION"] = 2
    with pytest.raises(wrapper.LibraryError, match="has version 1 of the interface"):
        wrapper.load()


def test_the_row_major_formats_are_those_of_acls_headers(exported):
    headers = "".join(
        x.read_text() for x in Path(os.environ["ACL_INCLUDE"]).glob("acl/acl_base*.h")
    )
    formats = {int(n): name for name, n in re.findall(r"ACL_FORMAT_(\w+) = (\d+)", headers)}
    names = [formats[n] for n in wrapper_in(exported)._ROW_MAJOR_FORMATS]
    assert names == ["NCHW", "NHWC", "ND", "NDHWC", "NCDHW", "NC", "NCL"]
