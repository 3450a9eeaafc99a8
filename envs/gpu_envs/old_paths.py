"""Released module paths and names that have moved, so that imports and pickles which use them go on working."""

import importlib
import importlib.util
import sys
from functools import partial
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "adapters.copies": "adapters.gymnasium",
    "adapters.parallel": "adapters.pettingzoo",
    "adapters.pool": "adapters.envpool",
    "adapters.workers": "adapters.workers.simulators adapters.workers.supervisor",
    "base": "interface.env interface.batched",
    "checker": "checking.checks",
    "comparison": "checking.comparison",
    "factories": "adapters.factory adapters.gymnasium",
    "interface": "interface.spaces",
    "on_host": "interface.on_host",
    "pools": "registry",
    "pools.base": "interface.asynchronous",
    "pools.envpool": "adapters.envpool",
    "pools.processes": "adapters.workers.pool adapters.workers.supervisor",
    "pools.together": "adapters.lockstep",
    "pools.worker": "adapters.workers.pool adapters.workers.supervisor",
    "single": "views views.unbatched",
    "single_pettingzoo": "views.pettingzoo",
    "statistics": "interface.statistics",
}
MOVED_INTO_BUILTIN = ("classic", "drawing", "games", "particle", "science")
RENAMED = {
    "EnvpoolPool": "AsyncEnvpool",
    "ParallelCopy": "PettingZooCopy",
    "Pool": "EnvpoolSimulators",
    "SavedTogether": "LockstepEnv",
    "Single": "UnbatchedEnv",
    "Together": "LockstepEnv",
    "Workers": "WorkerSimulators",
}


def new_homes(name: str) -> list[str]:
    """The modules that now hold what this one did."""
    package, _, path = name.partition(".")
    if package != "gpu_envs":
        return []
    if path.partition(".")[0] in MOVED_INTO_BUILTIN and importlib.util.find_spec(f"gpu_envs.builtin.{path}"):
        return [f"gpu_envs.builtin.{path}"]
    return [f"gpu_envs.{home}" for home in MOVED.get(path, "").split()]


def old_submodule(parent: str, name: str) -> ModuleType:
    """For `gpu_envs.base` and the like as attributes, after a bare `import gpu_envs`."""
    if f"{parent}.{name}".removeprefix("gpu_envs.") not in (*MOVED, *MOVED_INTO_BUILTIN):
        raise AttributeError(f"module {parent!r} has no attribute {name!r}")
    return importlib.import_module(f"{parent}.{name}")


class OldPathImporter(Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name not in sys.modules and new_homes(name) else None

    def exec_module(self, module: ModuleType) -> None:
        homes = [vars(importlib.import_module(home)) for home in new_homes(module.__name__)]
        found = {name: value for home in homes for name, value in home.items() if not name.startswith("_")}
        found |= {old: found[new] for old, new in RENAMED.items() if new in found}
        vars(module).update(found | vars(module), __getattr__=partial(old_submodule, module.__name__))


def install() -> None:
    # First, or the __pycache__ that an update leaves in an old folder would make that an empty package.
    sys.meta_path.insert(0, importer := OldPathImporter())
    for name in ("gpu_envs", "gpu_envs.adapters", *(f"gpu_envs.{path}" for path in MOVED)):
        if name in sys.modules:  # it is still there, but some of what it held is not
            importer.exec_module(sys.modules[name])
