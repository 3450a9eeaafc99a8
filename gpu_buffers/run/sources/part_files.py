"""The user's own parts, given to a `flag.Part` as my_file.py:MyPart. A run keeps and watches them."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..startup.flag import Role, Roles

KEY = "parts_sha256"


def file_of(value: Any) -> Path | None:
    place = value.rpartition(":")[0] if isinstance(value, str) else ""
    return Path(place).expanduser() if place.endswith(".py") else None


def files_of(roles: Roles) -> dict[str, Path]:
    """By flag."""
    files = {flag: file_of(getattr(roles.args, flag)) for flag in roles.names(Role.PART)}
    return {flag: path for flag, path in files.items() if path and path.is_file()}


def copy_of(folder: Path, flag: str) -> Path:
    return folder / f"{flag}_part.py"


def describe(sources: Mapping[str, bytes]) -> dict[str, Any]:
    """For config.json."""
    return {KEY: {flag: hashlib.sha256(source).hexdigest() for flag, source in sources.items()}} if sources else {}


def copies_in(folder: Path, config: Mapping[str, Any]) -> dict[str, Path]:
    """By flag. In someone else's config.json, a key that is no name could lead out of the folder."""
    return {flag: copy_of(folder, flag) for flag in config.get(KEY, {}) if flag.isidentifier()}


def from_copies(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """The values of those flags that name the run's own copies."""
    copies = copies_in(folder, config)
    return {flag: f"{path}:{config['args'][flag].rpartition(':')[2]}" for flag, path in copies.items()}


def code_hashes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[str | None, str | None]]:
    """The two configurations' hashes of the script, the simulator and each part that both have."""
    pairs = {name: (old[f"{name}_sha256"], new[f"{name}_sha256"]) for name in ("script", "simulator")}
    return pairs | {flag: (was, new[KEY][flag]) for flag, was in old.get(KEY, {}).items() if flag in new.get(KEY, {})}
