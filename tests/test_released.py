"""Whatever a release's manual shows is still accepted, by name and keyword. Additions with defaults are free."""

import importlib

import pytest
from interface import NO_DEFAULT, describe_command, describe_script, keywords_of
from support import ROOT, read_json

# Written by interface.py under the release's code. Never regenerate it: add another for a new release.
RELEASES = {version: read_json(ROOT / "tests" / f"released_interface_{version}.json") for version in ("0_2", "0_3")}
# Since 0.2, these follow from the task or from another flag, because their fixed defaults gave wrong results on some.
BY_THE_TASK = {
    "mappo_gpu": {"agent_ids": "None"},
    "maddpg_swarm_gpu": {"buffer_in_half": "None"},
    "ppo_pixels_gpu": {"augment": "None"},
}
# They change the algorithm and not the task, so they take today's defaults.
OTHER_ALGORITHMS = ("a2c", "ddpg")
BY_THE_FLAGS = {("Run", ""): {"product_size": "None"}}


def each_of(kind):
    return [(version, name) for version, release in RELEASES.items() for name in release[kind]]


NAMES = [(*place, name) for place in each_of("packages") for name in RELEASES[place[0]]["packages"][place[1]]]


def breaks(old, new):
    """How a call with the `old` keywords could now fail, or mean something else."""
    for name, default in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif default not in (NO_DEFAULT, new[name]):
            yield f"{name} defaults to {new[name]}, not {default}"
    yield from (f"{name} is new and required" for name in new if name not in old and new[name] == NO_DEFAULT)


@pytest.mark.parametrize(("version", "package", "name"), NAMES)
def test_a_released_name_takes_the_same_calls(version, package, name):
    module = importlib.import_module(package)
    assert name in getattr(module, "__all__", vars(module))
    for member, old in RELEASES[version]["packages"][package][name].items():
        thing = getattr(getattr(module, name), member) if member else getattr(module, name)
        assert old is None or not list(breaks(old | BY_THE_FLAGS.get((name, member), {}), keywords_of(thing))), member


@pytest.mark.parametrize(("version", "script"), each_of("scripts"))
def test_a_released_script_keeps_its_names_flags_and_presets(version, script):
    old, new, changed = RELEASES[version]["scripts"][script], describe_script(script), BY_THE_TASK.get(script, {})
    assert not [found for name, keywords in old["calls"].items() for found in breaks(keywords, new["calls"][name])]
    as_released = new["defaults"] | (new["presets"].get("short", {}) if version == "0_2" else {})
    assert {name: as_released.get(name) for name in old["defaults"]} == old["defaults"] | changed
    for preset, flags in old["presets"].items():
        if preset in OTHER_ALGORITHMS:
            assert new["presets"][preset] == flags
            continue
        left_open = {name: x for name, x in changed.items() if name not in new["presets"][preset]}
        wanted, now = old["defaults"] | left_open | flags, new["defaults"] | new["presets"][preset]
        assert {name: now[name] for name in wanted} == wanted


@pytest.mark.parametrize(("version", "command"), each_of("commands"))
def test_a_released_command_keeps_its_flags(version, command):
    assert not list(breaks(RELEASES[version]["commands"][command], describe_command(command)))


@pytest.mark.parametrize(
    ("changed", "found"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: None, []),
        (lambda a=0, b=1, c=2, **more: None, []),
        (lambda a, b=1: None, ["c is gone"]),
        (lambda a, b=2, *, c=2: None, ["b defaults to 2, not 1"]),
        (lambda a, b, *, c=2: None, ["b defaults to required, not 1"]),
        (lambda a, b=1, *, c=2, d: None, ["d is new and required"]),
    ],
)
def test_a_break_is_found_and_an_addition_is_not(changed, found):
    assert list(breaks(keywords_of(lambda a, b=1, *, c=2: None), keywords_of(changed))) == found
