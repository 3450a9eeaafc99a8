"""What `gatherrl eval` stores, and a report reads: one file for each policy and task."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpu_buffers.run import RunError, folder
from gpu_buffers.run.errors import notify

EVALUATIONS = "evaluations"
TASK = ("env_id", "env_kwargs", "simulator_sha256", "episodes", "seed")


def store(place: Path, record: Mapping[str, Any]) -> None:
    """It replaces an earlier one of the same policy on the same episodes."""
    identity = [record.get(name) for name in (*TASK, "checkpoint", "controller")]
    name = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]
    try:
        (place / EVALUATIONS).mkdir(parents=True, exist_ok=True)
        folder.write_json(place / EVALUATIONS / f"{name}.json", record)
    except (OSError, RunError):
        notify(f"Cannot write in {place}, so this score is not stored.")
