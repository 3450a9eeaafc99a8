"""What docs/reference.md shows of GatherRL, as data. To pin a release: `python tests/interface.py FILE`."""

import importlib
import inspect
import json
import re
import sys
from pathlib import Path
from unittest import mock

from gpu_benchmark import cli

NO_DEFAULT = "required"


def describe_default(value):
    if value is inspect.Parameter.empty:
        return NO_DEFAULT
    return value.__qualname__ if inspect.isfunction(value) else repr(value)


def keywords_of(function):
    """Each parameter's default, by name."""
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return {stars.get(x.kind, x.name): "any" if x.kind in stars else describe_default(x.default) for x in parameters}


def describe(thing, section):
    """The keywords of the call itself, under "", and of each member that its section lists. None is no method."""
    found = {"": keywords_of(thing)} if "```python" in section or hasattr(thing, "__dataclass_fields__") else {}
    for name, mark in re.findall(r"^- `(\w+)([(`])", section, re.MULTILINE):
        found[name] = keywords_of(getattr(thing, name)) if mark == "(" else None
    return found


def describe_script(name):
    module = importlib.import_module(f"gpu_algos.{name}")
    calls = {"main": module.main, "Policy": module.Policy, "Policy.forward": module.Policy.forward}
    return {
        "calls": {name: keywords_of(function) for name, function in calls.items()},
        "defaults": {name: repr(value) for name, value in vars(module.Args()).items()},
        "presets": {
            preset: {name: repr(value) for name, value in flags.items()} for preset, flags in module.PRESETS.items()
        },
    }


def describe_command(name):
    """Its flags are the parameters of the function that tyro is given."""
    with mock.patch("tyro.cli") as parse:
        cli.main([name])
    return keywords_of(parse.call_args.args[0])


def sections(text, marks):
    return dict(part.split("\n", 1) for part in text.split(f"\n{marks} ")[1:])


def as_lines(value, depth):
    """JSON with one line for each entry at that depth."""
    if not depth:
        return json.dumps(value)
    return "{\n" + ",\n".join(f"{json.dumps(name)}: {as_lines(x, depth - 1)}" for name, x in value.items()) + "\n}"


if __name__ == "__main__":
    page = sections((Path(__file__).parents[1] / "docs" / "reference.md").read_text("utf-8"), "##")
    scripts, _ = re.findall(r"^- `(\w+)`", page.pop("Scripts"), re.MULTILINE), page.pop("Commands")
    interface = {
        "packages": {
            package: {
                name: describe(getattr(importlib.import_module(package), name), section)
                for name, section in sections(text, "###").items()
            }
            for package, text in page.items()
        },
        "scripts": {name: describe_script(name) for name in scripts},
        "commands": {name: describe_command(name) for name in cli.COMMANDS},
    }
    Path(sys.argv[1]).write_text(as_lines(interface, 3) + "\n")
