"""One conversation in each format, through a real model of random weights and the server."""

import json
import shutil
import threading

import openai
import pytest

from ling_jax import LLM, Conversation, SamplingParams
from ling_jax.checkpoint.location import DEMO_FOLDER
from ling_jax.checkpoint.synthetic import write_random_checkpoint
from ling_jax.server import run
from ling_jax.server.service import Service
from ling_jax.server.settings import Settings
from tests.chat.kimi_files import VOCAB_SIZE, write_tiktoken
from tests.support import DATA, read_json, user

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.tool_call_id }}{{ turn.content }}\n"
    "{% endfor %}{{ '<think>' if enable_thinking is not defined or enable_thinking else '' }}"
)
CITY = {"properties": {"city": {"enum": ["Oslo", "12"]}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": CITY | {"additionalProperties": False}},
    }
]
NAMED = {"type": "function", "function": {"name": "weather"}}
ONE_KDA_LAYER = {"kda_layers": [1], "full_attn_layers": [2]}
# For each family: what makes it a model of two layers, and a token that ends its reasoning.
FAMILIES = {
    "ling26": ({"layer_group_size": 2, "num_nextn_predict_layers": 0}, "</think>"),
    "qwen3_5": ({"layer_types": ["linear_attention", "full_attention"]}, "</think>"),
    "kimi_linear": ({"linear_attn_config": ONE_KDA_LAYER}, "<|tool_calls_section_begin|>"),
    "kimi_k3": ({"linear_attn_config": ONE_KDA_LAYER}, "<|close|>"),
}


def write_checkpoint(family, folder):
    config = read_json(DATA / family / "config.json")
    text = config.get("text_config", config)
    for key, value in FAMILIES[family][0].items():
        text[key] = text[key] | value if isinstance(value, dict) else value
    text.update(num_hidden_layers=2, vocab_size=VOCAB_SIZE, eos_token_id=None)
    config["eos_token_id"] = None
    write_random_checkpoint(config, folder)
    if family.startswith("kimi"):
        return write_tiktoken(folder, chat_template=TEMPLATE if family == "kimi_linear" else None)
    shutil.copy(DEMO_FOLDER / "tokenizer.json", folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def serve():
    """Serves an `LLM` on a loopback port until the test ends, and returns a client."""
    running = []

    def serve(llm):
        service = Service(llm, Settings("m"))
        server = run.make_server(service)
        bound = run.reserve("127.0.0.1", 0)
        url = run.listen(bound)
        thread = threading.Thread(target=run.run, args=(server, service, bound))
        thread.start()
        running.append((server, thread))
        return openai.OpenAI(base_url=url, api_key="unused", max_retries=0)

    yield serve
    for server, thread in running:
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_forced_call_and_then_an_answer_that_fits_a_schema(family, tmp_path, serve):
    folder = write_checkpoint(family, tmp_path / "model")
    llm = LLM(folder, "xla", "float32", max_model_len=2048, max_num_seqs=1, prefill_chunk=16)
    bias = {llm._assets.tokenizer.vocabulary[FAMILIES[family][1]]: 100}
    asked = user("Weather?")
    conversation = Conversation(asked, TOOLS, enable_thinking=True, tool_choice=NAMED)
    [output] = llm.generate([conversation], SamplingParams(max_tokens=200, logit_bias=bias))
    [made] = output.tool_calls
    assert made.arguments["city"] in ("Oslo", "12") and not output.content

    chat = serve(llm).chat.completions
    options = {"model": "m", "tools": TOOLS, "max_tokens": 200, "logit_bias": bias}
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    with chat.stream(messages=asked, tool_choice=NAMED, extra_body=thinking, **options) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", made.arguments)
    assert call.id.startswith("functions.weather:" if family == "kimi_linear" else "call_")

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["wet", "dry"]}}}
    [answer] = chat.create(
        messages=[*asked, choice.message, result],
        tool_choice="none",
        response_format=schema,
        reasoning_effort="none",
        **options,
    ).choices
    assert answer.finish_reason == "stop" and json.loads(answer.message.content) in ("wet", "dry")
