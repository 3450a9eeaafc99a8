"""Reading what several commands need of a file. It needs only the standard library."""

import hashlib
import json
from pathlib import Path
from typing import Any


def digest(path: Path | str | None) -> str | None:
    """None if there is no such file."""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if path and Path(path).is_file() else None


def whole_rows(path: Path) -> list[dict[str, Any]]:
    """Of the metrics of a live or killed run, which may end in half a line, or not exist yet."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines if line.strip()]
