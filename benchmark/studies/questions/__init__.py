"""How many questions `gatherrl ask` answers. Tune on `tuning`; `held_out` gives the figure in docs/ask.md.

The questions are model-written and model-labelled. One is answered if any of its `answers` is in the output.
"""

import json
from pathlib import Path

from ...commands.ask.command import answer
from ...commands.ask.search import Index
from ...commands.ask.sections import MANUAL

FOLDER = Path(__file__).parent


def questions_of(split: str) -> dict[str, list[str]]:
    lines = map(json.loads, (FOLDER / f"{split}.jsonl").read_text(encoding="utf-8").splitlines())
    return {line["question"]: line["answers"] for line in lines}


def unanswered(index: Index, split: str) -> list[str]:
    outputs = {question: answer(index, question, [f"From the manual in {MANUAL}"]) for question in questions_of(split)}
    return [
        question for question, right in questions_of(split).items() if not any(x in outputs[question] for x in right)
    ]
