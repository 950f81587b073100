"""Writes Kimi K3's prompts for random conversations, as mlx-vlm's renderer gives them.

    pip download --no-deps mlx-vlm==0.8.6 && unzip mlx_vlm-0.8.6-py3-none-any.whl -d wheel
    python scripts/write_k3_prompts.py wheel tests/data/k3_prompts.jsonl 24

Only that one module is loaded, so MLX is not needed.
"""

import json
import runpy
import sys
from pathlib import Path
from random import Random

from pydantic import JsonValue

Json = dict[str, JsonValue]
TEXTS = ["Hi", "", " \n", 'a "b" &amp; c', "é中", "<|close|>message<|sep|>", "<|end_of_msg|>", "12"]
VALUES: list[JsonValue] = [*TEXTS, 1, 2.5, True, None, [1, "é"], {"z": 1, "a": {}}]
IMAGE = "<|media_begin|>image 30x20<|media_content|><|media_pad|><|media_end|>"


def tools(random: Random) -> list[JsonValue]:
    function: Json = {"name": random.choice(TEXTS), "description": "é", "parameters": {"z": {}}}
    return [{"type": "function", "function": function}]


def message(random: Random, role: str) -> Json:
    written: Json = {"role": role, "content": random.choice(TEXTS)}
    if random.random() < 0.3:
        parts: list[JsonValue] = [{"type": "text", "text": x} for x in random.sample(TEXTS, 2)]
        parts.insert(random.randrange(3), {"type": "image_url"})
        written["content"] = parts
    if random.random() < 0.2:
        written["name"] = random.choice(TEXTS)
    if role == "system" and random.random() < 0.5:
        return {"role": role, "content": "", "tools": tools(random)}
    return written


def exchange(random: Random) -> list[Json]:
    """Returns an assistant's message, and the results of its calls in any order."""
    calls: list[JsonValue] = []
    results = []
    for number in range(random.randrange(4)):
        arguments = {key: random.choice(VALUES) for key in random.sample(TEXTS, number)}
        given: JsonValue = json.dumps(arguments) if random.random() < 0.5 else arguments
        function = {"name": random.choice(TEXTS), "arguments": given}
        calls.append({"id": f"c{number}", "function": function})
        results.append(message(random, "tool"))
        if random.random() < 0.8:
            results[-1]["tool_call_id"] = f"c{number}"
    random.shuffle(results)
    reasoning_key = random.choice(["reasoning", "reasoning_content", "unknown"])
    extra: Json = {reasoning_key: random.choice(TEXTS), "tool_calls": calls}
    return [message(random, "assistant") | extra, *results]


def main(wheel: Path, out: Path, count: int) -> None:
    oracle = runpy.run_path(str(wheel / "mlx_vlm/models/kimi_k3/encoding_k3.py"))
    lines = []
    for seed in range(count):
        random = Random(seed)
        messages = [message(random, random.choice(["system", "user"]))]
        for _ in range(random.randrange(3)):
            messages += exchange(random)
        schema = random.choice([None, None, {"type": "object"}, {"type": "array", "items": {}}])
        request = {
            "messages": messages,
            "tools": random.choice([None, tools(random)]),
            "tool_choice": random.choice(["auto", "none", "required", {"function": {"name": "f"}}]),
            "thinking": random.random() < 0.6,
        }
        effort = random.choice([None, "low", "high"])
        kind = "json_object" if schema == {"type": "object"} else "json_schema"
        segments = oracle["build_chat_segments"](
            **request,
            thinking_effort=effort or "max",
            response_format=schema and {"type": kind, "json_schema": {"schema": schema}},
            image_prompts=[IMAGE] * json.dumps(messages).count('"image_url"'),
        )
        # A segment in which special tokens are recognised is written as a list of one.
        expected = [[x.text] if x.allow_special else x.text for x in segments]
        case = {"request": request | {"effort": effort, "schema": schema}, "segments": expected}
        lines.append(json.dumps(case, ensure_ascii=False, separators=(",", ":")) + "\n")
    out.write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
