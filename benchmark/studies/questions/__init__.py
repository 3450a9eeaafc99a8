"""How many questions `gatherrl ask` answers. Tune on `tuning`; `held_out` gives the figure in the manual.

The questions are model-written and model-labelled. One is answered if the output quotes any of its `answers`, which
are texts, or links to sections of the manual.
"""

import json
import re
from pathlib import Path

from ...commands.ask.command import answer
from ...commands.ask.search import Index
from ...commands.ask.sections import MANUAL, anchor_of

FOLDER = Path(__file__).parent


def questions_of(split: str) -> dict[str, list[str]]:
    lines = map(json.loads, (FOLDER / f"{split}.jsonl").read_text(encoding="utf-8").splitlines())
    return {line["question"]: [text for answer in line["answers"] for text in texts_of(answer)] for line in lines}


def texts_of(answer: str) -> list[str]:
    """For a link, those lines of its section that are long enough to be its own."""
    if not (link := re.fullmatch(r"([\w/-]+\.md)#?(.*)", answer)):
        return [answer]
    first, *rest = re.split(r"^##+ (.*)", (MANUAL / link[1]).read_text(encoding="utf-8"), flags=re.MULTILINE)
    parts = {"": first} | dict(zip(map(anchor_of, rest[::2]), rest[1::2], strict=True))
    return [line for line in parts[link[2]].splitlines() if len(line) > 60]


def unanswered(index: Index, split: str) -> list[str]:
    outputs = {question: answer(index, question, [f"From the manual in {MANUAL}"]) for question in questions_of(split)}
    return [
        question for question, right in questions_of(split).items() if not any(x in outputs[question] for x in right)
    ]
