"""What `gatherrl eval` stores, and a report reads: one file for each policy and task."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gpu_buffers.run import RunError
from gpu_buffers.run.logs.transcripts import as_lines
from gpu_buffers.run.messages.errors import notify
from gpu_buffers.run.messages.redaction import redacted
from gpu_buffers.run.sources.inputs import KEY, Inputs, files_of
from gpu_buffers.run.store import folder
from gpu_envs import sources

from ..files import digest

EVALUATIONS = "evaluations"
TASK = ("env_id", "env_kwargs", "simulator_sha256", "episodes", "seed")
_inputs: list[Inputs] = []


@contextlib.contextmanager
def noting_inputs() -> Iterator[None]:
    """Scores that are stored inside it name the modules and data files that simulators have read so far."""
    _inputs.append(Inputs())
    try:
        yield
    finally:
        _inputs.pop().close()


def task_record(env_id: str, kwargs: Mapping[str, Any], simulator: Path | str | None, episodes: int) -> dict[str, Any]:
    """What tells a task from others, but for its seed."""
    record = {"env_id": env_id, "env_kwargs": kwargs, "simulator_sha256": digest(simulator), "episodes": episodes}
    return redacted(json.loads(json.dumps(record, default=str)))


def store(place: Path, record: Mapping[str, Any], transcripts: Sequence[Mapping[str, Any]] = ()) -> None:
    """It replaces an earlier one of the same policy on the same episodes. Transcripts go beside it."""
    record = {**record, **redacted({name: record[name] for name in ("env_id", "env_kwargs")})}
    for inputs in _inputs:
        inputs.follow_simulator(record["env_id"], record["env_kwargs"], None)
        # Those of this command's other tasks are among them, so only what two scores share can be compared.
        read = files_of({KEY: inputs.gathered()}, "simulator")
        record[KEY] = {name: entry | {"at_start": False} for name, entry in read.items()}
    identity = [record.get(name) for name in (*TASK, "checkpoint", "controller")]
    name = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]
    try:
        (place / EVALUATIONS).mkdir(parents=True, exist_ok=True)
        folder.write_json(place / EVALUATIONS / f"{name}.json", record)
        if transcripts:
            with folder.replacing(path := place / EVALUATIONS / f"{name}.jsonl") as file:
                file.write(as_lines(transcripts))
            notify(f"The transcripts are in {path}.")
    except (OSError, RunError):
        notify(f"Cannot write in {place}, so this score is not stored.")


def describe(controller: str) -> dict[str, Any]:
    """What tells it from other controllers, and from an edit of itself."""
    file = sources.find(controller)[1] if ":" in controller else None
    return {"controller": controller, "controller_sha256": digest(file)}
