"""Helps the chat APIs to write messages and tools in the shapes that chat templates take."""

from collections.abc import Sequence

from ling_jax.server.apis.body import Json


def text_part(text: str) -> Json:
    """Returns a part of a message's content that is text."""
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    """Returns a part of a message's content that is an image."""
    return {"type": "image_url", "image_url": {"url": url}}


def function_tool(
    name: str, description: str | None, parameters: Json | None, strict: bool | None
) -> Json:
    """Returns a tool as chat templates were trained to see it, with no empty keys."""
    keys = {"description": description, "parameters": parameters, "strict": strict or None}
    function = {"name": name} | {key: value for key, value in keys.items() if value is not None}
    return {"type": "function", "function": function}


class Transcript:
    """Collects messages from an API in which an assistant's turn is several items or blocks."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def add(self, role: str, parts: Sequence[Json]) -> None:
        """Adds content. Many templates allow one system message, so the leading ones are joined."""
        if role == "assistant":
            self._turn()["content"] += parts
        elif role == "system" and [message["role"] for message in self.messages[:2]] == ["system"]:
            self.messages[0]["content"] += [text_part("\n\n"), *parts]
        else:
            self.messages.append({"role": role, "content": list(parts)})

    def add_reasoning(self, text: str) -> None:
        """Adds to the reasoning of the assistant's turn."""
        self._turn().setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        """Adds a tool call to the assistant's turn."""
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._turn().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, parts: Sequence[Json]) -> None:
        """Adds the result of a tool call."""
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": list(parts)})

    def finish(self) -> list[Json]:
        """Returns the messages."""
        for message in self.messages:
            if "reasoning_content" in message:
                message["reasoning_content"] = "\n".join(message["reasoning_content"])
        return self.messages

    def _turn(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": []})
        return self.messages[-1]
