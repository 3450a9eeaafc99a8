"""The `gatherrl ask` command."""

import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path

from .meaning import Embedder, NoModel
from .search import Index, flags_in
from .sections import MANUAL, Section, all_sections

MODEL = "Xenova/all-MiniLM-L6-v2"
MOST_CHARACTERS, MOST_SECTIONS, LONGEST_QUESTION = 11_900, 12, 20_000
NOTHING = "Nothing in the manual fits that question. Try other words, or start at README.md there."


def ask(question: str = "", /, run: Path | None = None, model: str = MODEL) -> None:
    """Print the sections of the manual, and the flags' help, that answer a question.

    Args:
        question: your question in quotes, or an error message, of up to 20,000 characters
        run: a run folder; what its records show is added
        model: the name or folder of an embedding model, with tokenizer.json and onnx/model.onnx
    """
    asked = question.strip().encode(errors="replace").decode()
    if not asked and run is None:
        raise SystemExit('Error: Give a question, as in: gatherrl ask "How do I resume a run?"')
    if len(asked) > LONGEST_QUESTION:
        raise SystemExit(
            f"Error: The question has over {LONGEST_QUESTION:,} characters. Of a log, give only the error."
        )
    notes = [f"From the manual in {MANUAL}"]
    if run is not None:
        from gpu_buffers.run.startup.process import refusals_as_messages

        from .diagnosis import findings

        with refusals_as_messages():
            found = findings(run) or ["None of the faults that are looked for."]
        notes.append("\n- ".join(["What the run's records show:", *found]))
    try:
        embed = Embedder(model)
    except NoModel as error:
        embed = None
        notes.append(f"{error}. So these are only exact matches of words, flags and messages.")
    print(answer(Index(all_sections(), embed), asked or "A run that does not learn", notes))


def answer(index: Index, question: str, notes: Sequence[str] = ()) -> str:
    ranked = index.search(question)
    text = "\n\n".join([*notes, *unknown_flags(question, index.sections), *([] if ranked else [NOTHING])])
    for section in ranked[:MOST_SECTIONS]:
        if len(longer := f"{text}\n\n=== {section.title} ({section.place})\n\n{section.text}") < MOST_CHARACTERS:
            text = longer
    return text


def unknown_flags(question: str, sections: Sequence[Section]) -> Iterator[str]:
    ours = {flags_in(flag)[0]: flag for section in sections for flag in section.flags if flag.startswith("--")}
    ours |= {flag: flag for flag in ("--help", "--preset")}
    for flag in [flag for flag in dict.fromkeys(flags_in(question)) if flag not in ours][:5]:
        near = [ours[each] for each in difflib.get_close_matches(flag, ours, cutoff=0.7)]
        yield f"No script or command has the flag {flag[:60]}." + f" Did you mean {' or '.join(near)}?" * bool(near)
