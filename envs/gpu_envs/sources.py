"""Find the class or function that an id names, in a user's file or an importable module."""

import hashlib
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from .adapters.scenario import OLD_PACKAGE, supply_old_package
from .errors import EnvError, suggest

T = TypeVar("T")
IMPORTED: dict[Path, tuple[bytes, ModuleType]] = {}
READ: dict[Path, Any] = {}


@dataclass(frozen=True)
class LastResort:
    """Lets imports find modules in a user's folder, but only under names that nothing installed has."""

    folder: str

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.PathFinder.find_spec(name, [self.folder]) if path is None else None


def allow_imports_from(folder: Path) -> None:
    if (finder := LastResort(str(folder.resolve()))) not in sys.meta_path:
        sys.meta_path.append(finder)


def import_module(name: str) -> ModuleType:
    """An installed module, or one in the current folder."""
    allow_imports_from(Path())
    if not all(part.isidentifier() for part in name.split(".")):
        raise EnvError(f"{name!r} is neither a module's name nor a file that ends in .py.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise EnvError(f"There is no module {error.name!r}, installed or in {Path.cwd()}.") from None
        raise EnvError(f"{name} imports {error.name}, which is not installed.") from None


def execute_file(path: Path, module_name: str) -> ModuleType:
    """Run a file's top level as a new module. Unlike an import, it neither reads nor leaves behind any bytecode."""
    if (spec := importlib.util.spec_from_file_location(module_name, path)) is None:
        raise EnvError(f"{path} is no Python file.")
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def import_file(path: Path) -> ModuleType:
    """Once, like an import: an edit during a run must not change the simulator that evaluates it."""
    if path not in IMPORTED:
        IMPORTED[path] = path.read_bytes(), execute_users_file(path)
    return IMPORTED[path][1]


def read_once(path: Path, read: Callable[[], T]) -> T:
    """The same for a file of data."""
    if (place := path.resolve()) not in READ:
        READ[place] = read()
    return READ[place]


def forget_edited_files() -> None:
    """For a new run in the same process, as in a notebook."""
    READ.clear()
    for path, (source, _) in list(IMPORTED.items()):
        if path.is_file() and path.read_bytes() != source:
            del IMPORTED[path]


def execute_users_file(path: Path) -> ModuleType:
    allow_imports_from(path.parent)
    try:
        return execute_file(path, f"gatherrl_simulator_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    except ModuleNotFoundError as error:
        if error.name == OLD_PACKAGE:  # which is seldom installed, but may be in the working folder
            allow_imports_from(Path())
            if not importlib.util.find_spec(OLD_PACKAGE):
                supply_old_package()
            return execute_users_file(path)
        raise EnvError(f"{path.name} imports {error.name}, which is not installed.") from None


def find(env_id: str) -> tuple[Any, str | None]:
    """What `file.py:name` or `module:name` refers to, and the file that it is in."""
    place, _, name = env_id.rpartition(":")
    if not place.endswith(".py"):
        module = import_module(place)
    elif (path := Path(place).expanduser()).is_file():
        module = import_file(path.resolve())
    else:
        raise EnvError(f"There is no file {path.absolute()}.")
    if not callable(found := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise EnvError(f"{place} has no class or function {name!r}. {suggest(name, own)}")
    return found, getattr(module, "__file__", None)
