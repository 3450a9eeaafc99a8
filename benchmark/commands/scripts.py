"""Find, copy and import scripts."""

import importlib.resources
import importlib.util
import secrets
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from gpu_algos import standalone
from gpu_buffers.run import RunError, parse_args
from gpu_envs.adapters.web.tasks import SHIPPED
from gpu_envs.errors import suggest
from gpu_envs.sources import execute_file

from .part_source import PARTS, part_source

APPS = {"web": "contacts", "web-app": "stockroom"}
TEMPLATES = {
    name: Path(__file__).with_name("templates") / file
    for name, file in {"env": "my_sim.py", "compiled": "my_compiled_sim.py"}.items()
}


def shipped_scripts() -> dict[str, Path]:
    folder = Path(str(importlib.resources.files("gpu_algos")))
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def self_contained_scripts() -> dict[str, Path]:
    """Those that train with no flags. The others need teachers, a log or a download."""
    return {
        name: path for name, path in shipped_scripts().items() if name not in ("distill_gpu", "iql_gpu", "grpo_lm_gpu")
    }


def copy(name: str, /, to: Path = Path()) -> None:
    """Write one of GatherRL's scripts or parts into a folder of yours, to run or edit.

    Args:
        name: a script such as ppo_gpu, a part such as rnd, env or compiled for a simulator, web or web-app for an app
        to: a folder, or a file name that ends in .py
    """
    if name in APPS:
        return copy_app(SHIPPED / APPS[name], to / APPS[name] if to.is_dir() else to)
    sources, name = {**shipped_scripts(), **TEMPLATES}, name.removesuffix(".py")
    if name in sources:
        file_name, source = sources[name].name, standalone(sources[name])
    elif name in PARTS:
        file_name, source = f"my_{name.replace('-', '_')}.py", part_source(name).encode()
    else:
        raise RunError(f"There is no script {name!r}, and no such part. {suggest(name, [*sources, *PARTS, *APPS])}")
    target = to if to.suffix == ".py" else to / file_name
    if target.is_file() and target.read_bytes() == source:
        print(f"{target} is here already")
        return
    if target.exists():
        raise RunError(f"{target} exists, and was left as it is: choose another name with --to.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            file.write(source)
    except OSError as error:
        raise RunError(f"Cannot write {target}: {error.strerror}.") from None
    print(f"Wrote {target}")
    if name in PARTS:
        flag, kind = PARTS[name]
        print(f"Use it with --{flag} {shlex.quote(f'{target}:{kind.__name__}')}")


def copy_app(source: Path, target: Path) -> None:
    try:
        shutil.copytree(source, target, copy_function=shutil.copyfile, ignore=shutil.ignore_patterns("__pycache__"))
    except OSError as error:
        raise RunError(f"Cannot write {target}: {error.strerror}. Choose another folder with --to.") from None
    flags = f"--env-id {shlex.quote(f'web:{target}')}"
    if (app := target / "app.py").exists():
        flags += f" --env-kwargs origins=http://127.0.0.1:8000, while `python {shlex.quote(str(app))}` serves it"
    print(f"Wrote {target}. Use it with {flags}")


def find_script(name: str) -> Path:
    """A file, or the name of a shipped script."""
    if Path(name).is_file():
        return Path(name)
    if name in (shipped := shipped_scripts()):
        return shipped[name]
    raise RunError(f"There is no file or script {name!r}. {suggest(Path(name).stem, shipped)}")


def import_script(path: Path) -> ModuleType:
    """Run a script's top level, but not its `__main__` block."""
    module = execute_file(path, f"gatherrl_script_{secrets.token_hex(4)}")
    if missing := [name for name in ("Args", "main") if not hasattr(module, name)]:
        raise RunError(f"{path} is no GatherRL script: it defines no {missing[0]}.")
    return module


def parse_flags(script: ModuleType, flags: Sequence[str]) -> Any:
    return parse_args(script.Args, getattr(script, "PRESETS", None), flags)
