"""One standalone script per algorithm. `gatherrl copy NAME` hands you one to edit."""

import json
import tomllib
from pathlib import Path
from typing import Any


def task_presets(script: str) -> dict[str, dict[str, Any]]:
    """A shipped script's settings for particular tasks, from presets.toml."""
    presets = tomllib.loads(Path(__file__).with_name("presets.toml").read_text("utf-8")).get(script, {})
    return {
        name: {flag: from_toml(value) for flag, value in (presets.get("short", {}) | flags).items()}
        for name, flags in presets.items()
    }


def from_toml(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else None if value == "None" else value


def standalone(script: Path) -> bytes:
    """A shipped script with its presets written out, so that a copy keeps them whatever a later release has."""
    lines = ["{"]
    for name, flags in task_presets(script.stem).items():
        entries = (f'        "{flag}": {json.dumps(x) if isinstance(x, str) else x},' for flag, x in flags.items())
        lines += [f'    "{name}": {{', *entries, "    },"]
    source = script.read_text("utf-8").replace("from gpu_algos import task_presets\n", "")
    return source.replace(f'task_presets("{script.stem}")', "\n".join([*lines, "}"])).encode()
