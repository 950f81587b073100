import pytest
from demo_tasks import TOOLS
from eval_demo import accuracy

from ling_jax import SamplingParams, ToolCall
from ling_jax.checkpoint.location import DEMO_FOLDER
from ling_jax.models.registry import read_config
from tests.support import demo, user


def test_it_is_a_small_checkpoint_in_the_real_layout():
    config = read_config(DEMO_FOLDER / "config.json")
    assert sum(path.stat().st_size for path in DEMO_FOLDER.iterdir()) < 8e6
    assert config.mla_layers == (False,) * 5 + (True,)
    assert (config.num_attention_heads, config.num_experts) == (8, 16)
    assert (config.num_nextn_predict_layers, config.context_length) == (1, 8192)


def test_it_adds_with_thinking_on_and_off():
    thought = demo().chat(user("What is 47 + 38?"))
    assert (thought.content, thought.finish_reason) == ("47 + 38 = 85", "stop")
    assert "7+8=15" in thought.reasoning
    direct = demo().chat(user("What is 47 + 38?"), enable_thinking=False)
    assert (direct.reasoning, direct.text) == ("", "47 + 38 = 85")


def test_it_calls_a_tool_then_reports_the_result():
    messages = user("What is the weather in Paris?")
    call = demo().chat(messages, tools=TOOLS)
    assert call.tool_calls == [ToolCall("get_weather", {"city": "Paris"})]
    messages += [call.message, {"role": "tool", "content": "foggy, 11 C"}]
    assert demo().chat(messages, tools=TOOLS).content == "It is foggy, 11 C in Paris."


def test_a_reply_says_when_the_limit_cut_its_thinking_short():
    output = demo().chat(user("What is 47 + 38?"), SamplingParams(max_tokens=4))
    assert output.thinking_cut_short and output.reasoning and not output.content


def test_its_mtp_layer_drafts_the_token_after_next():
    output = demo().chat(user("What is 47 + 38?"))
    ids, count = output.prompt_token_ids + output.token_ids, len(output.token_ids) - 1
    drafts = demo().mtp_logits(ids).argmax(-1)[:-1]
    assert (drafts[-count:] == ids[-count:]).mean() > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("task", ["addition", "tool call", "tool report"])
def test_it_is_right_on_unseen_values_and_as_often_on_ascend(task, thinking):
    on_xla, on_ascend = (accuracy(demo(name), task, thinking, 128) for name in ("xla", "ascend"))
    assert on_xla >= 0.9 and abs(on_ascend - on_xla) <= 0.02
