"""Prints the stockroom's tasks from model-written templates: python write_tasks.py > tasks.jsonl

The test split has items and quantities of its own, and the same wordings.
"""

import json
import random
from collections.abc import Iterator
from typing import Any

ITEMS = {
    "train": "bolts nails screws hinges washers cables fuses bulbs brushes gloves ladders buckets ropes chains hooks "
    "valves pipes tiles bricks planks drills saws clamps files magnets springs wheels belts hoses filters",
    "test": "rivets anchors pulleys gaskets sockets switches batteries helmets shovels hammers wrenches pliers "
    "funnels crates lamps",
}
QUANTITIES = {"train": [n for n in range(1, 100) if n % 4 != 3], "test": range(3, 100, 4)}
OF_EACH_KIND = {"train": 24, "test": 8}
LISTED = 4


def tasks_about(generator: random.Random, split: str) -> Iterator[dict[str, Any]]:
    """One of each kind, each in a stockroom of its own."""
    for kind in ("set", "add", "rename", "delete", "count"):
        new, *names = generator.sample(ITEMS[split].split(), LISTED + 1)
        number, *quantities = generator.sample(QUANTITIES[split], LISTED + 1)
        before, name = dict(zip(names, quantities, strict=True)), generator.choice(names)
        others = {each: quantity for each, quantity in before.items() if each != name}
        opened, named, counted = f'click "{name}"', f'type "Name" "{new}"', f'type "Quantity" "{number}"'
        save = 'click "Save"'
        wordings, after, solution = {
            "set": (
                [f'Set the quantity of {name} to "{number}".', f'We now have "{number}" {name}. Record that.'],
                before | {name: number},
                [opened, counted, save],
            ),
            "add": (
                [f'Add an item "{new}" with the quantity "{number}".', f'Enter "{number}" of a new item, "{new}".'],
                before | {new: number},
                ['click "New item"', named, counted, save],
            ),
            "rename": (
                [f'Rename {name} to "{new}".', f'"{new}" is the right name for {name}. Correct it.'],
                others | {new: before[name]},
                [opened, named, save],
            ),
            "delete": (
                [f"Delete {name}.", f"We no longer stock {name}. Remove them."],
                others,
                [opened, 'click "Delete"'],
            ),
            "count": (
                [f"How many {name} are there?", f"Tell me the quantity of {name}."],
                before,
                [opened, f'answer "{before[name]}"'],
            ),
        }[kind]
        data = {"before": before, "after": after, **({"answer": str(before[name])} if kind == "count" else {})}
        hooks = {"url": "/{copy}/", "reset": "/{copy}/reset", "verify": "/{copy}/verify"}
        yield {"instruction": generator.choice(wordings), **hooks, "data": data, "solution": solution, "split": split}


def lines() -> Iterator[str]:
    generator = random.Random(0)
    for split, count in OF_EACH_KIND.items():
        for _ in range(count):
            yield from map(json.dumps, tasks_about(generator, split))


if __name__ == "__main__":
    print(*lines(), sep="\n")
