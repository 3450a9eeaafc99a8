"""`gatherrl eval --recorded`: a language policy answers recorded steps as multiple choice."""

import re
import string
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpu_envs import EnvError, Turn
from gpu_envs.errors import import_extra
from gpu_envs.json_lines import read_json_lines, text_in, texts_in

from ..files import digest
from .intervals import share_interval

LETTERS, AT_ONCE = string.ascii_uppercase, 16
LETTER_IN_A_REPLY = re.compile(
    # The article "A" and the pronoun "I" start sentences, so a letter counts only if no word follows it.
    r"(?:^|(?i:answer|option|choice)(?: is)?)[\s:*(\[]*([A-Z])(?:[.):\]*,]|\s*$|\n)"
)


class Question(NamedTuple):
    line: int
    text: str
    options: list[str]
    answer: int
    images: list[Path]

    def as_turn(self) -> Turn:
        lines = [f"{letter}. {option}" for letter, option in zip(LETTERS, self.options, strict=False)]
        text = "\n".join([self.text, *lines, "Answer with the letter of one option."])
        return Turn(text, tuple(map(read_image, self.images)), tuple(LETTERS[: len(self.options)]))


def read_image(path: Path) -> np.ndarray:
    image = import_extra("PIL.Image", "pillow", "A step with images")
    try:
        with image.open(path) as picture:
            return np.array(picture.convert("RGB"))
    except (OSError, ValueError, image.DecompressionBombError) as error:
        raise EnvError(f"its image {path} cannot be read ({getattr(error, 'strerror', None) or error}).") from None


def read_questions(file: Path) -> list[Question]:
    def question(line: int, entry: dict[str, Any]) -> Question:
        options = options_in(entry["options"])
        images = [file.parent / name.replace("\\", "/") for name in texts_in(entry, "images")]
        for path in images:  # now, and not after an hour of other steps
            read_image(path)
        return Question(line, text_in(entry, "question"), options, answer_in(entry["answer"], options), images)

    return read_json_lines(file, ("question", "options", "answer"), ("images",), question)


def options_in(given: Any) -> list[str]:
    if isinstance(given, dict) and sorted(map(str.upper, given)) == list(LETTERS[: len(given)]):
        given = [given[key] for key in sorted(given, key=str.upper)]
    if not isinstance(given, list) or not 2 <= len(given) <= len(LETTERS) or {*map(type, given)} - {str, int, float}:
        raise EnvError(
            f"options must be a list of 2 to {len(LETTERS)} texts, or an object with the keys A, B and so on."
        )
    options = [str(option).strip() for option in given]
    if len(set(options)) < len(options) or not all(options):
        raise EnvError("two of its options are the same, or one is empty.")
    return options


def answer_in(given: Any, options: Sequence[str]) -> int:
    """A number is never taken for a position, which some count from 0 and some from 1."""
    text, letters = str(given).strip(), list(LETTERS[: len(options)])
    meanings = {each.index(word) for each, word in ((list(options), text), (letters, text.upper())) if word in each}
    if len(meanings) > 1:
        raise EnvError(f"its answer {given!r} is the letter of one option and the text of another.")
    if not meanings:
        raise EnvError(f"its answer {given!r:.60} is neither a letter from A to {letters[-1]} nor one option's text.")
    return meanings.pop()


def choice_in(reply: str, options: Sequence[str]) -> int | None:
    """None if it cannot be read."""
    if named := {LETTERS.index(letter) for letter in LETTER_IN_A_REPLY.findall(reply.strip())}:
        return min(named) if len(named) == 1 and min(named) < len(options) else None
    said = reply.strip().rstrip(".").casefold()
    for candidates in ([option.rstrip(".") for option in options], LETTERS[: len(options)]):
        if fitting := [index for index, each in enumerate(candidates) if each.casefold() == said]:
            return fitting[0] if len(fitting) == 1 else None
    return None


def score_questions(
    policy: Callable[[list[list[Turn]]], Sequence[str]], questions: Sequence[Question], file: Path
) -> dict[str, Any]:
    """A reply that cannot be read counts as wrong."""
    choices = []
    for first in range(0, len(questions), AT_ONCE):
        batch = questions[first : first + AT_ONCE]
        replies = policy([[question.as_turn()] for question in batch])
        choices += [choice_in(reply, question.options) for reply, question in zip(replies, batch, strict=True)]
    count, right = len(questions), sum(x == question.answer for x, question in zip(choices, questions, strict=True))
    return {
        "recorded": str(file),
        "recorded_sha256": digest(file),
        "steps": count,
        "accuracy": right / count,
        "interval": share_interval(right, count),
        "readable": sum(choice is not None for choice in choices) / count,
        "chance": sum(1 / len(question.options) for question in questions) / count,
    }


def describe_scores(scores: dict[str, Any]) -> str:
    low, high = scores["interval"]
    return (
        f"{scores['recorded']}, {scores['steps']:,} steps\n"
        f"multiple-choice accuracy: {scores['accuracy']:.2f} (95% interval {low:.2f} to {high:.2f}), "
        f"and {scores['chance']:.2f} by chance\n"
        f"answers that could be read: {scores['readable']:.0%}; the others count as wrong"
    )
