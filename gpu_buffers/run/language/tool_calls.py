"""Tool calls in a model's own form: read from its chat template, or added to a template that has none."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..messages.errors import RunError

Message = dict[str, Any]
# It goes before a template that knows no tools, and is exported with it, so that deployment has training's prompts.
FOR_TOOLS = """{%- if tools -%}
{%- set own = messages[0].role == 'system' -%}
{%- set about -%}
{{- messages[0].content ~ '\\n\\n' if own -}}
You can call these tools:
{%- for tool in tools -%}{{- '\\n' ~ tool.function | tojson -}}{%- endfor -%}
{{- '\\nTo call one, reply with <tool_call>{"name": NAME, "arguments": {PARAMETER: VALUE}}</tool_call>' -}}
{%- endset -%}
{%- set plain = namespace(messages=[{'role': 'system', 'content': about}]) -%}
{%- for message in messages[1 if own else 0:] -%}
{%- set said -%}
{{- message.content or '' -}}
{%- for call in message.tool_calls or [] -%}
<tool_call>{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>
{%- endfor -%}
{%- endset -%}
{%- set plain.messages = plain.messages + [{'role': message.role, 'content': said}] -%}
{%- endfor -%}
{%- set messages = plain.messages -%}
{%- endif -%}
"""
PROBE = {"name": "probe", "arguments": {"place": "Oslo", "days": 3}}
PARAMETERS = {"place": {"type": "string", "description": "A city."}, "days": {"type": "integer", "description": "N."}}
SCHEMA = {"name": "probe", "description": "Look.", "parameters": {"type": "object", "properties": PARAMETERS}}
PROBE_TOOLS = ({"type": "function", "function": SCHEMA},)


def assistant(content: str, calls: Sequence[Mapping[str, Any]]) -> Message:
    return {"role": "assistant", "content": content, "tool_calls": [{"type": "function", "function": x} for x in calls]}


def for_template(messages: Sequence[Message]) -> list[Message]:
    """Some templates insist on ids of nine letters and digits. A call that had no name is in the content already."""
    result: list[Message] = []
    unanswered: list[str] = []
    for number, message in enumerate(messages):
        message = dict(message)
        calls = [call for call in message.pop("tool_calls", ()) if call.get("function", call).get("name")]
        if calls:
            message["tool_calls"] = [{"id": f"c{number:04}{n:04}"} | call for n, call in enumerate(calls)]
            unanswered = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool":
            message.setdefault("tool_call_id", unanswered.pop(0) if unanswered else f"c{number:08}")
        result.append(message)
    return result


class CallReader:
    """`written(message)` is the text that the template has for an assistant's message."""

    def __init__(self, name: str, written: Callable[[Message], str]) -> None:
        example = written(assistant("", [PROBE]))
        self.opening, self.most = example.partition("{")[0].strip(), 64
        if self.calls_in(example)[1] != [PROBE]:
            raise RunError(
                f"{name} writes its tool calls in another form than JSON, which is not read: use another --model."
            )
        try:
            self.most = 64 if self.calls_in(written(assistant("", [PROBE] * 2)))[1] == [PROBE] * 2 else 1
        except RunError:
            self.most = 1

    def calls_in(self, text: str) -> tuple[str, list[Mapping[str, Any]]]:
        """What comes before its calls, and those. A faulty one has no name, and leaves the whole text as it is."""
        if self.opening:
            mark = re.search(r"\s*".join(map(re.escape, self.opening.split())), text)
        else:
            mark = re.match(r'\s*(?:<\|\w+\|>)?(?=\{\s*"(?:name|type)")', text)
        if not mark:
            return text, []
        calls, place = list[Mapping[str, Any]](), mark.end()
        while len(calls) < self.most and (start := text.find("{", place)) >= 0:
            try:
                found, place = json.JSONDecoder().raw_decode(text, start)
                arguments = found.get("arguments", found.get("parameters", {}))
                json.dumps(found, ensure_ascii=False, allow_nan=False).encode()  # it must go into the next prompt
            except (ValueError, RecursionError):
                break
            if not (isinstance(found.get("name"), str) and found["name"] and isinstance(arguments, dict)):
                break
            calls.append({"name": found["name"], "arguments": arguments})
        return (text[: mark.start()], calls) if calls else (text, [{"name": "", "arguments": {}}])
