"""A sweep file, read and checked. Nothing here knows a script's flags."""

import itertools
import json
import math
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpu_buffers.run import RunError
from gpu_buffers.run.messages.redaction import redacted
from gpu_buffers.run.run import MAX_SEED
from gpu_buffers.run.startup.parsing import parse_env_kwargs, parse_value
from gpu_envs.errors import suggest
from gpu_envs.text_files import read_text

KEYS = ("scripts", "env_ids", "seeds", "flags", "grid", "settings", "slurm", "ranges", "search")
SET_BY_SWEEP = {"seed": "give `seeds` at the top", "run_dir": "give the sweep --out", "help": "remove it"}
SLURM_TEXTS = ("partition", "account", "qos", "constraint", "exclude", "gres", "mem")
SLURM_COUNTS = ("minutes", "cpus", "gpus")
MOST_RUNS = 100_000


@dataclass(frozen=True)
class Setting:
    name: str
    """Empty if the file has neither settings nor a grid."""
    flags: dict[str, Any]
    seeds: list[int]
    scripts: list[str]
    """Those of the sweep that it is for."""
    ranges: dict[str, Any] = field(default_factory=dict)
    """The flags to search for: each a list of choices, or `low`, `high` and perhaps `log`."""


@dataclass(frozen=True)
class SearchOptions:
    trials: int = 20
    seeds: int = 1
    score: str = "return"
    lower_is_better: bool = False
    prune: bool = True


@dataclass(frozen=True)
class Sweep:
    scripts: list[str]
    settings: list[Setting]
    """One for each environment, named setting and point of the grid."""
    slurm: dict[str, Any]
    search: SearchOptions = field(default_factory=SearchOptions)


def read_sweep(path: Path) -> Sweep:
    text = read_text(path)
    try:
        document = tomllib.loads(text, parse_float=number)
        redacted(document)
        return interpret(document)
    except (tomllib.TOMLDecodeError, RunError) as error:
        raise RunError(f"{path}: {error}") from None


def number(text: str) -> float:
    """1e6 is an integer, as on the command line."""
    value = parse_value(text.replace("_", ""))
    return value if isinstance(value, int) else float(text)


def interpret(document: Mapping[str, Any]) -> Sweep:
    top = table(document, "the file")
    require_known(top, KEYS, "There is no key {}. A script's flags go under [flags].")
    if "scripts" not in top:
        raise RunError('It names no script: add a line such as scripts = ["ppo_gpu"].')
    scripts, seeds = texts(top["scripts"], "scripts"), seeds_of(top.get("seeds", 1))
    environments = [{"env_id": name} for name in texts(top["env_ids"], "env_ids")] if "env_ids" in top else [{}]
    common, axes = flags_of(top.get("flags", {}), "[flags]"), grid_axes(top.get("grid", {}))
    named = top.get("settings") or {"": {}}
    if not isinstance(named, dict):
        raise RunError("Each setting is a table with a name, such as [settings.small].")

    alternatives, varied = [], {name for axis in axes for name in axis[0][1]}
    for name, given in named.items():
        given = table(given, where := f"[settings.{name}]")
        ranges = ranges_of(top.get("ranges", {})) | ranges_of(given.pop("ranges", {}))
        own = flags_of(given, where)
        if twice := ranges.keys() & {*own, *varied}:
            raise RunError(f"{min(twice)} has a range, and also a value in {where} or [grid]: keep one.")
        own_seeds = seeds_of(own.pop("seeds")) if "seeds" in own else seeds
        own_scripts = texts(own.pop("scripts"), f"scripts in {where}") if "scripts" in own else scripts
        require_known(own_scripts, scripts, "A setting is for {}, which is not among the scripts at the top.")
        if "env_ids" in top and "env_id" in {*common, *own, *varied}:
            raise RunError("It has both env_ids and an env-id flag: keep one.")
        if twice := own.keys() & varied - {"env_kwargs"}:
            raise RunError(f"{where} and [grid] both set {min(twice)}: keep one.")
        alternatives.append(Setting(name, own, own_seeds, own_scripts, ranges))
    if "search" in top and not any(each.ranges for each in alternatives):
        raise RunError("[search] has nothing to search: add [ranges], or ranges in a setting.")
    if idle := [script for script in scripts if not any(script in each.scripts for each in alternatives)]:
        raise RunError(f"No setting is for {idle[0]}: add one with scripts = [{json.dumps(idle[0])}], and no flags.")
    runs = len(environments) * math.prod(map(len, axes)) * sum(len(x.seeds) * len(x.scripts) for x in alternatives)
    if runs > MOST_RUNS:
        raise RunError(f"It asks for {runs:,} runs, and the limit is {MOST_RUNS:,}.")

    settings = []
    for each, environment, point in itertools.product(alternatives, environments, itertools.product(*axes)):
        label = " ".join(filter(None, [each.name, *(label for label, _ in point)])).strip()
        flags = merge(common, environment, each.flags, *(flags for _, flags in point))
        settings.append(replace(each, name=label, flags=flags))
    return Sweep(scripts, settings, slurm_of(top.get("slurm", {})), search_of(top.get("search", {})))


def table(value: Any, where: str) -> dict[str, Any]:
    """With underscores for hyphens in its keys."""
    if not isinstance(value, dict):
        raise RunError(f"{where} must be a table, not {value!r}.")
    names = [key.removeprefix("--").replace("-", "_") for key in value]
    require_distinct(names, where)
    return dict(zip(names, value.values(), strict=True))


def require_known(given: Iterable[str], known: Iterable[str], message: str) -> None:
    for key in given:
        if key not in known:
            raise RunError(f"{message.format(repr(key))} {suggest(key, known)}")


def require_distinct(values: list[Any], where: str) -> None:
    seen = set()
    for text in map(repr, values):
        if text in seen:
            raise RunError(f"{where} has {text} twice.")
        seen.add(text)


def texts(value: Any, key: str) -> list[str]:
    values = [value] if isinstance(value, str) else value
    if not isinstance(values, list) or not values or not all(isinstance(each, str) and each for each in values):
        raise RunError(f"{key} must be a list of names in quotes, not {value!r}.")
    require_distinct(values, key)
    return values


def seeds_of(value: Any) -> list[int]:
    seeds = list(range(1, value + 1)) if type(value) is int and value <= MOST_RUNS else value
    if not isinstance(seeds, list) or not seeds or not all(type(s) is int and 0 <= s <= MAX_SEED for s in seeds):
        raise RunError(f"seeds must be a count such as 10, or a list such as [1, 2, 3], not {value!r}.")
    require_distinct(seeds, "seeds")
    return seeds


def flags_of(value: Any, where: str) -> dict[str, Any]:
    flags = table(value, where)
    for name, given in flags.items():
        if name in SET_BY_SWEEP:
            raise RunError(f"{where} cannot set {name}: {SET_BY_SWEEP[name]}.")
        if not name.isidentifier():
            raise RunError(f"{where} has the key {name!r}, which is no flag.")
        if name == "env_kwargs":
            flags[name] = parse_env_kwargs([given]) if isinstance(given, str) else table(given, f"{name} in {where}")
        elif isinstance(given, dict):
            raise RunError(f"{name} in {where} cannot be a table.")
        try:
            json.dumps(flags[name], allow_nan=False)
        except (TypeError, ValueError):
            raise RunError(f"{name} in {where} must hold text, finite numbers, true or false, not {given}.") from None
    return flags


def grid_axes(value: Any) -> list[list[tuple[str, dict[str, Any]]]]:
    """The values of each, as a label and flags."""
    grid = table(value, "[grid]")
    axes = {(False, name): values for name, values in grid.items() if name != "env_kwargs"}
    axes |= {(True, name): v for name, v in table(grid.get("env_kwargs", {}), "env-kwargs in [grid]").items()}
    choices = []
    for (of_environment, name), values in axes.items():
        if not isinstance(values, list) or not values:
            raise RunError(f"{name} in [grid] must be a list of values. A single value goes under [flags].")
        require_distinct(values, f"{name} in [grid]")
        flags = [
            flags_of({"env_kwargs": {name: each}} if of_environment else {name: each}, "[grid]") for each in values
        ]
        # Another argument makes another environment, and is no way to train, so it is no part of the label.
        labels = ["" if of_environment or name == "env_id" else f"{name}={redacted(each, name)}" for each in values]
        choices.append(list(zip(labels, flags, strict=True)))
    return choices


def ranges_of(value: Any) -> dict[str, Any]:
    ranges = table(value, "ranges")
    for name, given in ranges.items():
        if isinstance(given, list) and given and all(isinstance(each, str | int | float) for each in given):
            require_distinct(given, f"The range of {name}")
        elif (
            not isinstance(given, dict)
            or not {"low", "high"} <= given.keys() <= {"low", "high", "log"}
            or not all(type(given[end]) in (int, float) and math.isfinite(given[end]) for end in ("low", "high"))
            or given.get("log", False) not in (True, False)
            or not (0 if given.get("log") else -math.inf) < given["low"] < given["high"]
        ):
            raise RunError(
                f"The range of {name} must be a list of choices, or such as {{ low = 1e-4, high = 1e-2, log = true }}, "
                f"with low under high, and above 0 for log. It is {given!r}."
            )
        if name in ("env_id", "env_kwargs"):
            raise RunError(f"{name} changes the task, so a search cannot compare its values: put it under [grid].")
        if isinstance(given, list) and redacted(given, name) != given:
            raise RunError(f"{name} is a secret, and a search records the values that it tries: put it under [flags].")
        flags_of({name: 0}, "ranges")
    return ranges


def search_of(value: Any) -> SearchOptions:
    given, defaults = table(value, "[search]"), vars(SearchOptions())
    require_known(given, defaults, "[search] has no key {}. The flags to search for go under [ranges].")
    for name, each in given.items():
        if type(each) is not type(defaults[name]) or (type(each) is int and not 0 < each <= MOST_RUNS):
            raise RunError(f"{name} in [search] must be such as {json.dumps(defaults[name])}, not {each!r}.")
    return SearchOptions(**given)


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, and env_kwargs merges key by key."""
    merged = {name: value for layer in layers for name, value in layer.items()}
    if "env_kwargs" in merged:
        merged["env_kwargs"] = {name: value for layer in layers for name, value in layer.get("env_kwargs", {}).items()}
    return merged


def slurm_of(value: Any) -> dict[str, Any]:
    options = table(value, "[slurm]")
    require_known(options, (*SLURM_TEXTS, *SLURM_COUNTS), "[slurm] has no key {}.")
    for name, given in options.items():
        if name in SLURM_COUNTS and (type(given) is not int or given < (name != "gpus")):
            raise RunError(f"{name} in [slurm] must be a count, not {given!r}.")
        # They become comments in a batch script, which a line break would end.
        if name in SLURM_TEXTS and not (isinstance(given, str) and re.fullmatch(r"[!-~]+", given)):
            raise RunError(f"{name} in [slurm] must be one word in quotes, not {given!r}.")
    return options
