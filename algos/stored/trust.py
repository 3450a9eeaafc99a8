"""Whether the code that a run folder holds or names is the user's own. Nothing of the folder's runs to find out.

It is if GatherRL ships it, if this account has trained with it or trusted it, or if it is in the working folder and did
not arrive there with the run.
"""

import contextlib
import functools
import glob
import hashlib
import importlib
import importlib.machinery
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gpu_algos import standalone
from gpu_buffers.run import RunError
from gpu_buffers.run.sources import part_files, trusted_code
from gpu_buffers.run.sources.file_watch import is_installed
from gpu_buffers.run.sources.inputs import texts_in
from gpu_buffers.run.store import folder, released_scripts
from gpu_envs import registry
from gpu_envs.adapters.web.tasks import TASKS, code_files

SHIPPED = Path(__file__).parents[1]
ARRIVAL_SECONDS = 2.0
SIMULATORS = ("gpu_envs", "gymnasium", "gym", "pettingzoo")


def is_shipped(source: bytes) -> bool:
    return bool(released_scripts.released_name(source)) or trusted_code.fingerprint(source) in todays_fingerprints()


@functools.cache
def todays_fingerprints() -> set[str]:
    """Of each script as it is installed, and as `gatherrl copy` writes it."""
    return {trusted_code.fingerprint(x) for path in SHIPPED.glob("*.py") for x in (path.read_bytes(), standalone(path))}


def require_own(run: Path, trust: bool = False, simulator: bool = True) -> None:
    """Refuse a folder with code of someone else's, or with `trust` make it the user's from now on."""
    foreign = dict(Opening(run, folder.read_config(run)).foreign(simulator))
    if trust:
        policy = run / folder.POLICY
        trusted_code.remember(*foreign.values(), *([policy.read_bytes()] if policy.is_file() else []))
    elif foreign:
        raise refusal(run, "; ".join(foreign))


def refusal(run: Path, what: str) -> RunError:
    return RunError(
        f"Opening {run} would run code that is not known to be yours: {what}. If you trust its author, add --trust, "
        f"as in `gatherrl eval {shlex.quote(str(run))} --trust`. Once is enough for all runs with this code."
    )


class Opening:
    def __init__(self, run: Path, config: Mapping[str, Any]) -> None:
        self.run, self.config, self.home = run.resolve(), config, Path.cwd().resolve()
        self.arrival = (run / folder.CONFIG).lstat().st_ctime

    def foreign(self, simulator: bool) -> Iterator[tuple[str, bytes]]:
        """Each in words, and as `trusted_code` would have it."""
        args, script = self.config["args"], self.run / folder.SCRIPT
        flags = args | part_files.from_copies(self.run, self.config)
        # Any flag may name a part, whatever roles the folder says that they have.
        parts = {flag: part_files.file_of(value) for flag, value in flags.items() if flag != "env_id"}
        code = {script: self.config.get("script")}
        code |= {path: part_files.file_of(args[flag]) for flag, path in parts.items() if path}
        imports = False
        for path, original in code.items():
            if path.is_file() and not is_shipped(source := path.read_bytes()):
                imports = True
                if not (trusted_code.is_known(source) or self.has_copy(source, Path(str(original)))):
                    yield f"its {path.name}", source
        task = trusted_code.task_of(self.config)
        model = trusted_code.code_of_model(args.get("model"))
        if args.get("trust_remote_code") and not trusted_code.is_known(model):
            yield f"the code of the model {args.get('model')}", model
        for env_id, kwargs in tasks_in(args["env_id"], self.config["env_kwargs"]) if simulator else ():
            imports |= env_id.partition(":")[0] not in registry.PREFIXES or env_id.startswith("pettingzoo:")
            imports |= env_id.count(":") > 1 or (env_id.startswith("web:") and bool(kwargs.get("origins")))
            yield from self.of_simulator(env_id, kwargs, task)
        # Python then looks in the working folder for whatever it cannot import, also for a library's optional extras.
        has_travelled = not trusted_code.is_known(trusted_code.run_at(self.run, self.config))
        for path in filter(self.came_with_run, self.modules_at_home() if imports and has_travelled else ()):
            source = path.read_bytes()
            if not (
                is_shipped(source)
                or trusted_code.is_known(source)
                or trusted_code.is_known(trusted_code.place_of(path))
            ):
                yield f"{path.relative_to(self.home)}, which came with it", source

    def of_simulator(self, env_id: str, kwargs: Mapping[str, Any], task: bytes) -> Iterator[tuple[str, bytes]]:
        (prefix, _, rest), (place, _, name) = env_id.partition(":"), env_id.rpartition(":")
        files = [part_files.file_of(text) for text in (f"{rest}:", env_id, *texts_in(kwargs))]
        is_web = prefix == "web" and not (Path("web.py").is_file() and rest.isidentifier() and not Path(rest).is_dir())
        module = {"gym": rest.rpartition(":")[0], "pettingzoo": rest}.get(prefix, "")
        if is_web:
            files += [Path(str(kwargs.get("tasks") or Path(rest, TASKS))).expanduser(), Path(rest, TASKS).expanduser()]
            # Only a task on a listed origin has commands and functions, and `copies` goes into their words.
            if kwargs.get("origins"):
                if not trusted_code.is_known(task):
                    yield f"the tasks of {env_id}, which may reach {kwargs['origins']} and run commands", task
                named, beside = code_files(rest, kwargs.get("tasks"))
                files += [*named, *filter(self.came_with_run, beside)]
        elif prefix in registry.PREFIXES and prefix != "web":
            files += [part_files.file_of(rest), *module_files(module)]
        elif not (place.endswith(".py") or registry.is_prompt_file(env_id)):
            files += (own := module_files(place))
            if not (own or trusted_code.is_known(task) or is_harmless(place, name)):
                yield f"{env_id}, which it names as its simulator", task
        for file in dict.fromkeys(file for file in files if file and file.is_file()):
            if not self.is_own_simulator(file, source := file.read_bytes()):
                yield f"{file}, which it names as its simulator", source
        if not trusted_code.is_known(task):  # the user's own simulator may unpickle what it is handed
            for text in texts_in(kwargs):
                if text and os.path.exists(text) and Path(text).resolve().is_relative_to(self.run):
                    yield f"{text}, which it hands to its simulator", task

    def is_own_simulator(self, file: Path, source: bytes) -> bool:
        if trusted_code.is_known(source) or trusted_code.is_known(trusted_code.place_of(file)):
            return True
        # Being at home is not enough, or a folder could call any function of the user's.
        recorded = [self.config["simulator_sha256"], *(x["sha256"] for x in self.config.get("inputs", {}).values())]
        on_the_path = any(file.resolve().is_relative_to(place) for place in import_folders())
        is_beside = on_the_path or self.is_at_home(file)
        was_used = hashlib.sha256(source).hexdigest() in recorded or file.name == "__init__.py" or not any(recorded)
        return was_used and is_beside and not self.came_with_run(file)

    def has_copy(self, source: bytes, original: Path) -> bool:
        pattern = f"*/{glob.escape(original.name)}" if original.suffix == ".py" else "*.py"
        for path in (original, *self.home.glob("*.py"), *self.home.glob(pattern)):
            with contextlib.suppress(OSError):
                is_own = self.is_at_home(path) and not self.came_with_run(path)
                if is_own and trusted_code.fingerprint(path.read_bytes()) == trusted_code.fingerprint(source):
                    return True
        return False

    def is_at_home(self, path: Path) -> bool:
        """In the working folder, but not under that entry of it which holds the run."""
        holders = [place for place in (self.run, *self.run.parents) if place.parent == self.home]
        return (real := path.resolve()).is_relative_to(self.home) and not any(map(real.is_relative_to, holders))

    def came_with_run(self, path: Path) -> bool:
        """An archive can set when a file was modified, but not when its status last changed."""
        return path.resolve().is_relative_to(self.run) or abs(path.stat().st_ctime - self.arrival) < ARRIVAL_SECONDS

    def modules_at_home(self) -> list[Path]:
        found = [*self.home.glob("*/__init__.py"), *(path for path in self.home.iterdir() if is_module(path))]
        return sorted(path for path in found if path.is_file())


def is_module(path: Path) -> bool:
    return path.name.endswith(tuple(importlib.machinery.all_suffixes())) and path.name.partition(".")[0].isidentifier()


def import_folders() -> list[Path]:
    """Those that the user has put on Python's path. The working folder is there by itself."""
    return [real for place in sys.path if (real := Path(place).resolve()) not in (Path.cwd(), *Path.cwd().parents)]


def tasks_in(env_id: str, kwargs: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Those that are not built in."""
    if env_id == "mixture":
        for each in kwargs.get("tasks", ()):
            yield from tasks_in(*each)
    elif ":" in env_id or registry.is_prompt_file(env_id):
        yield env_id, kwargs


def module_files(name: str) -> list[Path]:
    """What importing it would run of the working folder's, or of another that holds no installed packages."""
    files: list[Path] = []
    places: Any = [*sys.path, os.getcwd()]
    for part in name.split(".") if name else ():
        if not places or not (spec := importlib.machinery.PathFinder.find_spec(part, list(places))):
            break
        files += [Path(spec.origin)] if spec.origin and not is_installed(spec.origin) else []
        places = getattr(spec.submodule_search_locations, "_path", spec.submodule_search_locations)
    return files


def is_harmless(module: str, name: str) -> bool:
    """Of what is installed, only an environment's class is: `os:system` would be a simulator too."""
    if module.partition(".")[0] in sys.stdlib_module_names or "__main__" in module:
        return False
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, TypeError, ValueError):
        return True  # making it says what is missing
    bases = found.__mro__ if isinstance(found, type) else ()
    return any(base.__module__.partition(".")[0] in SIMULATORS and base.__name__.endswith("Env") for base in bases)
