"""Chat messages, in the form that transformers' templates take."""

from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]
"""`role` and `content`, and perhaps `images`, `tool_calls`, or a tool's `name`."""
Action = str | Message
"""A reply's text, or the assistant's whole message if it calls tools."""


def as_message(action: Action) -> Message:
    return {"role": "assistant", "content": action} if isinstance(action, str) else action


def with_system_prompt(messages: Sequence[Message], text: str) -> list[Message]:
    """It comes before any that the messages have."""
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]
    return [{"role": "system", "content": text}, *messages]
