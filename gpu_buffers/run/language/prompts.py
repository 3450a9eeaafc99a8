"""From a conversation to a model's tokens, and back."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..messages.errors import RunError
from .loading import import_extra
from .tool_calls import PROBE, PROBE_TOOLS, CallReader, Message, assistant, for_template

QUESTION: Message = {"role": "user", "content": "?"}
Tokens = tuple[int, ...]
Said = Message | tuple[str, str, Sequence[np.ndarray]]
"""As a chat template takes it, with any `images` as RGB bytes, or a role, its text and its images."""


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    picture_hash: int = 0
    pictures: Mapping[str, Tensor] = field(default_factory=dict, compare=False)
    """The model's further inputs, if there are images."""


class Chat:
    def __init__(self, name: str, tokenizer: Any, processor: Any, usual_ends: int | Sequence[int] | None) -> None:
        self.name, self.tokenizer, self.processor = name, tokenizer, processor
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        marks = [mark for mark in {*tokenizer.all_special_tokens, *added} if len(mark) > 1]
        self.marks = re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))) or "(?!)")
        # The template shows what stands between the prompt and a reply, and what ends one.
        asked = self.render([QUESTION], to_answer=True)
        before, _, after = self.render([QUESTION, assistant("§", ())], to_answer=False).rpartition("§")
        self.lead = before.removeprefix(asked) if before.startswith(asked) else ""
        closing = [token for token in self.encode(after) if self.marks.fullmatch(tokenizer.decode([token]))]
        self.end: int = closing[0] if closing else tokenizer.eos_token_id
        self.ends = {self.end, *([usual_ends] if isinstance(usual_ends, int) else usual_ends or ())}
        self.reply, self.shown_roles = functools.lru_cache(4096)(self._reply), {"user", "assistant"}

    def as_text(self, text: str) -> str:
        """A page that spells out a special token must not end a turn, so a zero-width space breaks it up."""
        return self.marks.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)

    def encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode([x for x in tokens if x not in self.ends], skip_special_tokens=True).strip()

    def render(self, messages: Sequence[Message], to_answer: bool, tools: Sequence[Any] = ()) -> str:
        turns = []
        for message in for_template(messages):
            images, turn = message.pop("images", ()), tree_map_only(str, self.as_text, message)
            parts = [*({"type": "image"} for _ in images), {"type": "text", "text": turn["content"]}]
            turns.append(turn | {"content": parts} if self.processor else turn)
        template = self.processor or self.tokenizer
        # Models that can think aloud do so by default, for longer than a reply may be.
        options: dict[str, Any] = {"enable_thinking": False} if "enable_thinking" in str(template.chat_template) else {}
        options |= {"tools": list(tools)} if tools else {}
        try:
            return template.apply_chat_template(turns, tokenize=False, add_generation_prompt=to_answer, **options)
        except import_extra("jinja2").TemplateError as error:
            roles = ", ".join(turn["role"] for turn in turns)
            raise RunError(f"The chat template of {self.name} refuses a conversation ({roles:.80}): {error}") from None

    def require_shown(self, role: str) -> None:
        """A template may leave out, in silence, a role that it does not know."""
        marked = {"role": role, "name": "probe", "content": "§§"}
        chat = [marked, QUESTION] if role == "system" else [QUESTION, assistant("", [PROBE]), marked]
        if "§§" not in self.render(chat, True, PROBE_TOOLS if role == "tool" else ()):
            raise RunError(f"The chat template of {self.name} leaves out {role} messages: use another --model.")
        self.shown_roles.add(role)

    @functools.cached_property
    def reader(self) -> CallReader:
        if "Look." not in self.render([QUESTION], True, PROBE_TOOLS):
            raise RunError(f"The chat template of {self.name} does not show tools: use another --model.")
        self.require_shown("tool")
        return CallReader(self.name, self.written)

    def written(self, message: Message) -> str:
        """What the model would write for a message with tool calls, up to the end of its turn or further."""
        asked, whole = (self.render(x, len(x) == 1, PROBE_TOOLS) for x in ([QUESTION], [QUESTION, message]))
        return whole[sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, asked, whole))) :]

    def read(self, tokens: Sequence[int]) -> str | Message:
        """A reply's text, or its whole message if it calls tools."""
        content, calls = self.reader.calls_in(self.tokenizer.decode([x for x in tokens if x not in self.ends]))
        return assistant(self.marks.sub("", content).strip(), calls) if calls else self.decode(tokens)

    def reply_with_calls(self, message: Message) -> Tokens:
        tokens = (*self.encode(self.written(message)), self.end)
        return tokens[: 1 + min(place for place, token in enumerate(tokens) if token in self.ends)]

    def prompt(self, said: Sequence[Said], tools: Sequence[Any]) -> Prompt:
        messages: list[dict[str, Any]] = [
            x if isinstance(x, dict) else dict(zip(("role", "content", "images"), x, strict=True)) for x in said
        ]
        for role in sorted({message["role"] for message in messages} - self.shown_roles):
            self.require_shown(role)
        images = [image for message in messages for image in message.get("images", ())]
        if images and not self.processor:
            raise RunError(f"{self.name} takes no images: use a vision-language --model, or observations of text.")
        text = self.render(messages, True, tools if tools and self.reader else ())
        if not images:
            return Prompt(self.encode(text))
        pictures = [import_extra("PIL.Image").fromarray(image).convert("RGB") for image in images]
        inputs = dict(self.processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt"))
        inputs.pop("attention_mask", None)
        tokens = tuple(inputs.pop("input_ids")[0].tolist())
        return Prompt(tokens, hash(tuple((image.shape, image.tobytes()) for image in images)), inputs)

    def _reply(self, text: str) -> Tokens:
        """As the model would write it, with the token that ends its turn."""
        return (*self.encode(self.lead + self.as_text(text)), self.end)
