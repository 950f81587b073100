"""Measures how the cost of following a reply, and of a long queue, grows with its size.

Each case runs at one size and at ten times that. A linear cost gives a ratio of about 10.
"""

import time
from collections.abc import Callable
from functools import partial
from timeit import timeit

from ling_jax.chat.decoder import ReplyDecoder
from ling_jax.chat.detokeniser import Detokeniser
from ling_jax.chat.format import ChatFormat, ReasoningState
from ling_jax.chat.reply import ReplyParser
from ling_jax.chat.tokenizer import Tokenizer
from ling_jax.checkpoint.location import DEMO_FOLDER
from ling_jax.engine.limits import Limits
from ling_jax.engine.scheduler import Scheduler
from ling_jax.engine.sequence import Sequence
from ling_jax.models.ling3.chat import CHAT_FORMAT as LING
from ling_jax.models.ling26.chat import CHAT_FORMAT as HERMES
from ling_jax.models.qwen3_5.chat import CHAT_FORMAT as XML
from ling_jax.modules.cache import CacheSize

SIZE = 2000
ROUNDS = 5
TOKENIZER = Tokenizer.from_file(DEMO_FOLDER / "tokenizer.json")  # its first 256 ids are the bytes
TOOLS = [{"name": "f", "parameters": {"properties": {"s": {"type": "string"}}}}]
CALLS = {
    "ling3": (LING, "<tool_call>f\n<arg_key>s</arg_key><arg_value>", "</arg_value></tool_call>"),
    "hermes": (HERMES, '<tool_call>{"name": "f", "arguments": {"s": "', '"}}</tool_call>'),
    "qwen3_xml": (
        XML,
        "<tool_call><function=f><parameter=s>",
        "</parameter></function></tool_call>",
    ),
}


def decode(chat_format: ChatFormat, start: str, end: str, repeated: list[int], size: int) -> None:
    parser = ReplyParser(chat_format, ReasoningState.OPTIONAL, TOOLS, streams_arguments=True)
    decoder = ReplyDecoder(Detokeniser(TOKENIZER), parser, stops_after_call=False)
    for token in TOKENIZER.encode(start) + repeated * size + TOKENIZER.encode(end):
        decoder.push(token, None)
    decoder.finish()


def drain_queue(size: int) -> None:
    scheduler = Scheduler(CacheSize(1, 1, 128, 0), Limits(128, max_num_seqs=1, prefill_chunk=32))
    for _ in range(size):
        scheduler.add(Sequence([1], prefill_length=1, max_length=2))
    while scheduler.waiting:
        for work in scheduler.schedule().prefill:
            work.sequence.cancel()


def cases() -> dict[str, Callable[[int], None]]:
    found: dict[str, Callable[[int], None]] = {
        "end tokens": partial(decode, LING, "a", "b", TOKENIZER.encode("<|role_end|>")),
        "stray bytes": partial(decode, LING, "a", "b", [0x85]),
        "leading white space": partial(decode, LING, "", "b", [ord(" ")]),
        "inner white space": partial(decode, LING, "a", "b", [ord("\n")]),
        "quoted tags": partial(
            decode, LING, "<think>", "</think>", TOKENIZER.encode("<tool_call>")
        ),
        "waiting sequences": drain_queue,
    }
    for name, call in CALLS.items():
        for text in ("a", " ", "</tool_call>"):
            found[f"{name} argument of {text!r}"] = partial(decode, *call, TOKENIZER.encode(text))
    return found


def seconds(case: Callable[[int], None], size: int) -> float:
    return timeit(partial(case, size), timer=time.process_time, number=1)


def main() -> None:
    for name, case in cases().items():
        rounds = [(seconds(case, SIZE), seconds(case, 10 * SIZE)) for _ in range(ROUNDS)]
        small, large = map(min, zip(*rounds, strict=True))
        print(f"{name:40} {large / small:5.1f} times, {large / SIZE * 1e5:5.1f} us each")


if __name__ == "__main__":
    main()
