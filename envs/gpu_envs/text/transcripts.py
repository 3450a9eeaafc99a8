"""An episode as a conversation, for a prompt or for the record."""

import math
from collections.abc import Sequence
from typing import Any

from .chat import Message, with_system_prompt
from .env import Turn


def conversation(episode: Sequence[Turn], history: int | None = None) -> list[Message]:
    """The messages so far, with only the last `history` earlier turns. A prompt from a file always stays."""
    start, (first, *later) = episode[0], episode if history is None else episode[-1 - history :]
    if start.messages and first is not start:  # a tool's result needs the call before it
        first, later = start, [first, *later]
    messages = first.shown()
    for turn in later:
        reply = {"role": "assistant", "content": turn.action or ""} | (
            {"tool_calls": [*turn.calls]} if turn.calls else {}
        )
        messages += [reply, *turn.shown()]
    return with_system_prompt(messages, start.system) if start.system else messages


def scores_of(episode: Sequence[Turn]) -> dict[str, float]:
    """NaN where it has none."""
    return {"success": episode[-1].success, **episode[-1].scores}


def transcript(episode: Sequence[Turn]) -> dict[str, Any]:
    """Ready for JSON. Images are only counted."""
    messages = [each | {"images": len(each["images"])} if "images" in each else each for each in conversation(episode)]
    scores = {name: value for name, value in scores_of(episode).items() if not math.isnan(value)}
    return {"return": sum(turn.reward for turn in episode), **scores, "messages": messages}
