"""Released module paths that are now under `commands`, for imports and for the pickled jobs in Slurm's queue."""

import importlib.util
import re
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAMES = "capture|check|check_env|evaluate|export|hub|intervals|my_sim|report|scripts|sweep|trained|video"
OLD_PATH = re.compile(rf"gpu_benchmark\.(speed\.num_envs|({NAMES})(\.\w+)?)")


def new_path(old: str) -> str:
    return old.replace("gpu_benchmark.", "gpu_benchmark.commands.").replace(".speed.", ".")


class OldPathImporter(Loader):
    """An old path gives the very module that the new one does."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if OLD_PATH.fullmatch(name) and importlib.util.find_spec(new_path(name)) else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(new_path(module.__name__))
