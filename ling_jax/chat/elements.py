"""The markup of Kimi K3's conversations: nested elements, whose tags are made of marker tokens.

With `[t a="v"]` for `<|open|>t a="v"<|sep|>` and `[/t]` for `<|close|>t<|sep|>`, a reply is

    [think]...[/think][response]...[/response][tools]...[/tools][/message]
"""

from collections.abc import Iterable, Mapping

from ling_jax.chat.request import Segment

OPEN = "<|open|>"
CLOSE = "<|close|>"
SEPARATOR = "<|sep|>"
MARKERS = (OPEN, CLOSE, SEPARATOR)


def opening_tag(name: str) -> str:
    """Returns the text of an opening tag that has no attributes."""
    return f"{OPEN}{name}{SEPARATOR}"


def closing_tag(name: str) -> str:
    """Returns the text of a closing tag."""
    return f"{CLOSE}{name}{SEPARATOR}"


def escape(value: str) -> str:
    """Returns a value as it is written in an attribute."""
    return value.replace("&", "&amp;").replace('"', "&quot;")


def unescape(written: str) -> str:
    """Returns the value of an attribute."""
    return written.replace("&quot;", '"').replace("&amp;", "&")


def open_element(name: str, attributes: Mapping[str, object]) -> list[Segment]:
    """Returns an opening tag, in the pieces that the model was trained to see tokenized apart."""
    pieces = [name]
    for key, value in attributes.items():
        pieces += [f" {key}", '="', escape(str(value)), '"']
    return [Segment(OPEN, True), *map(Segment, pieces), Segment(SEPARATOR, True)]


def element(name: str, attributes: Mapping[str, object], body: Iterable[Segment]) -> list[Segment]:
    """Returns a whole element."""
    closing = [Segment(CLOSE, True), Segment(name), Segment(SEPARATOR, True)]
    return [*open_element(name, attributes), *body, *closing]
