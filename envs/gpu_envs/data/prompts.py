"""A JSONL file of prompts: its rows, which of them are held out, and the arguments that make it a task."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ..adapters.factory import Factory, parameters_of
from ..errors import EnvError, TextActions, require_count, require_number
from ..json_lines import read_json_lines, text_in
from ..sources import read_once

MOST_BYTES, MOST_HELD_OUT, USUAL_SHARE = 500_000_000, 500, 0.1
ROLES = ("system", "user", "assistant", "tool")
SPLITS = {"train": "train", "test": "test", "validation": "test"}


@dataclass(frozen=True)
class Settings:
    reward: str | Sequence[str] = ()
    reward_weights: float | Sequence[float] = ()
    tools: str | Sequence[str] = ()
    split: str | None = None
    held_out: float | None = None
    call_seconds: float = 60.0
    concurrency: int = 32
    max_result_characters: int = 4000

    def __post_init__(self) -> None:
        if self.split not in (None, "train", "test", "all"):
            raise EnvError(f"split must be train, test or all, not {self.split!r}.")
        if self.held_out is not None:
            require_number("held_out", self.held_out, low=0)
            if not self.held_out or (self.held_out >= 1 and self.held_out % 1):
                raise EnvError(f"held_out is a share between 0 and 1, or a number of prompts, not {self.held_out}.")
        require_number("call_seconds", self.call_seconds, low=1e-3, high=1e6)
        require_count("concurrency", self.concurrency, minimum=0)
        require_count("max_result_characters", self.max_result_characters)


class Row(NamedTuple):
    line: int
    columns: dict[str, Any]
    """As in the file, `prompt` among them."""
    messages: tuple[dict[str, Any], ...]
    key: bytes
    """The same for equal prompts, and in no order of the file's."""
    split: str | None


def prompts_factory(env_id: str) -> Factory:
    """Only `make_text` can make it."""

    def refuse(**_: Any) -> NoReturn:
        raise TextActions(f"{env_id} is taken for a file of prompts: train it with grpo_lm_gpu.")

    file, held_out = str(Path(env_id).expanduser()), {"split": "test"}
    return Factory(env_id, refuse, parameters_of(Settings), file, evaluation_kwargs=held_out, is_ours=True)


def read_rows(path: Path) -> list[Row]:
    return read_once(
        path, lambda: read_json_lines(path, ("prompt",), ("split",), row_from, MOST_BYTES, as_written=True)
    )


def row_from(line: int, columns: dict[str, Any]) -> Row:
    if isinstance(prompt := columns["prompt"], list) and prompt:
        messages = tuple(map(message_from, prompt))
        if messages[-1]["role"] not in ("user", "tool"):
            raise EnvError("its prompt must end with the user's message. Put the wanted reply in another column.")
    elif isinstance(prompt, str) and text_in(columns, "prompt"):
        messages = ({"role": "user", "content": prompt},)
    else:
        raise EnvError(f"prompt must be a text or a list of messages, not {json.dumps(prompt):.60}.")
    if (split := columns.get("split")) is not None and (split := SPLITS.get(str(split).strip().lower())) is None:
        raise EnvError(f"split must be train, test or validation, not {columns['split']!r:.60}.")
    try:
        said = json.dumps([(each["role"], each["content"].split()) for each in messages], ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise EnvError("its prompt has half of a character, as when an emoji is cut in two.") from None
    return Row(line, columns, messages, hashlib.sha256(said).digest(), split)


def message_from(given: Any) -> dict[str, Any]:
    message = {name: x for name, x in given.items() if x is not None} if isinstance(given, dict) else {}
    if (role := str(message.get("role")).strip().lower()) not in ROLES:
        raise EnvError(f"each message needs a role, one of {', '.join(ROLES)}, and a content: {json.dumps(given):.60}")
    if not isinstance(content := message.get("content", "" if "tool_calls" in message else None), str):
        raise EnvError(f"a message's content must be a text, not {json.dumps(content):.60}.")
    return message | {"role": role, "content": content}


def rows_in_split(rows: Sequence[Row], settings: Settings, path: Path) -> list[Row]:
    """Rows with the same prompt are on the same side. The split follows from the prompts, and not from any seed."""
    if marked := [row for row in rows if row.split == "test"]:
        if settings.held_out:
            raise EnvError(f"{path} marks its own test rows, so it takes no held_out.")
        test, training = {row.key: row.line for row in marked}, [row for row in rows if row.split != "test"]
        if twin := next((row for row in training if row.key in test), None):
            raise EnvError(f"{path}, line {test[twin.key]}: this test prompt is also in training, in line {twin.line}.")
    else:
        keys, wanted = sorted({row.key for row in rows}), settings.held_out
        count = wanted if wanted and wanted >= 1 else math.ceil(round((wanted or USUAL_SHARE) * len(keys), 6))
        held = set(keys[: int(count if wanted else min(count, MOST_HELD_OUT))])
        marked, training = [row for row in rows if row.key in held], [row for row in rows if row.key not in held]
    if not (chosen := {"test": marked, "all": rows}.get(settings.split or "", training)):
        raise EnvError(f"All {len(rows):,} rows of {path} are held out, so none is left for training.")
    if settings.split not in ("test", "all"):
        return list(chosen)
    # A repeated row would narrow an evaluation's interval, and a short evaluation must not favour the file's start.
    distinct = {hashlib.sha256(json.dumps(row.columns, sort_keys=True).encode()).digest(): row for row in chosen}
    return [distinct[digest] for digest in sorted(distinct)]
