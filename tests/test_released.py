"""Whatever a release accepted is still accepted, and means the same. Additions with defaults are free."""

import dataclasses
import importlib
import itertools
import sys

import pytest
from interface import NO_DEFAULT, describe, describe_command, describe_script
from support import ROOT, read_json, shell

from gpu_buffers.run import RunArgs
from gpu_buffers.run.logs import metrics
from gpu_buffers.run.parallel import rank_group
from gpu_buffers.run.startup import randomness

# Written by interface.py under each release's code. Never regenerate one: add another for a new release.
FILES = {"0.1": "released_interface.json", "0.2": "released_interface_0_2.json"}
RELEASES = {version: read_json(ROOT / "tests" / name) for version, name in FILES.items()}
NAMES = [
    (v, package, name) for v, each in RELEASES.items() for package, names in each["packages"].items() for name in names
]
SCRIPTS, COMMANDS = ([(v, name) for v, each in RELEASES.items() for name in each[x]] for x in ("scripts", "commands"))
# No page of the manual showed these, and their jobs have gone.
REMOVED_ATTRIBUTES = {"unguarded"}
# These now follow from the task or from another flag, since their fixed defaults gave wrong results on some.
BY_THE_TASK = {
    "mappo_gpu": {"agent_ids": "None"},
    "maddpg_swarm_gpu": {"buffer_in_half": "None"},
    "ppo_pixels_gpu": {"augment": "None"},
}
REMOVED_MODULES = {"gpu_buffers.run.product_fusion"}


def signature_breaks(old, new):
    """How a call that fitted the `old` signature could now fail, or mean something else."""
    old_order, new_order = ([name for name in each if "POSITIONAL" in each[name]] for each in (old, new))
    for name, parameter in old.items():
        (kind, _, default), (new_kind, _, new_default) = (x.partition(" = ") for x in (parameter, new.get(name, "")))
        if name not in new:
            yield f"{name} is gone"
        elif new_kind != kind and (new_kind != "POSITIONAL_OR_KEYWORD" or kind.startswith("VAR_")):
            yield f"{name} is {new_kind}, not {kind}"
        elif name in old_order and new_order.index(name) != old_order.index(name):
            yield f"{name} has moved"
        elif default not in (NO_DEFAULT, new_default):
            yield f"{name} defaults to {new_default}, not {default}"
    for name in new.keys() - old.keys():
        if new[name].endswith(f" = {NO_DEFAULT}") and not new[name].startswith("VAR_"):
            yield f"{name} is new and required"


def breaks(old, thing):
    new = describe(thing)
    yield from signature_breaks(old.get("signature", {}), new.get("signature", {}))
    yield from (f"it is no {base}" for base in old.get("bases", ()) if base not in new["bases"])
    yield from (
        f"{name} is gone"
        for name in old.get("attributes", ())
        if not (hasattr(thing, name) or name in REMOVED_ATTRIBUTES)
    )
    for name, signature in old.get("methods", {}).items():
        now = describe(getattr(thing, name, None)).get("signature")
        found = ["it is gone"] if now is None else signature_breaks(signature, now)
        yield from (f"{name}(): {each}" for each in found)


@pytest.mark.parametrize(("version", "package", "name"), NAMES)
def test_a_released_name_takes_the_same_calls(version, package, name):
    module = importlib.import_module(package)
    assert name in getattr(module, "__all__", vars(module))
    assert not list(breaks(RELEASES[version]["packages"][package][name], getattr(module, name)))


@pytest.mark.parametrize(("version", "script"), SCRIPTS)
def test_a_released_script_keeps_its_names_flags_and_presets(version, script):
    old, new, module = (
        RELEASES[version]["scripts"][script],
        describe_script(script),
        importlib.import_module(f"gpu_algos.{script}"),
    )
    # A policy is made and called. Its other methods are the script's own business, as its losses are.
    policy = old["names"]["Policy"]
    policy = {
        "signature": policy["signature"],
        "methods": {k: v for k, v in policy["methods"].items() if k == "forward"},
    }
    assert not [*breaks(policy, module.Policy), *breaks(old["names"]["main"], module.main)]
    changed = {name: x for name, x in BY_THE_TASK.get(script, {}).items() if name in old["defaults"]}
    assert {name: new["defaults"].get(name) for name in old["defaults"]} == old["defaults"] | changed
    for preset, flags in old["presets"].items():
        left_open = {name: x for name, x in changed.items() if name not in new["presets"][preset]}
        wanted, now = old["defaults"] | left_open | flags, new["defaults"] | new["presets"][preset]
        assert {name: now[name] for name in wanted} == wanted


@pytest.mark.parametrize(("version", "script"), SCRIPTS)
def test_positional_args_mean_what_they_did(version, script):
    """Up to `device`. The flags from there on are those of `RunArgs`, which are given by name."""
    args, old = (
        importlib.import_module(f"gpu_algos.{script}").Args,
        RELEASES[version]["scripts"][script]["names"]["Args"],
    )
    own = dict(itertools.takewhile(lambda parameter: parameter[0] != "device", old["signature"].items()))
    own |= {name: f"POSITIONAL_OR_KEYWORD = {x}" for name, x in BY_THE_TASK.get(script, {}).items() if name in own}
    assert not list(signature_breaks(own, describe(args)["signature"]))


@pytest.mark.parametrize("slots", [False, True])
def test_a_run_flag_with_another_default_is_still_given_by_name(slots):
    @dataclasses.dataclass(slots=slots)
    class Args(RunArgs):
        env_id: str = "own"
        eval_interval: int = 7
        eval_episodes: int = dataclasses.field(default=3)

    args = Args("given", eval_episodes=5)
    assert (args.env_id, args.eval_interval, args.eval_episodes, Args().eval_episodes) == ("given", 7, 5, 3)
    with pytest.raises(TypeError):
        Args("given", 9)


@pytest.mark.parametrize(("version", "command"), COMMANDS)
def test_a_released_command_keeps_its_flags(version, command):
    assert not list(signature_breaks(RELEASES[version]["commands"][command], describe_command(command)))


def test_released_modules_import():
    for name in set(RELEASES["0.1"]["modules"]) - REMOVED_MODULES:
        importlib.import_module(name)


def test_a_moved_command_is_one_module_under_both_paths():
    kept = ("gpu_benchmark.__main__", "gpu_benchmark.cli", "gpu_benchmark.speed", "gpu_benchmark.studies")
    moved = [
        name for name in RELEASES["0.1"]["modules"] if name.startswith("gpu_benchmark.") and not name.startswith(kept)
    ]
    for old in (*moved, "gpu_benchmark.speed.num_envs"):
        new = "gpu_benchmark.commands" + old.removeprefix("gpu_benchmark").removeprefix(".speed")
        assert importlib.import_module(old) is importlib.import_module(new)
        assert sys.modules[old].__spec__.name == new
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("gpu_benchmark.sweep.nothing")


def test_a_job_that_a_release_queued_unpickles_without_torch():
    code = "import pickle, sys; print(pickle.loads(b'cgpu_benchmark.sweep.slurm\\nTask\\n.'), 'torch' in sys.modules)"
    assert shell([sys.executable, "-c", code]).stdout == "<class 'gpu_benchmark.commands.sweep.slurm.Task'> False\n"


def test_renamed_code_is_found_where_it_was():
    import gpu_buffers.run.link
    from gpu_buffers.run.logs.metrics import Readings
    from gpu_buffers.run.store.checkpoint import keeping_random_state

    assert gpu_buffers.run.link.Link is rank_group.RankGroup and Readings is metrics.PendingMetrics
    assert keeping_random_state is randomness.keeping_random_state


@pytest.mark.parametrize(
    ("changed", "found"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: None, []),
        (lambda a=0, b=1, c=2, **more: None, []),
        (lambda a, b=1: None, ["c is gone"]),
        (lambda a, b=2, *, c=2: None, ["b defaults to 2, not 1"]),
        (lambda a, b, *, c=2: None, ["b defaults to required, not 1"]),
        (lambda a, d=0, b=1, *, c=2: None, ["b has moved"]),
        (lambda a, *, b=1, c=2: None, ["b is KEYWORD_ONLY, not POSITIONAL_OR_KEYWORD"]),
        (lambda a, b=1, *, c=2, d: None, ["d is new and required"]),
    ],
)
def test_a_break_is_found_and_an_addition_is_not(changed, found):
    assert list(breaks(describe(lambda a, b=1, *, c=2: None), changed)) == found
