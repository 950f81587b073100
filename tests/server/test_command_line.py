"""The command line of `vllm serve`."""

import shlex
import sys
from types import SimpleNamespace

import pytest
from serving_client import running_server

from ling_jax import SamplingParams
from ling_jax.chat.registry import TOOL_CALL_PARSERS
from ling_jax.checkpoint.location import DEMO_FOLDER
from ling_jax.cli import app, serve
from ling_jax.llm.prompts import Conversation
from ling_jax.server import service
from ling_jax.server.request import with_template_kwargs
from sharding import Layout, parse_layout
from tests.server.conftest import Api
from tests.support import user

# The settings of Huawei's recipe for Ling-3.0-flash, and then the flags on the model's card.
RECIPE = """{model} --served-model-name demo --trust-remote-code --tensor-parallel-size 8
    --data-parallel-size 1 --enable-expert-parallel --max-model-len 131072 --max-num-seqs 32
    --max-num-batched-tokens 65536 --block-size 128 --gpu-memory-utilization 0.85
    --mamba_cache_dtype float32 --chat-template {model}/chat_template.jinja
    --compilation-config '{{"cudagraph_mode": "FULL_DECODE_ONLY"}}'
    --speculative-config '{{"method": "mtp", "num_speculative_tokens": 1}}'
    --enable-auto-tool-choice --tool-call-parser ling3 --reasoning-parser ling3"""


@pytest.fixture
def start(monkeypatch, capsys, tmp_path):
    """Runs `ling-jax serve` up to where the model would load, and returns what it was given."""
    monkeypatch.chdir(tmp_path)

    def start(line):
        found = SimpleNamespace()

        def load(model, backend, dtype, layout, **options):
            vars(found).update(options, model=model, dtype=dtype, layout=parse_layout(layout))
            return SimpleNamespace(_engine=None, _request_builder=None)

        def stop(llm, settings, assets):
            vars(found).update(settings=settings, assets=assets)
            sys.exit(0)

        monkeypatch.setattr(serve, "LLM", load)
        monkeypatch.setattr(service, "Service", stop)
        monkeypatch.setattr(sys, "argv", ["ling-jax", "serve", "--port=0", *shlex.split(line)])
        with pytest.raises(SystemExit) as ending:
            app.main()
        vars(found).update(error=ending.value.code, notes=capsys.readouterr().err)
        return found

    return start


def test_the_vendors_flags_are_honoured_or_said_to_be_ignored(start):
    found = start(RECIPE.format(model="demo"))
    assert (found.error, found.model, found.layout) == (0, None, Layout(tp=8, ep=8))
    assert (found.drafts, found.max_num_seqs, found.max_model_len) == (1, 32, 8192)
    for flag in ("--trust-remote-code", "--block-size", "--mamba-cache-dtype", "--gpu-memory"):
        assert f"Ignoring {flag}" in found.notes
    assert "context of 8,192" in found.notes


@pytest.mark.slow
def test_the_vendors_launch_line_serves_the_demo():
    with running_server(*shlex.split(RECIPE.format(model=shlex.quote(str(DEMO_FOLDER))))) as server:
        reply = Api(server.url).chat(user("What is 12 + 30?"))
    assert reply.choices[0].message.content == "12 + 30 = 42"


def test_vllms_other_spellings(start):
    found = start(
        "demo --served_model_name a b --api-key=k_1 k_2 -pp 2 -tp 2 --max_model_len 4K -O3 "
        "--dtype auto --no-enable_prefix_caching --no-enforce-eager -cc.mode=3 "
        "--speculative-config.method mtp --speculative-config.num_speculative_tokens 2"
    )
    assert (found.settings.model_names, found.settings.api_keys) == (("a", "b"), ("k_1", "k_2"))
    assert (found.layout, found.max_model_len, found.drafts) == (Layout(pp=2, tp=2), 4096, 2)
    assert (found.dtype, found.prefix_caching) == ("bfloat16", False)


def test_vllms_variable_for_the_key_guards_the_server_too(start, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "k")
    assert start("").settings.api_keys == ("k",)


def test_a_config_file_gives_options_that_the_command_line_overrides(start, tmp_path):
    text = """model: never/read
        max_num_seqs: 3
        tensor-parallel-size: 2
        enable-prefix-caching: false
        trust-remote-code: true
        served-model-name: [a, b]
        hf-overrides: {rope_scaling: {rope_type: yarn, factor: 2}}
        max-model-len: auto"""
    (tmp_path / "c.yaml").write_text("\r\n".join(map(str.strip, text.split("\n"))), "utf-8-sig")
    found = start("demo -tp 4 --config c.yaml")
    assert (found.model, found.layout, found.max_num_seqs) == (None, Layout(tp=4), 3)
    assert (found.settings.model_names, found.prefix_caching) == (("a", "b"), False)
    assert found.max_model_len == 2 * 8192 and "--trust-remote-code" in found.notes


def test_the_template_the_parsers_and_the_sampling_can_be_replaced(start, tmp_path):
    (tmp_path / "t.jinja").write_text("<{{ messages[0].content }}>")
    for template in ("t.jinja", "'<{{ messages[0].content }}>'"):
        assert start(f"--chat-template {template}").assets.template.render(user("Hi")) == "<Hi>"
    assets = start(
        "--tool-call-parser hermes --generation-config vllm --override-generation-config.top_p 0.5"
    ).assets
    assert assets.chat_format.tool_syntax is TOOL_CALL_PARSERS["hermes"]
    assert assets.sampling == SamplingParams(temperature=1, top_p=0.5, top_k=0)


def test_a_request_overrides_the_default_template_variables():
    def merged(**options):
        chat = Conversation(user("Hi"), **options)
        return with_template_kwargs(chat, {"enable_thinking": False, "style": "plain"})

    assert (merged().enable_thinking, merged().chat_template_kwargs["style"]) == (False, "plain")
    assert merged(chat_template_kwargs={"thinking": True}).enable_thinking is True
    assert merged(reasoning_effort="low").enable_thinking is not False


@pytest.mark.parametrize(
    ("line", "config", "message"),
    [
        ("--kv-cache-dtype fp8", "", "--kv-cache-dtype 'fp8' is not supported"),
        ("--mamba_cache_dtype bfloat16", "", "always float32"),
        ("--enable-lora", "", "adapters are not loaded"),
        ("--ssl-keyfile key.pem", "", "plain HTTP"),
        ("-q fp8", "", "is not quantised"),
        ("--hf-overrides.num_experts 2", "", "only rope_scaling"),
        ("--tool-call-parser pythonic", "", "Give one of hermes"),
        ("--reasoning-parser kimi_k3", "", "cannot read this model's replies"),
        ("--chat-template absent.jinja", "", "Cannot read absent.jinja"),
        ("--block-size", "", "needs a value"),
        ("a --model b", "", "given twice"),
        ("--config c.yaml", "max-num-sqs: 1", "'max-num-sqs' is not an option"),
        ("--config c.yaml", "a: [", "not valid YAML"),
        ("--config c.yaml", "a: !!python/name:os.getcwd", "not valid YAML"),
        ("--config c.yaml", "warm-up: 3", "Give true or false"),
    ],
)
def test_a_flag_that_would_change_results_is_refused(start, tmp_path, line, config, message):
    (tmp_path / "c.yaml").write_text(config)
    assert message in start(line).error
