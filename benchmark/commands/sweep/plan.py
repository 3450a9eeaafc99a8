"""From a sweep to its jobs. Every script has judged its flags by then, and nothing has been written."""

import ast
import contextlib
import hashlib
import io
import json
import os
import re
import typing
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from gpu_buffers.run import RunError
from gpu_buffers.run.logs.trackers import EXP_NAME
from gpu_buffers.run.messages.redaction import redacted, without_literals
from gpu_buffers.run.run import check_common_flags
from gpu_buffers.run.sources import part_files
from gpu_buffers.run.sources.inputs import edited_since
from gpu_buffers.run.startup.flag import Role, spell
from gpu_buffers.run.startup.parsing import field_values
from gpu_buffers.run.store import folder
from gpu_buffers.run.store.upgrade import roles_of
from gpu_envs import EnvError
from gpu_envs.registry import factory_of
from gpu_envs.sources import allow_imports_from

from ..files import digest
from ..scripts import find_script, import_script, parse_flags, shipped_scripts
from .file import SearchOptions, Setting, read_sweep, require_distinct
from .job import SECRET_FLAGS, Job

MANIFEST, SEARCH = "sweep.json", "search"
# These change neither what a run learns nor what it reports.
INCIDENTAL = frozenset(
    "device execution run_dir checkpoint_seconds allow_changed_code progress track wandb_project_name "
    "wandb_entity tensorboard seed keep_checkpoints capture_video".split()
)
WANDB_NAME_LENGTH = 64


@dataclass(frozen=True)
class Search:
    """One script, environment and setting that has ranges."""

    setting: Setting
    options: SearchOptions
    jobs_for: Callable[[Setting, Path], list[Job]]
    """Under that folder."""
    directory: Path
    whole_numbers: set[str]
    """The flags that take them."""
    position: int
    """Of its final runs among the plan's other jobs."""

    def jobs(self, flags: Mapping[str, Any], out: Path, seeds: list[int] | None = None) -> list[Job]:
        name = " ".join([self.setting.name, *(f"{name}={value}" for name, value in flags.items())]).strip()
        own = replace(self.setting, name=name, flags={**self.setting.flags, **flags}, seeds=seeds or self.setting.seeds)
        with contextlib.chdir(self.directory):
            return self.jobs_for(own, out)

    def extremes(self) -> list[dict[str, Any]]:
        """Every flag at its first value, and then each other end or choice in turn."""
        values = {n: x if isinstance(x, list) else [x["low"], x["high"]] for n, x in self.setting.ranges.items()}
        first = {name: each[0] for name, each in values.items()}
        return [first, *(first | {name: value} for name, each in values.items() for value in each[1:])]


@dataclass(frozen=True)
class Plan:
    out: Path
    jobs: list[Job]
    sources: dict[Path, bytes]
    """The scripts' copies that are to be written."""
    slurm: dict[str, Any]
    originals: dict[Path, Path] = field(default_factory=dict)
    searches: list[Search] = field(default_factory=list)

    def unfinished(self) -> list[Job]:
        """Every method's first seed, then every second: a change in the machine's load then falls on all alike."""
        seeds_before: Counter[Path] = Counter()
        turns = []
        for job in self.jobs:
            turns.append(seeds_before[job.folder.parent])
            seeds_before[job.folder.parent] += 1
        return [
            job for _, job in sorted(zip(turns, self.jobs, strict=True), key=lambda pair: pair[0]) if not job.finished
        ]

    def write(self) -> None:
        """The manifest tells a report which runs there should be, even if some never start."""
        for path, source in self.sources.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists() or path.read_bytes() != source:
                with folder.replacing(path) as file:
                    file.write(source)
        runs = [
            {"folder": job.folder.relative_to(self.out).as_posix(), "title": job.title, "setting": job.setting}
            for job in self.jobs
        ]
        folder.write_json(self.out / MANIFEST, {"format": folder.FORMAT, "runs": runs})


def make_plan(file: Path, out: Path, track: bool = False) -> Plan:
    sweep = read_sweep(file)
    plan, directory = Plan(out.absolute(), [], {}, sweep.slurm), file.absolute().parent
    with contextlib.chdir(directory):  # the file's paths start beside it
        scripts = [find_script(name).absolute() for name in sweep.scripts]
        require_distinct([script.stem for script in scripts], "The list of scripts' names")
        for name, script in zip(sweep.scripts, scripts, strict=True):
            if script not in shipped_scripts().values():
                allow_imports_from(script.parent)
            try:
                module = import_script(script)
            except (SyntaxError, ImportError, NameError) as error:
                raise RunError(f"{script} cannot be imported: {error}") from None
            source = same_code_as_before(plan.out, script, without_literals(script.read_bytes(), defaults_of(module)))
            copy = plan.out / "scripts" / hashlib.sha256(source).hexdigest()[:12] / script.name
            plan.sources[copy], plan.originals[copy] = source, script
            jobs_for = partial(jobs_of, script, copy, module, file.stem, track)
            hints = typing.get_type_hints(module.Args)
            whole = {flag for flag, hint in hints.items() if int in (hint, *typing.get_args(hint))}
            for setting in (setting for setting in sweep.settings if name in setting.scripts):
                try:
                    if not setting.ranges:
                        plan.jobs.extend(jobs_for(setting, plan.out))
                        continue
                    plan.searches.append(
                        search := Search(setting, sweep.search, jobs_for, directory, whole, len(plan.jobs))
                    )
                    for flags in search.extremes():
                        search.jobs(flags, plan.out)
                except (RunError, EnvError) as error:
                    raise RunError(f"{file}, for {f'{script.name} {setting.name}'.strip()}: {error}") from None
    require_distinct([str(job.folder) for job in plan.jobs], "The list of runs")
    return plan


def defaults_of(module: ModuleType) -> dict[str, Any]:
    return field_values(module.Args())


def same_code_as_before(out: Path, script: Path, source: bytes) -> bytes:
    """The script, or an earlier copy of it that differs only in comments, docstrings and layout."""
    copies = {path: path.read_bytes() for path in out.glob("scripts/*/*.py") if path.name == script.name}
    if source in copies.values():
        return source
    intact = [path for path, text in copies.items() if hashlib.sha256(text).hexdigest().startswith(path.parent.name)]
    with contextlib.suppress(SyntaxError, ValueError):  # its import says what is wrong
        for path in sorted(intact, key=lambda path: -path.stat().st_mtime):
            if code_of(copies[path]) == code_of(source):
                return copies[path]
    return source


def code_of(source: bytes) -> str:
    for node in ast.walk(tree := ast.parse(source)):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [x for x in body if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))]
    return ast.dump(tree)


def jobs_of(
    script: Path, copy: Path, module: ModuleType, sweep: str, track: bool, setting: Setting, out: Path
) -> list[Job]:
    values = {"progress": False, **setting.flags, **({"track": True} if track else {})}
    args = parse_quietly(module, as_flags(values, module))
    check_common_flags(args)
    # The script's copy has placeholders for the secrets that it spells out, so its runs get those as flags.
    text = script.read_bytes()
    values |= {n: getattr(args, n) for n, x in defaults_of(module).items() if without_literals(text, {n: x}) != text}
    flags = as_flags(values, module)
    shipped = script in shipped_scripts().values()
    files = simulator_files(args.env_id, args.env_kwargs) + ([] if shipped else [script])
    roles = roles_of(args)
    files += [path.absolute() for path in part_files.files_of(roles).values()]
    args = SimpleNamespace(**redacted(vars(args)))
    watched = {path: digest(path) for path in sorted(with_neighbours(files) - {script})}

    # Whatever decides a result is in its folder's name, so that an edit leads to new runs and leaves the old ones.
    decisive = {name: value for name, value in vars(args).items() if name not in {*INCIDENTAL, *roles.names(Role.FREE)}}
    identity = json.dumps([copy.parent.name, list(watched.values()), decisive], sort_keys=True, default=str)
    while True:
        version = hashlib.sha256(identity.encode()).hexdigest()[:10]
        place = out / slug(script.stem) / slug(args.env_id) / f"{slug(setting.name or 'default')}-{version}"
        if not (edits := edits_since_runs_in(place)):
            break
        identity = json.dumps([version, edits], sort_keys=True)

    names = [sweep, script.stem, args.env_id, setting.name]
    variables = {
        "WANDB_RUN_GROUP": f"{' '.join(filter(None, names[1:]))[: WANDB_NAME_LENGTH - 11]} {version}",
        EXP_NAME: " ".join(filter(None, (script.stem, setting.name))),
        "WANDB_TAGS": ",".join(name.replace(",", ";")[:WANDB_NAME_LENGTH] for name in names if name),
    }
    if not shipped:
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, (str(script.parent), os.environ.get("PYTHONPATH"))))
    shown, variable = as_flags(redacted(values), module), ""
    if shown != flags:
        os.environ[variable := SECRET_FLAGS + version] = json.dumps(flags)
    about, rest = (copy, shown, args.env_id, args.env_kwargs, setting.name), (Path.cwd(), variables, watched, variable)
    return [Job(*about, seed, place / f"seed-{seed}", *rest) for seed in setting.seeds]


def edits_since_runs_in(place: Path) -> dict[str, str]:
    """Only a run can tell which files it opens. These are the hashes of those that differ today."""
    edits: dict[str, str] = {}
    for run in place.glob("seed-*/"):
        with contextlib.suppress(RunError, OSError):
            edits |= edited_since(folder.read_config(run))
    return edits


def as_flags(values: Mapping[str, Any], module: ModuleType) -> tuple[str, ...]:
    """A text stays in one word with its flag, so that it cannot pass for another flag."""
    words, hints = [], typing.get_type_hints(module.Args)
    for name, value in values.items():
        if not isinstance(value, list):
            words.append(f"{spell(name)}={json.dumps(value, ensure_ascii=False) if name == 'env_kwargs' else value}")
        elif typing.get_origin(hints.get(name)) is tuple and all(type(each) in (int, float) for each in value):
            words += [spell(name), *map(str, value)]
        else:
            raise RunError(f"{name} cannot be {value}. Values to try in turn go under [grid].")
    return tuple(words)


def parse_quietly(module: ModuleType, flags: tuple[str, ...]) -> Any:
    said = io.StringIO()
    try:
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            return parse_flags(module, flags)
    except SystemExit:  # tyro's way to refuse a value
        words = re.sub(r"\x1b\[[\d;]*m|[─│╭╮╰╯]", " ", said.getvalue()).split()
        raise RunError(" ".join(words).partition(" For full helptext")[0][:400]) from None


def simulator_files(env_id: str, kwargs: Mapping[str, Any]) -> list[Path]:
    """The user's simulator, and files that its arguments name. A wrong id or argument is refused."""
    files = [value for value in kwargs.values() if isinstance(value, str) and os.path.isfile(value)]
    factory = factory_of(env_id)
    factory.split(kwargs)
    files += [factory.source_file] if factory.source_file else []
    return [Path(file).absolute() for file in files]


def with_neighbours(files: list[Path]) -> set[Path]:
    """The files, and the modules and packages beside them that they import, however indirectly."""
    found: set[Path] = set()
    while files:
        if (file := files.pop()) in found:
            continue
        found.add(file)
        nodes: list[ast.AST] = []
        with contextlib.suppress(SyntaxError, ValueError):
            nodes += ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else []
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
        for beside in {file.parent / name.partition(".")[0] for name in names}:
            files += [path for path in (beside.with_suffix(".py"), *beside.rglob("*.py")) if path.is_file()]
    return found


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9=+-]+", "_", text)[-60:].strip("_-") or "_"
