"""The conversations of a language model's run."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..messages.errors import RunError
from ..messages.redaction import scrubbed
from ..store.folder import TRANSCRIPTS, replacing

TRAINING, EVALUATION = "training", "evaluation"
Transcript = Mapping[str, Any]


def path_of(run: Path, kind: str) -> Path:
    return run / TRANSCRIPTS / f"{kind}.jsonl"


def without_secrets(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: without_secrets(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(each) for each in value]
    return scrubbed(value) if isinstance(value, str) else value


def as_lines(transcripts: Sequence[Transcript]) -> bytes:
    lines = (json.dumps(without_secrets(each), ensure_ascii=False, default=str) + "\n" for each in transcripts)
    return "".join(lines).encode(errors="backslashreplace")


def read_transcripts(path: Path) -> Iterator[dict[str, Any]]:
    """Up to a line that a killed run left unfinished."""
    with path.open("rb") as file:
        yield from (json.loads(line) for line in file if line.endswith(b"\n"))


def as_text(transcript: Transcript) -> str:
    """Each message under its role."""
    parts = []
    for message in without_secrets(transcript["messages"]):
        calls = (call.get("function", call) for call in message.get("tool_calls", ()))
        said = [message["content"], *(json.dumps(call, ensure_ascii=False) for call in calls if call.get("name"))]
        parts.append("\n".join([f"[{message['role']}]", *["(image)"] * message.get("images", 0), *filter(None, said)]))
    return "".join(x if x.isprintable() or x in "\n\t" else ascii(x)[1:-1] for x in "\n".join(parts))


class TranscriptFiles:
    def __init__(self, run: Path, step: int) -> None:
        """Those after `step` came after the last checkpoint, and the resumed run plays them again."""
        self.run, self.last_step = run, dict[str, int]()
        for kind in (kind for kind in (TRAINING, EVALUATION) if path_of(run, kind).exists()):
            try:
                with replacing(path_of(run, kind)) as file:
                    for each in (each for each in read_transcripts(path_of(run, kind)) if each["step"] <= step):
                        file.write(as_lines([each]))
                        self.last_step[kind] = each["step"]
            except (ValueError, LookupError, TypeError):
                raise RunError(
                    f"{path_of(run, kind)} is damaged. Move it away, and the run goes on without it."
                ) from None

    def write(self, kind: str, step: int, transcripts: Sequence[Transcript]) -> bool:
        """False if that step has them already, as the final evaluation may."""
        if self.last_step.get(kind) == step:
            return False
        self.last_step[kind], path = step, path_of(self.run, kind)
        try:
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                file.write(as_lines([{"step": step, **each} for each in transcripts]))
        except OSError as error:
            raise RunError(f"Could not write {path}: {error.strerror}.") from None
        return True
