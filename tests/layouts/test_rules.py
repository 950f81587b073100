"""A rule is computed rightly or refused, by either partitioner."""

import json
import re
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from hypothesis import Phase, event, given, settings
from hypothesis import strategies as st

from ling_jax import LLM, LingError
from ling_jax.checkpoint.names import parameters
from sharding import Layout, ShardingError, parse_layout
from sharding.rules import DEFAULT_RULES, DEGREES
from tests.support import DATA, ROOT, small_checkpoint

MESHES = [(1, 1, 2), (1, 1, 4), (2, 1, 2), (1, 2, 2), (2, 2, 2), (2, 1, 4), (2, 1, 1), (1, 1, 3)]
IDS = np.random.default_rng(0).integers(128, size=21).tolist()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    ling = small_checkpoint(tmp_path_factory.mktemp("rules") / "ling", use_qkv_bias=True)
    return {"ling": ling, "llama3": DATA / "llama3", "qwen3_moe": DATA / "qwen3_moe"}


def load(folder, layout):
    return LLM(folder, "xla", "float32", layout, max_model_len=32, max_num_seqs=1, prefill_chunk=32)


def logits(llm):
    """Of a prefill step and then of decode steps."""
    return llm.logits(IDS, decode_from=18)


@cache
def on_one_device(folder):
    return logits(load(folder, None))


@st.composite
def layouts(draw):
    dp, sp, tp = draw(st.sampled_from(MESHES))

    def divisor(number):
        return draw(st.sampled_from([n for n in range(1, number + 1) if number % n == 0]))

    axes, degrees = st.sampled_from(list(DEFAULT_RULES)), st.sampled_from([None, "tp", *DEGREES])
    return Layout(
        dp=dp,
        sp=sp,
        tp=tp,
        ep=divisor(dp * sp * tp),
        cp=divisor(sp * tp) if draw(st.booleans()) else 1,
        exchange=draw(st.sampled_from(["all_gather", "all_to_all"])),
        rules=draw(st.dictionaries(axes, degrees, min_size=1, max_size=3)),
        partitioner=draw(st.sampled_from(["manual", "auto"])),
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "examples"), [("ling", 12), ("llama3", 14), ("qwen3_moe", 14)])
def test_any_rules_give_one_devices_logits_or_a_refusal_that_names_a_rule(name, examples, folders):
    computed = set()

    @settings(max_examples=examples, phases=[Phase.generate])  # each is compiled afresh
    @given(layouts())
    def check(layout):
        try:
            llm = load(folders[name], layout)
        except LingError as refusal:
            event("refused")
            assert re.search(r"cannot be used: .*rules\.\w+=", str(refusal))
        else:
            assert np.abs(logits(llm) - on_one_device(folders[name])).max() < 2e-4
            computed.add(layout.partitioner)

    check()
    assert computed == {"manual", "auto"}


@pytest.mark.parametrize("partitioner", ["manual", "auto"])
@pytest.mark.parametrize("axis", ["heads", "mlp", "vocab"])
@pytest.mark.slow
def test_an_axis_can_be_replicated(axis, partitioner, folders):
    llm = load(folders["ling"], Layout(tp=2, ep=2, rules={axis: None}, partitioner=partitioner))
    held = parameters(llm._model)
    is_whole = {x.array.is_fully_replicated for x in held if axis in x.axes}
    assert is_whole == {True} and not all(x.array.is_fully_replicated for x in held)
    assert np.abs(logits(llm) - on_one_device(folders["ling"])).max() < 2e-4


@pytest.mark.slow
def test_the_auto_partitioner_can_shard_weights_among_replicas(folders):
    llm = load(folders["llama3"], "dp=2,tp=2,rules.embed=dp,partitioner=auto")
    assert llm._model.layers[0].mlp.up_proj.weight[...].addressable_shards[0].data.shape == (32, 24)
    assert np.abs(logits(llm) - on_one_device(folders["llama3"])).max() < 2e-4


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("tp=2,rules.embed=tp", "rules.embed=tp splits an axis"),
        ("dp=2,rules.mlp=dp", "rules.mlp=dp splits weights"),
        ("tp=2,rules.embed=tp,partitioner=auto", "rules.embed=tp.* split one array"),
    ],
)
def test_a_rule_that_cannot_be_computed_is_refused_by_name(layout, message, folders):
    with pytest.raises(LingError, match=message):
        load(folders["ling"], layout)


def test_the_auto_partitioner_is_refused_where_xla_cannot_split_the_kernels(folders):
    with pytest.raises(LingError, match=r"partitioner=auto .* Use the xla backend"):
        LLM(folders["ling"], "cpu", layout="tp=2,partitioner=auto")


@given(layouts())
def test_a_layouts_text_keeps_its_rules_and_its_partitioner(layout):
    assert parse_layout(str(layout)) == layout


@pytest.mark.parametrize("text", ["rules.head=none", "rules.mlp=2", "partitioner=xla"])
def test_a_mistyped_rule_lists_the_choices(text):
    with pytest.raises(ShardingError, match=r"heads, kv_heads|one of dp|manual or auto"):
        parse_layout(text)


@pytest.mark.slow
def test_the_sweep_prints_the_collectives_of_both_partitioners():
    command = [sys.executable, "scripts/sharding_experiments.py", "--model", DATA / "llama3"]
    command += ["--layout", "tp=2", "--rules", "mlp=none", "--collectives", "--json"]
    output = subprocess.run(command, capture_output=True, cwd=ROOT, check=True).stdout
    compiled = json.loads(output)["layouts"]["tp=2,rules.mlp=none"]

    def in_decode(partitioner):
        found = compiled[partitioner]["collectives"]
        return {x["kind"]: x["count"] for x in found if x["step"] == "decode"}

    # The embedding and each layer's attention are summed. The replicated MLPs need nothing.
    assert in_decode("manual") == {"all-reduce": 3, "all-gather": 1}
    assert in_decode("auto")["all-reduce"] >= 3
