"""A log's steps as an environment's scripts would have seen them, in the order of their episodes."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ..adapters.host.observations import flatten
from ..errors import EnvError
from ..interface import Env, Part
from ..interface.spaces.action_layout import ActionLayout
from ..interface.spaces.parts import lay_out
from ..own_form import flat_actions, outside
from .csv_files import read_csv
from .datasets import MINARI_ID, read_minari, read_npz
from .episodes import episodes_in
from .table import FLAGS, Table, label, plain

Arrays = dict[str, np.ndarray]
EXTRAS = {"action_mask": "action_mask", "state": "critic_state"}


def read_table(source: str) -> Table:
    path = Path(source).expanduser()
    if not (path.exists() or MINARI_ID.fullmatch(source)):
        raise EnvError(f"There is no file or folder {path.absolute()}.")
    return read_version(source, path.absolute(), path.stat().st_mtime_ns if path.exists() else 0)


@functools.lru_cache(1)  # a run with no simulator reads its log for the spaces too
def read_version(source: str, place: Path, version: int) -> Table:
    path = Path(source).expanduser()
    table = (
        read_minari(source) if not path.is_file() else (read_npz if path.suffix.lower() == ".npz" else read_csv)(path)
    )
    if missing := {"obs", "action", "reward"} - {kind for kind, _ in table.columns}:
        raise table.error(f"there is no {min(missing)}. A log needs obs, action and reward.")
    for (kind, name), values in table.columns.items():
        if kind not in ("episode", "time"):
            rows = values.reshape(len(values), -1)
            faulty = ~(np.isin(rows, (0, 1)) if kind in FLAGS else np.abs(rows) < np.finfo(np.float32).max)
            if faulty.any():
                wanted = "0 or 1" if kind in FLAGS else "finite"
                raise table.error(
                    f"{label(kind, name)} is {rows[faulty][0]:g}, and must be {wanted}.", np.asarray(faulty.any(1))
                )
    return table


def by_part(
    table: Table, group: str, parts: Sequence[Part], flat_size: int, bounded: bool
) -> dict[Any, np.ndarray] | None:
    """The values of each part, by its path. None if the log has one vector of the flat size."""
    entries, count = table.entries(group), len(table.rows)
    own_size = sum(math.prod(part.space.shape or ()) for part in parts)
    if list(entries) == [""] and (entries[""].shape[1] == flat_size != own_size or parts[0].path):
        if entries[""].shape[1] == flat_size:
            return None
        starts = np.cumsum([math.prod(part.space.shape or ()) for part in parts])[:-1]
        if all(isinstance(key, int) for part in parts for key in part.path):  # a Tuple's entries are numbered
            entries = dict(zip((plain(part.name) for part in parts), np.split(entries[""], starts, 1), strict=True))
    values = {}
    for part in parts:
        name, size = plain(part.name), math.prod(part.space.shape or ())
        found = entries.get(name, table.columns.get((group, name)))
        if found is None or found.size != count * size:
            wanted = label(group, name) + (f"_0 to {label(group, name)}_{size - 1}" if size > 1 else "")
            has = ", ".join(f"{label(group, key)} ({x.shape[1]} numbers)" for key, x in entries.items())
            raise table.error(f"the simulator calls for {wanted}, and the log has {has or 'none'}.")
        values[part.path] = found = found.reshape(count, *part.space.shape or ())
        if (bounded or not isinstance(part.space, spaces.Box)) and (faulty := outside(part.space, found)).any():
            raise table.error(f"{label(group, name)} is {found[faulty][0]}, which is not in {part.space}.", faulty)
    return values


def observations_in(table: Table, group: str, env: Env) -> np.ndarray:
    space, count = env.single_observation_space, len(table.rows)
    parts = env.observation_parts or lay_out({(): env.own_spaces[0].observations if env.own_spaces else space})
    if (values := by_part(table, group, parts, math.prod(space.shape or ()), bounded=False)) is None:
        return table.entries(group)[""].reshape(count, *space.shape or ())
    flat = flatten([replace(part, path=(part.path,)) for part in parts], values, (count,), np.float32)
    return flat.reshape(count, *space.shape or ())


def actions_in(table: Table, env: Env) -> np.ndarray:
    layout, count = (
        ActionLayout(env.own_spaces[0].actions if env.own_spaces else env.single_action_space),
        len(table.rows),
    )
    if (values := by_part(table, "action", layout.parts, math.prod(layout.space.shape), bounded=True)) is not None:
        return flat_actions(layout, lambda part: values[part.path], count)
    if (faulty := outside(layout.space, flat := table.entries("action")[""])).any():
        raise table.error(f"the action {flat[faulty][0]} is not in {layout.space}.", faulty)
    return flat.reshape(count, *layout.space.shape)


def read_transitions(source: str, env: Env, extras: Sequence[str]) -> dict[str, Tensor]:
    """As a stream names them, with actions as the environment takes them. `done` also marks a gap in the log."""
    table = read_table(source)
    if env.action_chunk > 1:
        raise table.error("its rows are single steps, and this run has action chunks.")
    order, terminated, last = episodes_in(table, env.max_episode_steps)
    steps = {
        "obs": observations_in(table, "obs", env),
        "action": actions_in(table, env),
        "reward": table.single("reward"),
    }
    steps |= {"next_obs": observations_in(table, "next_obs", env)} if table.entries("next_obs") else {}
    for name in extras:
        for ours, group in ((name, EXTRAS[name]), (f"final_{name}", f"next_{EXTRAS[name]}")):
            found, shape = table.entries(group).get(""), env.info_shapes[name]
            if found is not None and found.shape[1] == math.prod(shape):
                steps[ours] = found.reshape(-1, *shape).astype(bool if name == "action_mask" else np.float32)
            elif found is not None or ours == name:
                remedy = {"action_mask": "action_masks=False", "state": "privileged_keys=None"}[name]
                raise table.error(
                    f"the simulator has {name} of shape {shape}, and the log has no {group} of that size. "
                    f"Add the columns {group}_0 and so on, or --env-kwargs {remedy}."
                )
    if "action_mask" in steps and isinstance(space := env.single_action_space, spaces.Discrete):
        masked = ~steps["action_mask"][np.arange(len(order)), np.int64(steps["action"] - space.start)]
        if masked.any():
            raise table.error("its action is one that its mask forbids.", masked)
    unused = np.zeros_like(last) if (only_seen := table.single("only_seen")) is None else only_seen[order]
    steps = with_successors({name: x[order] for name, x in steps.items()}, terminated, last, unused)
    if not len(steps["done"]):
        raise table.error("no row has a successor. Give it next_obs, or two rows or more of an episode.")
    return {name: torch.from_numpy(values) for name, values in steps.items()}


def with_successors(
    steps: Mapping[str, np.ndarray], terminated: np.ndarray, last: np.ndarray, unused: np.ndarray
) -> Arrays:
    """Where the log gives none, it is the next row. An episode's last row is then of use only if it terminates."""
    pairs = {"obs": "next_obs"} | {name: f"final_{name}" for name in EXTRAS if name in steps}
    rows, steps = np.arange(len(last)), dict(steps)
    kept = ~unused & (terminated | ~last | all(later in steps for later in pairs.values()))
    for name, later in pairs.items():
        steps.setdefault(later, steps[name][rows + ~last])
    goes_on = np.isclose(steps["next_obs"], np.roll(steps["obs"], -1, 0), atol=0).reshape(len(rows), -1).all(1)
    steps |= {"terminated": terminated, "done": last | ~goes_on | ~np.roll(kept, -1)}
    return {name: values[kept] for name, values in steps.items()}
