"""The vllm-ascend plug-in, installed with pip, on CPU tensors through the stand-in."""

import importlib
import os
import subprocess
import sys
from itertools import accumulate, pairwise
from types import SimpleNamespace

import pytest

from ling_jax.cli.vllm_plugin import vllm_plugin
from tests.card.staging import Staging

torch = pytest.importorskip("torch", reason="PyTorch is not installed: see the `torch` extra")
pytestmark = pytest.mark.slow

HEADS = 2
WIDTH = 128
STATE = HEADS, WIDTH, WIDTH
BOUNDED = {"safe_gate": True, "lower_bound": -5.0}
PREFILL = {"output_final_state": True, "use_qk_l2norm_in_kernel": True, **BOUNDED}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The folder in which pip has installed the plug-in."""
    folder = tmp_path_factory.mktemp("plug_in")
    vllm_plugin(folder / "out", heads=HEADS)
    options = "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"
    command = sys.executable, "-m", "pip", "install", *options, "--target", folder / "site"
    subprocess.run([*command, folder / "out"], check=True)
    return folder / "site"


@pytest.fixture(scope="module")
def installed(site, module_stand_in):
    staging = Staging(module_stand_in)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.setenv("XDG_CACHE_HOME", str(site.parent))
        package = importlib.import_module("ling_kda")
        patch.setattr(package.launches.ascend_torch, "Npu", lambda: staging)
        yield SimpleNamespace(**vars(package), staging=staging)


@pytest.fixture
def kda(installed, stand_in):
    stand_in.configure(short_arrays=True)
    torch.manual_seed(0)
    return installed


def tokens(count, batch=1, lowest=-5.0):
    """Returns q, k, v, g and beta. Half of the channels hardly decay, and some reach the bound."""
    shape = batch, count, HEADS, WIDTH
    q, k, v = ((3 * torch.randn(shape)).bfloat16() for _ in range(3))
    g = lowest * torch.sigmoid(8 * torch.randn(shape) + 4)
    g[..., ::2] *= 1e-3
    return {"q": q, "k": k, "v": v, "g": g, "beta": torch.rand(shape[:3])}


def starts(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def recurrence(inputs, span, state, scale=WIDTH**-0.5, normalise=True):
    """Returns a sequence's outputs, and its states [heads, value, key] from the first on."""
    q, k, v, g, beta = (x.flatten(0, 1)[slice(*span)].double() for x in inputs.values())
    if normalise:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    outputs, states = torch.empty_like(v), [state.double()]
    for t in range(len(v)):
        decayed = states[-1] * g[t].exp()[:, None, :]
        error = v[t] - torch.einsum("hvk,hk->hv", decayed, k[t])
        states.append(decayed + torch.einsum("h,hv,hk->hvk", beta[t], error, k[t]))
        outputs[t] = scale * torch.einsum("hvk,hk->hv", states[-1], q[t])
    return outputs, states


def assert_near(actual, expected, tolerance):
    """Holds each row to the tolerance, so that one wrong token cannot hide among many."""
    assert actual.shape == expected.shape
    errors = (actual.double() - expected).flatten(1).norm(dim=1)
    assert (errors <= tolerance * expected.flatten(1).norm(dim=1)).all()


def assert_prefilled(results, inputs, lengths, initial, **options):
    output, final = results
    assert (output.dtype, final.dtype) == (torch.bfloat16, torch.float32)
    for n, span in enumerate(pairwise(starts(lengths).tolist())):
        outputs, states = recurrence(inputs, span, initial[n], **options)
        assert_near(output.flatten(0, 1)[slice(*span)], outputs, 0.015)
        assert_near(final[n], states[-1], 0.01)


@pytest.mark.parametrize("lengths", [[1], [128], [70, 1, 0, 1, 131, 64, 3], [1] * 19 + [65, 0]])
def test_packed_prefill_equals_the_recurrence(kda, lengths):
    inputs, initial = tokens(sum(lengths)), torch.randn(len(lengths), *STATE)
    kept = initial.clone()
    results = kda.chunk_kda(**inputs, initial_state=initial, cu_seqlens=starts(lengths), **PREFILL)
    assert_prefilled(results, inputs, lengths, kept)
    assert torch.equal(initial, kept)


def test_prefill_takes_a_dense_batch_of_strided_and_normalised_tensors(kda):
    inputs = tokens(70, batch=2)
    for name in "qk":
        unit = torch.nn.functional.normalize(inputs[name].float(), dim=-1).bfloat16() / 2
        inputs[name] = unit.transpose(1, 3).contiguous().transpose(1, 3)
    results = kda.chunk_kda(**inputs, scale=0.5, output_final_state=True, **BOUNDED)
    zeros = torch.zeros(2, *STATE)
    assert_prefilled(results, inputs, [70, 70], zeros, scale=0.5, normalise=False)


def test_a_prompt_in_two_chunks_and_then_decoded_is_one_recurrence(kda):
    inputs, pool = tokens(133), torch.randn(3, *STATE)
    expected, states = recurrence(inputs, (0, 133), pool[2])
    outputs = []
    for start, end in pairwise([0, 37, 130, 131, 132, 133]):
        piece = {name: x[:, start:end] for name, x in inputs.items()}
        piece["cu_seqlens"] = starts([end - start])
        if end - start > 1:
            output, pool[2:] = kda.chunk_kda(**piece, initial_state=pool[2:], **PREFILL)
        else:
            slot = torch.tensor([2], dtype=torch.int32)
            output, _ = kda.fused_recurrent_kda(**piece, initial_state=pool, ssm_state_indices=slot)
        outputs.append(output[0])
    assert_near(torch.cat(outputs), expected, 0.015)
    assert_near(pool[2], states[-1], 0.01)


@pytest.mark.parametrize(
    ("lengths", "indices", "accepted"),
    [
        ([1, 1, 1, 0, 1, 1], [12, 0, 3, 5, -1, 1, 7], None),  # with padding of every kind
        ([4, 4, 4], [[1, 2, 3, 4], [8, 7, 6, 5], [12, 9, 11, 10]], [1, 4, 2]),
        ([2, 3, 3, 1], [[1, 2, 3], [0, 0, 0], [4, 0, 6], [7, 8, 9]], [3, 1, 3, 2]),
    ],
    ids=["decode", "drafts", "ragged drafts"],
)
def test_decode_equals_the_recurrence_in_a_pool_of_padded_pages(kda, lengths, indices, accepted):
    inputs, indices = tokens(sum(lengths), lowest=-30.0), torch.tensor(indices)
    pages = torch.randn(13, 24 + HEADS * WIDTH**2)
    expected_pages = pages.double()
    pool, expected_pool = (x[:, 24:].unflatten(1, STATE) for x in (pages, expected_pages))
    expected = torch.zeros(inputs["v"].shape[1:], dtype=torch.float64)
    is_written = torch.zeros(pages.shape, dtype=torch.bool)
    for n, span in enumerate(pairwise(starts(lengths).tolist())):
        slots = indices[n].reshape(-1).tolist()
        if (first := slots[accepted[n] - 1 if accepted else 0]) > 0:
            expected[slice(*span)], states = recurrence(inputs, span, pool[first])
            for slot, state in zip(slots, states[1:], strict=False):
                if slot > 0:
                    expected_pool[slot], is_written[slot, 24:] = state, True

    output, returned = kda.fused_recurrent_kda(
        **inputs,
        initial_state=pool,
        cu_seqlens=starts(lengths),
        ssm_state_indices=indices,
        num_accepted_tokens=accepted and torch.tensor(accepted, dtype=torch.int32),
        **BOUNDED,
    )
    assert returned is pool
    assert_near(output[0], expected, 0.003)
    assert_near(pages, expected_pages, 1e-5)
    assert torch.equal(pages[~is_written].double(), expected_pages[~is_written])


def test_wild_tables_keep_the_kernels_inside_the_callers_tensors(kda):
    inputs, pool = tokens(5), torch.randn(4, *STATE)
    inputs["cu_seqlens"] = torch.tensor([-3, 2, 900, 4000], dtype=torch.int32)
    kda.chunk_kda(**inputs, **PREFILL)
    kept = pool.clone()
    tables = {
        "ssm_state_indices": [[1, 4], [2**31 - 1, 2], [3, 3]],
        "num_accepted_tokens": [0, 9, 1],
    }
    tables = {name: torch.tensor(x, dtype=torch.int32) for name, x in tables.items()}
    kda.fused_recurrent_kda(**inputs, initial_state=pool, **tables)
    assert (pool == kept).flatten(1).all(1).tolist() == [True, False, False, True]


class Watching(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.names.add(function.__name__)
        return function(*arguments, **keywords or {})


def test_a_call_of_a_new_length_reads_uploads_and_copies_nothing(kda, stand_in):
    pool = torch.randn(4, *STATE)
    for count in (1, 3):
        inputs = tokens(count) | {"cu_seqlens": starts([1] * count)}
        slots, initial = torch.arange(1, count + 1, dtype=torch.int32), pool[:count]
        before = stand_in.counters()
        with Watching() as watching:
            kda.chunk_kda(**inputs, initial_state=initial, **PREFILL)
            kda.fused_recurrent_kda(**inputs, initial_state=pool, ssm_state_indices=slots)
    assert "empty" in watching.names
    assert not watching.names & {"item", "tolist", "cpu", "__bool__", "tensor", "arange", "zeros"}
    for addresses in kda.staging.launches[-2:]:
        assert {x.data_ptr() for x in (*inputs.values(), pool)} <= set(addresses)
    assert (stand_in.counters() - before).launches == 3


def test_what_the_kernels_would_get_wrong_is_declined_before_any_launch(kda):
    inputs, pool = tokens(2), torch.randn(3, *STATE)
    decode = {"initial_state": pool, "ssm_state_indices": torch.tensor([1])}
    launches = len(kda.staging.launches)
    for reason, changes in [
        ("do not promise", {"safe_gate": False}),
        ("do not promise", {"lower_bound": None}),
        ("do not promise", {"lower_bound": -6}),
        ("not all bfloat16", {"v": inputs["v"].half()}),
        ("is for 2 heads", {name: x[:, :, :1] for name, x in inputs.items()}),
        ("one value for each head", {"beta": inputs["g"]}),
        ("initial_state is not", {"initial_state": pool}),
        ("cu_seqlens is not", {"cu_seqlens": [0, 2]}),
        ("1 to 1024 sequences", {"cu_seqlens": starts([0] * 1025)}),
        ("`checkpoint_state`", {"checkpoint_state": pool}),
    ]:
        with pytest.raises(kda.Unserved, match=reason):
            kda.chunk_kda(**inputs | PREFILL | changes)
    for reason, changes in [
        ("`compute_gate`", {"compute_gate": True}),
        ("inplace_final_state", {"inplace_final_state": False}),
        ("lacks", {"ssm_state_indices": None}),
        ("not float32", {"initial_state": pool.bfloat16()}),
        ("not dense", {"initial_state": pool.mT}),
        ("for each sequence", {"cu_seqlens": starts([1, 1])}),
        ("1 to 32 columns", {"ssm_state_indices": torch.ones(1, 33, dtype=torch.int32)}),
    ]:
        with pytest.raises(kda.Unserved, match=reason):
            kda.fused_recurrent_kda(**inputs | decode | changes)
    assert len(kda.staging.launches) == launches


NAMES = "chunk_kda", "fused_recurrent_kda", "fused_recurrent_kda_fwd"
DEFINITIONS = "vllm.third_party.flash_linear_attention.ops.kda"
UPSTREAM = "vllm.model_executor.models.bailing_moe_v3"
RECIPE = "vllm_ascend.ops.bailing_moe_v3_kda"
MOCKS = {
    DEFINITIONS: f"{' = '.join(NAMES)} = lambda **_: 'upstream'",
    UPSTREAM: f"from {DEFINITIONS} import {', '.join(NAMES)}",
    RECIPE: "chunk_kda = fused_recurrent_kda = lambda **_: 'recipe'",
}
# As a worker starts: the plug-ins load, and only then does vllm-ascend override vLLM's functions.
WORKER = f"""
import sys
from importlib.metadata import entry_points
import torch
import {RECIPE} as recipe
for _ in range(2):
    for plug_in in entry_points(group="vllm.general_plugins"):
        plug_in.load()()
assert not {{"vllm", "jax", "ling_jax", "ascend_xla_backend"}} & set(sys.modules)
import {UPSTREAM} as layer
import {DEFINITIONS} as definitions
definitions.chunk_kda = lambda **_: "ascend"

for length in (1, 2):
    x = torch.zeros(1, length, {HEADS}, {WIDTH}, dtype=torch.bfloat16)
    inputs = dict(q=x, k=x, v=x, g=x, beta=x[..., 0])
    print(layer.chunk_kda(**inputs), layer.chunk_kda(**inputs, lower_bound=-5))
    print(recipe.chunk_kda(**inputs), recipe.fused_recurrent_kda(**inputs))
"""


@pytest.fixture
def mock_vllm(tmp_path):
    for name, text in MOCKS.items():
        path = tmp_path.joinpath(*name.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path


def test_the_entry_point_hooks_both_stacks_and_logs_each_reason_once(site, mock_vllm):
    paths = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "ASCEND_HOME_PATH": str(mock_vllm)}
    command = sys.executable, "-c", WORKER
    run = subprocess.run(command, cwd=mock_vllm, env=environment, capture_output=True, text=True)
    assert run.stdout.split() == ["ascend", "ascend", "recipe", "recipe"] * 2, run.stderr
    logged = [line for line in run.stderr.splitlines() if line.startswith("ling_kda")]
    reasons = "do not promise", "set ASCEND_HOME_PATH", "lacks beta"
    assert [reason in line for reason, line in zip(reasons, logged, strict=True)] == [True] * 3


def test_the_hooked_layer_verifies_drafts_on_the_kernels(kda, mock_vllm, monkeypatch):
    monkeypatch.syspath_prepend(mock_vllm)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    importlib.import_module("ling_kda.hooks").register()
    inputs, pool = tokens(2), torch.randn(3, *STATE)
    expected, states = recurrence(inputs, (0, 2), pool[2], scale=0.25)
    output, _ = importlib.import_module(UPSTREAM).fused_recurrent_kda_fwd(
        **inputs,
        scale=0.25,
        initial_state=pool,
        cu_seqlens=starts([2]),
        ssm_state_indices=torch.tensor([[1, 2]]),
        num_accepted_tokens=torch.tensor([2]),
        use_qk_l2norm_in_kernel=True,
    )
    assert_near(output[0], expected, 0.003)
    assert_near(pool[1:], torch.stack(states[1:]), 1e-5)
