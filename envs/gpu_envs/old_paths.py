"""Released module paths and names that have moved, so that imports and pickles which use them go on working."""

import importlib
import importlib.util
import sys
from functools import partial
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# These old paths give the very module, so that setting one of its constants has its effect.
MOVED = {
    "checker": "checking.checks",
    "comparison": "checking.comparison",
    "on_host": "interface.on_host",
    "pools.base": "interface.asynchronous",
    "single_pettingzoo": "views.pettingzoo",
    "statistics": "interface.statistics",
    **{name: f"builtin.{name}" for name in ("classic", "drawing", "games", "particle", "science")},
}
# These give a module of the names in their new homes.
REGROUPED = {
    "adapters.copies": "adapters.gymnasium interface.reading",
    "adapters.parallel": "adapters.pettingzoo",
    "adapters.pool": "adapters.envpool",
    "adapters.workers": "adapters.workers.simulators adapters.workers.supervisor",
    "base": "interface.env interface.batched",
    "factories": "adapters.gymnasium registry adapters.factory",
    "interface": "interface.spaces",
    "pools": "registry",
    "pools.envpool": "adapters.envpool",
    "pools.processes": "adapters.workers.pool adapters.workers.supervisor",
    "pools.together": "adapters.lockstep",
    "pools.worker": "adapters.workers.pool adapters.workers.supervisor",
    "single": "views views.unbatched",
}
RENAMED = {
    "EnvpoolPool": "AsyncEnvpool",
    "ParallelCopy": "PettingZooCopy",
    "Pool": "EnvpoolSimulators",
    "SavedTogether": "LockstepEnv",
    "Single": "UnbatchedEnv",
    "Together": "LockstepEnv",
    "Workers": "WorkerSimulators",
    "outside_factory": "factory_of",
}


def moved_to(path: str) -> str | None:
    """The modules of a package have moved with it."""
    package, _, module = path.partition(".")
    if package in MOVED and importlib.util.find_spec(f"gpu_envs.{MOVED[package]}.{module}".rstrip(".")):
        return f"{MOVED[package]}.{module}".rstrip(".")
    return MOVED.get(path)


def old_submodule(parent: str, name: str) -> ModuleType:
    """For `gpu_envs.base` and the like as attributes, after a bare `import gpu_envs`."""
    if f"{parent}.{name}".removeprefix("gpu_envs.") not in MOVED | REGROUPED:
        raise AttributeError(f"module {parent!r} has no attribute {name!r}")
    return importlib.import_module(f"{parent}.{name}")


class OldPathImporter(Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        is_old = package == "gpu_envs" and name not in sys.modules and (old in REGROUPED or moved_to(old))
        return ModuleSpec(name, self, is_package=True) if is_old else None

    def exec_module(self, module: ModuleType) -> None:
        if home := moved_to(path := module.__name__.removeprefix("gpu_envs.")):
            sys.modules[module.__name__] = importlib.import_module(f"gpu_envs.{home}")
            return
        homes = [vars(importlib.import_module(f"gpu_envs.{home}")) for home in REGROUPED.get(path, "").split()]
        found = {name: value for home in homes for name, value in home.items() if not name.startswith("_")}
        found |= {old: found[new] for old, new in RENAMED.items() if new in found}
        vars(module).update(found | vars(module), __getattr__=partial(old_submodule, module.__name__))


def install() -> None:
    # First, or the __pycache__ that an update leaves in an old folder would make that an empty package.
    sys.meta_path.insert(0, importer := OldPathImporter())
    for name in ("gpu_envs", "gpu_envs.adapters", *(f"gpu_envs.{path}" for path in REGROUPED)):
        if name in sys.modules:  # it is still there, but some of what it held is not
            importer.exec_module(sys.modules[name])
