"""Scores the demo model on values that it was not trained on.

python scripts/eval_demo.py --backend ascend
"""

from collections.abc import Callable
from random import Random

import typer
from demo_tasks import TOOLS, Message, Tasks

from ling_jax import LLM, Conversation, Output, SamplingParams, ToolCall

TASKS: dict[str, Callable[[Tasks], list[Message]]] = {
    "addition": Tasks.addition,
    "tool call": lambda tasks: tasks.tool_call()[:2],
    "tool report": Tasks.tool_call,
    "recall": Tasks.recall,
}


def is_right(output: Output, expected: Message) -> bool:
    """The whole answer must match, and so must every call's name and typed arguments."""
    calls = [ToolCall(**call["function"]) for call in expected.get("tool_calls", [])]
    answer = output.finish_reason, output.content, output.tool_calls
    return answer == ("stop", expected["content"], calls)


def accuracy(llm: LLM, task: str, thinking: bool, count: int, seed: int = 1) -> float:
    tasks = Tasks(Random(seed), thinking, held_out=True)
    examples = [TASKS[task](tasks) for _ in range(count)]
    tools = TOOLS if task.startswith("tool") else None
    prompts = [Conversation(messages[:-1], tools, thinking) for messages in examples]
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=64))
    return sum(map(is_right, outputs, (messages[-1] for messages in examples))) / count


def main(
    model: str | None = None,
    backend: str = "xla",
    dtype: str = "bfloat16",
    count: int = 300,
    quantize: str | None = None,
) -> None:
    """Prints the share of `count` greedy replies that are exactly right, for each task."""
    llm = LLM(model, backend, dtype, quantize=quantize)
    print(f"{'':12}{'thinking on':>14}{'thinking off':>14}")
    for task in TASKS:
        scores = (accuracy(llm, task, thinking, count) for thinking in (True, False))
        print(f"{task:12}" + "".join(f"{score:14.1%}" for score in scores), flush=True)


if __name__ == "__main__":
    typer.run(main)
