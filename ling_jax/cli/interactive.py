"""Runs a chat in the terminal."""

import sys
import time
from contextlib import suppress

from ling_jax.chat.messages import Message
from ling_jax.cli.display import OutputFormat, note, require_success, show_reply, show_speed, write
from ling_jax.cli.jobs import PromptOptions
from ling_jax.errors import LingError
from ling_jax.llm import LLM


def chat(
    llm: LLM, options: PromptOptions, output_format: OutputFormat, opening: str | None
) -> None:
    """Reads and answers turns until the user leaves. `opening` is the first turn, if given."""
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() line editing)
    note("Type /clear to start again and /exit to leave. Ctrl-C stops a reply.")
    history: list[Message] = []
    while True:
        awaits_tool = bool(history and history[-1].get("tool_calls"))
        text = opening or _ask("tool result> " if awaits_tool else "you> ")
        opening = None
        if text is None or text in ("/exit", "/quit"):
            return
        if text == "/clear":
            history = []
        elif text:
            turn = {"role": "tool" if awaits_tool else "user", "content": text}
            messages = [*history, turn] if history else [options.opening_message(text)]
            history = _reply(llm, options, output_format, messages) or history


def _ask(label: str) -> str | None:
    """Reads a line, or returns None at the end of the input."""
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if sys.stdin.isatty() and not is_terminal:
        write(label, sys.stderr)
    try:
        return input(label if is_terminal else "").removeprefix("\ufeff").strip()
    except EOFError:
        return None
    except UnicodeDecodeError:
        raise LingError(
            "Standard input is not UTF-8 text. Convert it, or set LANG=C.UTF-8."
        ) from None


def _reply(
    llm: LLM, options: PromptOptions, output_format: OutputFormat, messages: list[Message]
) -> list[Message] | None:
    """Returns the conversation with the reply added, or None if the turn failed."""
    started = time.perf_counter()
    compiled = llm.compile_seconds
    try:
        stream = llm.stream(options.conversation(messages), options.params)
    except LingError as error:
        if len(messages) == 1 and not sys.stdin.isatty():
            raise
        note(f"error: {error} /clear forgets the earlier turns.")
        return None
    try:
        output = show_reply(stream, options.params, output_format)
    except KeyboardInterrupt:
        stream.close()
        note("\nStopped. That turn is forgotten.")
        return None
    show_speed([output], llm.compile_seconds - compiled, time.perf_counter() - started)
    require_success([output])
    return [*messages, output.message]
