"""The part of a report that shows what language models wrote."""

import re
from pathlib import Path
from typing import Any

from gpu_buffers.run.logs.transcripts import EVALUATION, TRAINING, as_text, path_of, read_transcripts

from .groups import Groups
from .tables import escaped

MOST_CHARACTERS = 4000


def fenced(text: str) -> str:
    """No run of backticks in the text can close it, so nothing in it is Markdown or HTML."""
    if len(text) > MOST_CHARACTERS:
        text = f"{text[: MOST_CHARACTERS // 2]}\n[…]\n{text[-MOST_CHARACTERS // 2 :]}"
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def examples(path: Path) -> list[str]:
    """The best and the worst episode of the file's last step."""
    last: list[dict[str, Any]] = []
    for each in read_transcripts(path):
        last = last if last and last[0]["step"] == each["step"] else []
        last.append(each)
    ends = {"Best": max(last, key=lambda x: x["return"]), "Worst": min(last, key=lambda x: x["return"])} if last else {}
    about = f"of {len(last):,} in {path.stem}"
    return [
        f"{end} {about}, at step {each['step']:,}, with a return of {each['return']:.4g}:\n\n{fenced(as_text(each))}"
        for end, each in ends.items()
    ]


def transcripts_section(groups: Groups) -> str:
    """From the first run of each method."""
    blocks = []
    for run in (runs[0] for methods in groups.values() for runs in methods.values() if not runs[0].recorded):
        if paths := [path for kind in (EVALUATION, TRAINING) if (path := path_of(Path(run.place), kind)).exists()]:
            blocks.append(f"### {escaped(run.place)}")
        for path in paths:
            try:
                blocks += examples(path)
            except (OSError, ValueError, LookupError, TypeError, AttributeError):
                blocks.append(f"{escaped(path)} is damaged.")
    return "\n\n".join(["\n## Transcripts", *blocks]) + "\n" if blocks else ""
