"""Writes replies: the answer to standard output, and reasoning and notes to standard error."""

import json
import os
import re
import sys
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, TextIO

from pydantic import JsonValue

from ling_jax.chat.reply import Text
from ling_jax.chat.tool_calls.syntax import ToolCall
from ling_jax.errors import LingError
from ling_jax.llm.outputs import Output, Stream, modelled_times
from ling_jax.sampling import SamplingParams

OutputFormat = Literal["text", "ids", "json"]
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write(text: str, to: TextIO, dim: bool = False) -> None:
    """Writes text at once. On a terminal, control characters are replaced."""
    if to.isatty():  # a model's text must not drive the terminal
        text = _TERMINAL_CONTROLS.sub("\ufffd", text)
        text = f"\x1b[2m{text}\x1b[0m" if dim else text
    to.write(text)
    to.flush()


def silence_native_output() -> None:
    """Discards what native code prints on standard output, and keeps Python's own output.

    gloo reports each connection there, where it would land inside a reply.
    """
    own = os.dup(1)
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    sys.stdout = os.fdopen(own, "w", encoding=sys.stdout.encoding, errors="replace")


def note(text: str) -> None:
    """Writes a line to standard error."""
    write(f"{text}\n", sys.stderr, dim=True)


def write_json(value: Any) -> None:
    """Writes one line of JSON, escaped to ASCII unless standard output takes Unicode."""
    is_unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    write(json.dumps(value, ensure_ascii=not is_unicode) + "\n", sys.stdout)


def show_reply(
    stream: Stream, params: SamplingParams, output_format: OutputFormat, reply_id: JsonValue = None
) -> Output:
    """Runs a reply to its end, writes it in the chosen format, and returns it."""
    if output_format == "text":
        _show_text(stream)
    output = stream.output
    if output_format == "json":
        reply = ({} if reply_id is None else {"id": reply_id}) | _as_json(output)
        if modelled := modelled_times(stream):
            reply["modelled"] = asdict(modelled)
        write_json(reply)
    elif output_format == "ids" or not stream.has_text:
        write(" ".join(map(str, output.token_ids)) + "\n", sys.stdout)
    elif not output.content and not output.tool_calls:
        write("\n", sys.stdout)
    _explain_ending(output, params)
    return output


def _as_json(value: Output | ToolCall) -> dict[str, object]:
    """Returns the fields of a reply or a call. A call has an `id` only if the model wrote one."""
    return asdict(value, dict_factory=lambda pairs: dict(x for x in pairs if x != ("id", None)))


def _explain_ending(output: Output, params: SamplingParams) -> None:
    """Says why a reply was cut short or has no answer, and which option would change that."""
    fills_context = len(output.token_ids) < params.max_tokens
    option = "--max-model-len" if fills_context else "--max-tokens"
    if output.thinking_cut_short:
        note(
            "The token limit cut the model's thinking short, so there is no answer. "
            f"Raise {option}, or pass --no-thinking."
        )
    elif output.finish_reason == "length":
        note(f"The reply ended at the limit of {option}, after {len(output.token_ids):,} tokens.")
    elif (
        output.finish_reason == "stop"
        and output.reasoning
        and not (output.content or output.tool_calls)
    ):
        hint = " --stop applies to the reasoning too." if params.stop else ""
        note(f"The reply stopped before it gave an answer.{hint}")


def require_success(outputs: list[Output]) -> None:
    """Raises a `LingError` if any reply failed."""
    if errors := [output.error for output in outputs if output.error]:
        raise LingError(f"{len(errors)} of {len(outputs)} replies failed. {errors[0]}")


def _show_text(stream: Stream) -> None:
    """Writes reasoning, content and tool calls as they arrive."""
    for section, parts in groupby(stream.parts(), lambda part: getattr(part, "section", "call")):
        is_reasoning = section == "reasoning"
        to = sys.stderr if is_reasoning else sys.stdout
        if is_reasoning:
            write("Thinking: ", to, dim=True)
        try:
            for part in parts:
                if isinstance(part, Text):
                    write(part.text, to, dim=is_reasoning)
                else:
                    write_json({"tool_call": _as_json(part)})
        except LingError:
            write("\n", to)  # so that the message starts a line
            raise
        if section != "call":
            write("\n", to)


def show_speed(outputs: list[Output], compile_seconds: float, seconds: float) -> None:
    """Reports token counts and speeds. `seconds` is the whole time, compiling included."""
    read = sum(len(output.prompt_token_ids) for output in outputs)
    written = sum(len(output.token_ids) for output in outputs)
    figures = [f"{read:,} tokens in, {written:,} out"]
    if outputs[0].first_token_seconds is not None:
        figures.append(f"first token in {outputs[0].first_token_seconds:.2f} s")
    if len(outputs) > 1:
        figures.append(
            f"{written / (seconds - compile_seconds):.1f} tokens/s over {len(outputs)} prompts"
        )
    elif outputs[0].tokens_per_second is not None:
        figures.append(f"{outputs[0].tokens_per_second:.1f} tokens/s")
    if compile_seconds:
        figures.append(f"{compile_seconds:.1f} s of compiling not counted")
    note("; ".join(figures))
