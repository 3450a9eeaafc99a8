"""From a conversation to a model's tokens, and back."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from ..messages.errors import RunError
from .loading import import_extra

Tokens = tuple[int, ...]
Message = tuple[str, str, Sequence[np.ndarray]]
"""A role, its text, and its images as RGB bytes."""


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
        asked = self.render([("user", "?", ())], to_answer=True)
        before, _, after = self.render([("user", "?", ()), ("assistant", "§", ())], to_answer=False).rpartition("§")
        self.lead = before.removeprefix(asked) if before.startswith(asked) else ""
        closing = [token for token in self.encode(after) if self.marks.fullmatch(tokenizer.decode([token]))]
        self.end: int = closing[0] if closing else tokenizer.eos_token_id
        self.ends = {self.end, *([usual_ends] if isinstance(usual_ends, int) else usual_ends or ())}
        self.reply = functools.lru_cache(4096)(self._reply)

    def as_text(self, text: str) -> str:
        """A page that spells out a special token must not end a turn, so a zero-width space breaks it up."""
        return self.marks.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)

    def encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode([x for x in tokens if x not in self.ends], skip_special_tokens=True).strip()

    def render(self, messages: Sequence[Message], to_answer: bool) -> str:
        def content(text: str, images: Sequence[np.ndarray]) -> Any:
            return [*({"type": "image"} for _ in images), {"type": "text", "text": text}] if self.processor else text

        turns = [{"role": role, "content": content(self.as_text(text), images)} for role, text, images in messages]
        template = self.processor or self.tokenizer
        # Models that can think aloud do so by default, for longer than a reply may be.
        thinking = {"enable_thinking": False} if "enable_thinking" in str(template.chat_template) else {}
        return template.apply_chat_template(turns, tokenize=False, add_generation_prompt=to_answer, **thinking)

    def prompt(self, messages: Sequence[Message]) -> Prompt:
        images = [image for _, _, own in messages for image in own]
        if images and not self.processor:
            raise RunError(f"{self.name} takes no images: use a vision-language --model, or observations of text.")
        text = self.render(messages, to_answer=True)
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
