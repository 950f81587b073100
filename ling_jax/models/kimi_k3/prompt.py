"""Writes Kimi K3's prompts. Only tags and images are markup, so no user's text can be either.

In the notation of `ling_jax.chat.elements`, and with an end token after each message:

    [message role="user"]TEXT[/message]
    [message role="assistant"][think]...[/think][response]...[/response][tools]...[/tools][/message]
    [message role="tool" tool="NAME" index="1"]RESULT[/message]
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from ling_jax.chat.elements import element, open_element
from ling_jax.chat.messages import Message
from ling_jax.chat.request import ChatRequest, ImageWriter, Segment
from ling_jax.chat.schema import type_of
from ling_jax.errors import LingError

END_OF_MESSAGE = "<|end_of_msg|>"

# The model was trained on this wording.
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n"
_MORE_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n"
)
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the "
    "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_TOOL_CHOICE = "The system is invoked with `tool_choice={}`.\nYou {} in the next message."
_DUTIES = {"required": "MUST call tools", "none": "MUST NOT call any tools"}
_RESPONSE_FORMAT = (
    "The system is invoked with `response_format={}`.\nYour response must be raw JSON data "
    "without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n"


def render(request: ChatRequest, write_image: ImageWriter) -> list[Segment]:
    """Returns the prompt for the assistant's next message."""
    segments = []
    if request.tools:
        segments += _notice("tool-declare", _TOOLS + _json_block(request.tools))
    if request.thinking:
        segments += _notice("thinking-effort", _EFFORT.format(request.effort or "max"))
    *earlier, final = request.messages
    for message, attributes in _attributed(
        earlier if request.continue_final_message else [*earlier, final]
    ):
        if message["role"] == "system" and message.get("tools"):
            segments += _notice("tool-declare", _MORE_TOOLS + _json_block(message["tools"]))
            continue
        body = _content(message, write_image)
        if message["role"] == "assistant":
            body = _assistant_body(message, body, bool(request.thinking))
        segments += _message(attributes, body)
    segments += _demands(request)
    if request.continue_final_message:
        segments += open_element("message", {"role": final["role"]})
        if final["role"] == "assistant":
            segments += _thought(final) if request.thinking else []
            segments += open_element("response", {})
        segments += _content(final, write_image)
    elif request.add_generation_prompt:
        segments += open_element("message", {"role": "assistant"})
        segments += open_element("think" if request.thinking else "response", {})
    return [segment for segment in segments if segment.text]


def _content(message: Message, write_image: ImageWriter) -> list[Segment]:
    return [
        Segment(part) if isinstance(part, str) else Segment(write_image(part), is_markup=True)
        for part in message["content"]
    ]


def _thought(message: Message) -> list[Segment]:
    reasoning = str(message.get("reasoning_content") or message.get("reasoning") or "")
    return element("think", {}, [Segment(reasoning)] if reasoning.strip() else [])


def _message(attributes: Mapping[str, object], body: Iterable[Segment]) -> list[Segment]:
    return [*element("message", attributes, body), Segment(END_OF_MESSAGE, is_markup=True)]


def _notice(kind: str, text: str) -> list[Segment]:
    """Returns a system message that the format itself adds."""
    return _message({"role": "system", "type": kind}, [Segment(text)])


def _demands(request: ChatRequest) -> list[Segment]:
    """Returns the notices that say what form the reply must take."""
    segments = []
    choice = request.tool_choice
    if isinstance(choice, str) and choice in _DUTIES:
        segments += _notice("tool-choice", _TOOL_CHOICE.format(choice, _DUTIES[choice]))
    if request.schema == {"type": "object"}:
        segments += _notice("response-format", _RESPONSE_FORMAT.format("json_object"))
    elif request.schema is not None:
        text = _RESPONSE_FORMAT.format("json_schema") + _SCHEMA + _json_block(request.schema)
        segments += _notice("response-format", text)
    return segments


def _attributed(messages: Sequence[Message]) -> Iterator[tuple[Message, dict[str, object]]]:
    """Yields each message with its attributes. Tool results come in the order of their calls."""
    calls: Sequence[Message] = ()
    index = 0
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "tool":
            for message, name in _match_results(list(run), calls, index):
                index += 1
                yield message, {"role": role, "tool": name, "index": index}
            continue
        for message in run:
            if role == "assistant":
                calls = message.get("tool_calls", ())
                index = 0
            name_attribute = {"name": message["name"]} if message.get("name") else {}
            yield message, {"role": role, **name_attribute}


def _match_results(
    results: Sequence[Message], calls: Sequence[Message], answered: int
) -> list[tuple[Message, str]]:
    """Pairs results with their tools' names: by id if all have one, or else as they come."""
    names = [call["function"]["name"] for call in calls]
    places: dict[str, int] = {}
    for place, call in enumerate(calls):
        if call.get("id") is not None:
            places.setdefault(str(call["id"]), place)

    def id_of(result: Message) -> str:
        return str(result.get("tool_call_id", result.get("id")))

    if all(id_of(result) in places for result in results):
        ordered = sorted(results, key=lambda result: places[id_of(result)])
        return [(result, names[places[id_of(result)]]) for result in ordered]
    matched = []
    for place, result in enumerate(results, answered):
        called = names[place] if place < len(names) else None
        name = result.get("tool", result.get("name", called))
        if name is None:
            raise LingError(
                "A tool's result answers no call. Put it after the assistant's message that made "
                "the call, or give it the tool's `name`."
            )
        matched.append((result, name))
    return matched


def _assistant_body(message: Message, content: list[Segment], thinking: bool) -> list[Segment]:
    body = _thought(message) if thinking else []
    body += element("response", {}, content)
    calls = []
    for index, call in enumerate(message.get("tool_calls", ()), 1):
        function = call["function"]
        arguments = []
        for key, value in function["arguments"].items():
            arguments += _argument(key, value)
        calls += element("call", {"tool": function["name"], "index": index}, arguments)
    return body + element("tools", {}, calls) if calls else body


def _argument(key: str, value: object) -> list[Segment]:
    written = _to_json(value, is_compact=False)
    attributes = {"key": key, "type": type_of(json.loads(written))}
    return element("argument", attributes, [Segment(value if isinstance(value, str) else written)])


def _json_block(value: object) -> str:
    return f"```json\n{_to_json(value, is_compact=True)}\n```"


def _to_json(value: object, is_compact: bool) -> str:
    """Compact JSON has no spaces, and its keys are sorted."""
    separators = (",", ":") if is_compact else None
    try:
        return json.dumps(value, ensure_ascii=False, separators=separators, sort_keys=is_compact)
    except (TypeError, ValueError) as error:
        raise LingError(
            f"A tool or a call's argument cannot be written as JSON ({error}). Give plain values."
        ) from None
