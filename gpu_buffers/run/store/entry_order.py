"""Match two environments' observation entries, action entries and agents by their names."""

import re
from collections.abc import Mapping
from typing import Any

from ..messages.errors import RunError


def columns_by_name(interface: Mapping[str, Any]) -> dict[str, dict[str, range]]:
    """From an `Env.interface()`. A kind is left out if its entries have no names, or an older run did not keep them."""
    observations, start = {}, 0
    for path, space in interface.get("observation_parts", []):
        width = int(space["low"].numel() if space["kind"] == "Box" else space.get("n", space.get("nvec")).sum())
        observations["/".join(path)], start = range(start, start + width), start + width
    names = interface["agents"]["names"] if interface.get("agents") else ()
    found = {
        "observations": observations,
        "actions": {name: range(first, stop) for name, first, stop in interface.get("action_parts", [])},
        "agents": {name: range(row, row + 1) for row, name in enumerate(names)},
    }
    return {kind: columns for kind, columns in found.items() if columns}


def entry_orders(trained: Mapping[str, Any], here: Mapping[str, Any], env_id: str) -> dict[str, list[int]]:
    """For each kind that is in another order: where each of training's columns is here.

    Entries whose names have nothing in common go by position, as those of a port and its original do.
    """
    orders, there, now = {}, columns_by_name(trained), columns_by_name(here)
    for kind in sorted(there.keys() & now.keys()):
        old, new = there[kind], now[kind]
        folded = [{re.sub(r"[\W_]+", "_", name.casefold()): x for name, x in each.items()} for each in (old, new)]
        if len(old) == len(folded[0]) and folded[0].keys() == folded[1].keys() and len(new) == len(old):
            old, new = folded  # a log's headings may be spelled otherwise than its simulator's entries
        if all(old[name] == new[name] for name in old.keys() & new.keys()):
            continue
        if old.keys() != new.keys() or any(len(old[name]) != len(new[name]) for name in old):
            raise RunError(f"The policy was trained for the {kind} {list(old)}, and {env_id} has {list(new)}.")
        orders[kind] = [column for name in old for column in new[name]]
    return orders


def require_same_order(trained: Mapping[str, Any], here: Mapping[str, Any], env_id: str, source: str) -> None:
    """For weights that are to go on learning, or to teach."""
    for kind in entry_orders(trained, here, env_id):
        names = list(columns_by_name(trained)[kind])
        raise RunError(
            f"{source} was trained with the {kind} in the order {names}: list those of {env_id} in that order."
        )
