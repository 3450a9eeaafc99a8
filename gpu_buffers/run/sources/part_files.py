"""The user's own parts, given as `--bonus my_file.py:MyPart`. A run keeps and watches them as it does its script."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..store.folder import replacing
from . import ledger

FLAGS = ("bonus", "augmentation", "encoder")
KEY = "parts_sha256"


def file_of(value: Any) -> Path | None:
    place = value.rpartition(":")[0] if isinstance(value, str) else ""
    return Path(place).expanduser() if place.endswith(".py") else None


def files_of(args: Any) -> dict[str, Path]:
    """By flag."""
    files = {flag: file_of(getattr(args, flag, None)) for flag in FLAGS}
    return {flag: path for flag, path in files.items() if path and path.is_file()}


def copy_of(folder: Path, flag: str) -> Path:
    return folder / f"{flag}_part.py"


def describe(sources: Mapping[str, bytes]) -> dict[str, Any]:
    """For config.json."""
    return {KEY: {flag: hashlib.sha256(source).hexdigest() for flag, source in sources.items()}} if sources else {}


def write_copies(folder: Path, sources: Mapping[str, bytes]) -> None:
    """An earlier version is kept, under the start of its hash."""
    for flag, source in sources.items():
        path = copy_of(folder, flag)
        if path.exists() and (earlier := path.read_bytes()) != source:
            path.replace(path.with_suffix(f".{hashlib.sha256(earlier).hexdigest()[:8]}.py"))
        with replacing(path) as file:
            file.write(source)
        ledger.remember(source)


def from_copies(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """The values of those flags that name the run's own copies."""
    copies = {flag: copy_of(folder, flag) for flag in FLAGS if flag in config.get(KEY, {})}
    return {flag: f"{path}:{config['args'][flag].rpartition(':')[2]}" for flag, path in copies.items()}


def code_hashes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[str | None, str | None]]:
    """The two configurations' hashes of the script, the simulator and each part that both have."""
    pairs = {name: (old[f"{name}_sha256"], new[f"{name}_sha256"]) for name in ("script", "simulator")}
    return pairs | {flag: (was, new[KEY][flag]) for flag, was in old.get(KEY, {}).items() if flag in new.get(KEY, {})}
