"""One standalone script per algorithm. `gatherrl copy NAME` hands you one to edit."""

import importlib.resources
import tomllib
from typing import Any


def task_presets(script: str) -> dict[str, dict[str, Any]]:
    """A shipped script's settings for particular tasks, from presets.toml."""
    presets = tomllib.loads(importlib.resources.files(__name__).joinpath("presets.toml").read_text("utf-8"))[script]
    return {
        name: {flag: tuple(value) if isinstance(value, list) else value for flag, value in flags.items()}
        for name, flags in presets.items()
    }
