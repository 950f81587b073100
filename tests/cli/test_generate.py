import io
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from demo_tasks import TOOLS

from ling_jax import self_check
from ling_jax.cli import app, generate
from ling_jax.kernels.rows import Rows
from tests.support import demo, small_checkpoint, user


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs `ling-jax generate` in this process. The demo model is loaded only once."""
    load = generate.LLM
    monkeypatch.setattr(
        generate,
        "LLM",
        lambda model, *args, **options: load(model, *args, **options) if model else demo(),
    )

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["ling-jax", "generate", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with pytest.raises(SystemExit) as ending:
            app.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(out=out, err=err, error=ending.value.code)

    return run


def test_the_readme_command_answers_on_the_emulated_ascend_and_caches_its_compiling(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = [sys.executable, "-m", "ling_jax.generate", "--backend", "ascend", "What is 12 + 30?"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == "12 + 30 = 42\n"
    for pattern in (
        "demo model, not Ling-3.0",
        "--model inclusionAI/Ling-3.0-tiny",
        r"Thinking: Ones: 2\+0=2",
        r"first token in [\d.]+ s; [\d.]+ tokens/s",
        r"emulated Ascend 910B3: .*kda_chunked x 5, kda_recurrent x \d+, matmul.*mla_prefill",
    ):
        assert re.search(pattern, result.stderr)
    assert list((tmp_path / "ling-jax" / "ascend").glob("*.txt.gz"))


def test_json_gives_the_reply_taken_apart(run, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    result = run("Set a timer for 25 minutes.", "--tools", tmp_path / "tools.json", "--json")
    reply = json.loads(result.out)
    assert reply["tool_calls"] == [{"name": "set_timer", "arguments": {"minutes": 25}}]
    assert (reply["reasoning"], reply["finish_reason"]) == ("I need set_timer.", "stop")


@pytest.mark.slow
def test_standard_input_no_thinking_and_a_stop_string(run):
    result = run("--no-thinking", "--stop", " =", stdin="What is 21 + 34?\r\n")
    assert result.out == "21 + 34\n" and "Thinking" not in result.err


def test_a_raw_prompt_and_its_token_ids_continue_alike(run):
    prompt = demo()._assets.template.render(user("Add 11 and 22."), enable_thinking=False)
    assert run("--raw", prompt).out == "11 + 22 = 33\n"
    ids = run("--token-ids", str(demo().encode(prompt)), "--output-ids").out.split()
    assert list(map(int, ids)) == demo().encode("11 + 22 = 33")


def test_it_says_when_the_limit_cuts_thinking_short(run):
    assert "cut the model's thinking short" in run("What is 21 + 34?", "--max-tokens", 3).err
    assert "--stop applies to the reasoning too" in run("What is 21 + 34?", "--stop", "+").err


@pytest.mark.slow
def test_a_text_file_gives_an_answer_for_each_line_however_it_was_saved(run, tmp_path):
    (tmp_path / "p.txt").write_bytes("\ufeffAdd 10 and 20.\r\n\r\n  \r\nAdd 44 and 19.".encode())
    assert run("--file", tmp_path / "p.txt").out == "10 + 20 = 30\n44 + 19 = 63\n"


def test_json_lines_may_mix_forms_and_set_their_own_options(run, tmp_path):
    lines = [
        "Add 10 and 20.",
        {"id": 7, "prompt": "Add 10 and 21.", "enable_thinking": False, "max_tokens": 2.0, "x": 1},
        {"messages": user("Add 10 and 22.")},
        {"token_ids": demo().encode(user("Add 10 and 23."))},
    ]
    (tmp_path / "p.jsonl").write_text("\n\n".join(map(json.dumps, lines)))
    replies = list(map(json.loads, run("--file", tmp_path / "p.jsonl", "--json").out.splitlines()))
    assert [reply["text"][-2:] for reply in replies] == ["30", "10", "32", "33"]
    assert (replies[1]["id"], replies[1]["finish_reason"]) == (7, "length")


def test_a_chat_keeps_its_history_until_cleared(run):
    turns = "\ufeffAdd 10 and 20.\n\nAdd 10 and 21.\n/clear\nAdd 10 and 22.\n/exit\nAdd 1 and 1.\n"
    replies = list(map(json.loads, run("-i", "--json", stdin=turns).out.splitlines()))
    assert [reply["content"][-2:] for reply in replies] == ["30", "31", "32"]
    first, second, third = (reply["prompt_token_ids"] for reply in replies)
    assert second[: len(first)] == first and len(second) > len(first) == len(third)


def test_a_checkpoint_with_no_tokenizer_works_in_ids_and_says_so(run, tmp_path):
    folder = small_checkpoint(tmp_path / "m")
    assert re.fullmatch(
        r"\d+ \d+\n", run("--model", folder, "--token-ids", "5", "--max-tokens", 2).out
    )
    assert "has no tokenizer.json" in run("--model", folder, "Hello").error


@pytest.mark.slow
def test_the_self_check_passes_the_demos_cache_and_fails_random_weights(run, tmp_path):
    result = run("--self-check")
    assert not result.error and re.search("not judged.*\n.*: pass", result.out)
    result = run("--self-check", "--json", "--model", small_checkpoint(tmp_path / "m", True))
    report = json.loads(result.out)
    assert "self-check failed" in result.error
    assert report["perplexity"] > 400 and report["cache_passed"] and not report["passed"]


@pytest.mark.slow
def test_the_self_check_notices_a_cache_that_forgets(tmp_path, monkeypatch):
    monkeypatch.setattr(Rows, "gather", lambda rows, pool: 0 * pool[rows.slots])
    llm = generate.LLM(small_checkpoint(tmp_path / "m", True), "xla")
    assert not self_check.self_check(llm).cache_passed


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ([" "], "", "prompt is empty"),
        (["Hi", "--top-p", 2], "", "top_p is 2.0"),
        (["Hi", "--raw", "--system", "x"], "", "--raw and --system do not go together"),
        (["--token-ids", "1,x"], "", "Give whole numbers"),
        (["--file", "absent.txt"], "", "Cannot read absent.txt"),
        (["--file", "p.jsonl"], "\n", "has no prompts"),
        (["--file", "p.jsonl"], '"Hi"\n\n{"prompt": }', "p.jsonl:3: invalid JSON"),
        (["--file", "p.jsonl"], '"Hi"\n{"text": "Hi"}', "p.jsonl:2: a line needs exactly one"),
        (["--file", "p.jsonl"], '"Hi"\n{"token_ids": [9999]}', "p.jsonl:2: Token id 9999"),
        (["Hi", "--tools", "p.jsonl"], "[{}]", "Tool 1 has no function `name`"),
    ],
)
def test_bad_input_gets_a_message_and_no_output(
    run, tmp_path, monkeypatch, arguments, content, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.jsonl").write_text(content)
    result = run(*arguments)
    assert message in result.error and not result.out


def test_a_prompt_that_is_too_long_is_refused_before_any_weight_is_read(run, tmp_path):
    folder = small_checkpoint(tmp_path / "model")
    (folder / "model.safetensors").unlink()
    result = run("--model", folder, "--max-model-len", 4, "--token-ids", "1,2,3,4")
    assert re.search(r"needs at least [\d,]+ bytes.*raise max_model_len", result.error)
