"""Which runs are seeds of one experiment, and what to call it. Runs that differ in what they compute never pool."""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from gpu_buffers.run.sources.inputs import Files, files_of, versions_among
from gpu_buffers.run.store.history import Event
from gpu_buffers.run.store.settings import free_flags
from gpu_buffers.run.store.upgrade import unsafe_defaults
from gpu_envs import default_kwargs

from .runs import LeftOut, Record

T = TypeVar("T")
Groups = dict[str, dict[str, list[Record]]]
"""By environment, then by method."""
Traits = dict[str, Any]
SIDES = "team", "eval_opponent"
defaults_of = functools.cache(default_kwargs)


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[str, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[json.dumps(key(item), sort_keys=True)].append(item)
    return groups


def environment_traits(record: Record) -> Traits:
    # A run from before a built-in environment gained an argument had its default.
    kwargs = {**defaults_of(record.config["args"]["env_id"]), **record.config["env_kwargs"]}
    for name in ("worker_processes", *unsafe_defaults(record.config)):
        kwargs.pop(name, None)
    version = (record.config["simulator_sha256"] or "")[:8]
    # A score against one opponent, or as one side, says nothing of another.
    team, opponent = map(record.config["args"].get, SIDES)
    kwargs |= {"team": f"{team} against {opponent}"} if team else {"eval_opponent": opponent} if opponent else {}
    return {**kwargs, "simulator": version, "reads": record.inputs.get("simulator", "")}


def simulator_inputs(record: Record) -> Files:
    """With any recorded defaults, which a constructor may take from outside its file."""
    entry = {"owner": "simulator", "at_start": False}
    defaults = {name: entry | {"sha256": repr(x)} for name, x in unsafe_defaults(record.config).items()}
    return files_of(record.config, "simulator") | defaults


def note_inputs(records: Sequence[Record]) -> None:
    """Among runs that would otherwise be on one task, and then among those of one script."""
    for record in records:
        record.inputs = {}
    for owner, key, files in (
        ("simulator", lambda run: [run.config["args"]["env_id"], environment_traits(run)], simulator_inputs),
        ("script", method_traits, lambda run: files_of(run.config, "script")),
    ):
        for runs in grouped(records, key).values():
            for run, version in zip(runs, versions_among(list(map(files, runs))), strict=True):
                run.inputs[owner] = version


def method_traits(record: Record) -> Traits:
    """In the order in which they are tried for a label."""
    config, ignored = record.config, {*free_flags(record.config), "seed", "env_id", "env_kwargs", "init_from", *SIDES}
    origin, by_task = config.get("origin"), dict.fromkeys(config.get("by_task", ()), "auto")
    ignored |= {"stop_at_plateau"} if "total_timesteps" in by_task else set()
    return {
        "script": Path(config["script"]).stem + " (recorded)" * record.recorded,
        "setting": "" if record.recorded else config["args"].get("exp_name") or record.setting,
        "origin": f"{Path(origin['script']).stem} {origin['method']}" if origin else "",
        "history": ", ".join(map(in_words, record.history)),
        "preset": config["args"].get("preset"),
        "version": config["script_sha256"][:8],
        **{name: value for name, value in (config["args"] | by_task).items() if name not in ignored},
        "reads": record.inputs.get("script", ""),
        **{f"{flag}_version": digest[:8] for flag, digest in config.get("parts_sha256", {}).items()},
        "precision": config["resolved"]["precision"],
    }


def in_words(event: Event) -> str:
    """Without its step, so that seeds which went through the same changes are seeds of one method."""
    if event["changed"] == "total_timesteps":
        return f"extended from {event['was']} steps"
    return f"begun with {event['changed']} {event['was']}"


def telling_apart(traits: Sequence[Traits]) -> list[str]:
    """Names that are enough to tell these from each other. One that adds nothing to those before is passed over."""
    names: list[str] = []
    for name in dict.fromkeys(name for each in traits for name in each):
        counts = [len({repr([each.get(n) for n in tried]) for each in traits}) for tried in (names, [*names, name])]
        names += [name] * (counts[1] > counts[0])
    return names


def describe(traits: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    forms = {"setting": "{}", "preset": "preset={}", "origin": "from {}", "history": "({})", "reads": "with {}"}
    shown = [name for name in traits if name in names and (name not in forms or traits[name])]
    return [forms[name].format(traits[name]) if name in forms else f"{name}={traits[name]}" for name in shown]


def group_runs(records: Sequence[Record]) -> tuple[Groups, list[LeftOut]]:
    """Also returns the runs that repeat a seed, which would pass for more evidence than there is."""
    environments: dict[str, list[Record]] = {}
    note_inputs(records)
    for same_id in grouped(records, lambda record: record.config["args"]["env_id"]).values():
        differing = telling_apart([environment_traits(record) for record in same_id])
        for runs in grouped(same_id, environment_traits).values():
            names = {*differing, *runs[0].config["args"]["env_kwargs"]}
            label = " ".join([runs[0].config["args"]["env_id"], *describe(environment_traits(runs[0]), names)])
            environments[label] = runs

    # A method keeps one label everywhere, even where the runs that it had to be told from are missing.
    needed: dict[str, set[str]] = defaultdict(set)
    for runs in environments.values():
        for same_script in grouped(runs, lambda record: method_traits(record)["script"]).values():
            differing = telling_apart([method_traits(record) for record in same_script])
            for key in grouped(same_script, method_traits):
                needed[key].update(differing)

    groups: Groups = {}
    repeats = []
    for environment, runs in environments.items():
        for key, same in grouped(runs, method_traits).items():
            traits = method_traits(same[0])
            label = " ".join([traits["script"], *describe(traits, {*needed[key], "origin", "history"})])
            seeds = grouped(same, lambda record: (record.config["args"]["seed"], record.config.get("member"))).values()
            groups.setdefault(environment, {})[label] = [first for first, *_ in seeds]
            for first, *others in seeds:
                repeats += [
                    LeftOut(run.place, "repeat", f"The same settings and seed as {first.place}.") for run in others
                ]
    return groups, repeats
