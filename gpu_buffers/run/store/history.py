"""What happened to a run between its first step and its last, such that it is no plain seed of its final settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..sources.part_files import code_hashes
from .settings import changed_inputs
from .upgrade import history_of

Event = dict[str, Any]
"""`changed` is script, simulator, a part's flag, a file or total_timesteps; `was` its value until `step`."""


def continued(folder: Path, old: Mapping[str, Any], new: Mapping[str, Any], step: int) -> list[Event]:
    """The history of a run that goes on from `step` with the `new` configuration. From step 0 it starts over."""
    pairs = code_hashes(old, new)
    changes: dict[str, Any] = {name: (was or "")[:8] for name, (was, now) in pairs.items() if was != now}
    changes |= {Path(name).name: entry["sha256"][:8] for name, entry in changed_inputs(old, new).items()}
    if (total := old["args"]["total_timesteps"]) != new["args"]["total_timesteps"]:
        changes["total_timesteps"] = total
    events = [{"changed": name, "was": was, "step": step} for name, was in changes.items()]
    return history_of(folder, old) + events if step else []
