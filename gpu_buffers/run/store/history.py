"""What happened to a run between its first step and its last, such that it is no plain seed of its final settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..sources.part_files import code_hashes
from .settings import changed_inputs

Event = dict[str, Any]
"""`changed` is script, simulator, a part's flag, a file or total_timesteps; `was` its value until `step`."""


def history_of(folder: Path, config: Mapping[str, Any]) -> list[Event]:
    """A folder of version 0.1 has no record, but it kept each script that it ran before its last."""
    if "history" in config:
        return list(config["history"])
    places = folder.absolute().parents[:2] if "member" in config else [folder]
    kept = sorted(path for place in places for path in place.glob(f"script.{'[0-9a-f]' * 8}.py"))
    return [{"changed": "script", "was": path.name.split(".")[1], "step": None} for path in kept]


def continued(folder: Path, old: Mapping[str, Any], new: Mapping[str, Any], step: int) -> list[Event]:
    """The history of a run that goes on from `step` with the `new` configuration. From step 0 it starts over."""
    pairs = code_hashes(old, new)
    changes: dict[str, Any] = {name: (was or "")[:8] for name, (was, now) in pairs.items() if was != now}
    changes |= {Path(name).name: entry["sha256"][:8] for name, entry in changed_inputs(old, new).items()}
    if (total := old["args"]["total_timesteps"]) != new["args"]["total_timesteps"]:
        changes["total_timesteps"] = total
    events = [{"changed": name, "was": was, "step": step} for name, was in changes.items()]
    return history_of(folder, old) + events if step else []
