"""How the modules of gpu_envs import each other, and that released paths and names go on importing."""

import ast
import graphlib
import importlib
import importlib.util
import pickle
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, shell

import gpu_envs
from gpu_envs import EnvError, registry, sources
from gpu_envs.adapters.factory import factory_from

PACKAGE = ROOT / "envs" / "gpu_envs"
# What each released module defined, but for the messages of the pool's workers: Reset, begin and next_order.
LINES = [line.split(":") for line in (ROOT / "tests" / "released_env_names.txt").read_text().splitlines()]
RELEASED = {path: names.split() for path, names in LINES}


def in_new_process(code):
    done = shell([sys.executable, "-c", code])
    assert done.returncode == 0, done.stderr


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too."""
    files = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }
    imports = {name: set() for name in files}
    for name, path in files.items():
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imports[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                assert source in files or not source.startswith("gpu_envs"), f"{name} uses the old path {source}"
                imports[name] |= {f"{source}.{a.name}" if f"{source}.{a.name}" in files else source for a in node.names}
    assert "gpu_envs.interface.env" in imports["gpu_envs.interface.batched"]
    graphlib.TopologicalSorter(imports).prepare()


def test_released_paths_give_the_same_objects_as_todays():
    for path, names in RELEASED.items():
        module = importlib.import_module(path)
        for name in names:
            value = getattr(module, name)
            if isinstance(value, type) and value.__module__.startswith("gpu_envs"):
                home = sys.modules[value.__module__]
                assert getattr(home, value.__name__) is value and Path(home.__file__).is_relative_to(PACKAGE)
                assert pickle.loads(f"c{path}\n{name}\n.".encode()) is value
    from gpu_envs.classic.cartpole import CartPole
    from gpu_envs.pools.together import Together

    assert type(gpu_envs.make("CartPole-v1")) is CartPole and type(gpu_envs.make_async("CartPole-v1")) is Together


def test_a_constant_set_through_an_old_path_has_its_effect(monkeypatch):
    from gpu_envs.classic import pendulum

    monkeypatch.setattr(pendulum, "MAX_TORQUE", 5.0)
    assert gpu_envs.make("Pendulum-v1").single_action_space.high == 5
    assert pendulum.__spec__.name == "gpu_envs.builtin.classic.pendulum"


def test_old_paths_are_lazy_and_work_as_attributes():
    in_new_process("""
import sys, gpu_envs
assert not {"pettingzoo", "envpool", "vmas", "selenium", "PIL.Image", "gpu_envs.base"} & sys.modules.keys()
assert gpu_envs.base.BatchedEnv is gpu_envs.BatchedEnv and gpu_envs.pools.base.AsyncEnv is gpu_envs.AsyncEnv
assert gpu_envs.classic.CartPole is gpu_envs.classic.cartpole.CartPole is gpu_envs.registry.BUILT_IN["CartPole-v1"]
assert gpu_envs.adapters.parallel.team_of("fox_1") == "fox"
from gpu_envs.particle import *
from gpu_envs.single import Single
assert SimpleSpread is gpu_envs.registry.BUILT_IN["simple_spread"] and "pettingzoo" not in sys.modules
""")


def test_an_old_folder_that_an_update_left_behind_hides_nothing():
    shutil.copytree(PACKAGE, "gpu_envs")
    Path("gpu_envs/pools/__pycache__").mkdir(parents=True, exist_ok=True)
    in_new_process("import os, gpu_envs.pools as p, gpu_envs as g; assert p.make_async and os.getcwd() in g.__file__")


@pytest.mark.parametrize("path", ["gpu_envs.nothing", "gpu_envs.classic.nothing", "gpu_envs.pools.nothing"])
def test_a_path_that_never_existed_does_not_import(path):
    with pytest.raises(ModuleNotFoundError, match=path):
        importlib.import_module(path)
    assert not hasattr(importlib.import_module(path.rpartition(".")[0]), "nothing")


def test_a_simulator_in_a_worker_can_use_old_paths():
    Path("old.py").write_text("from gpu_envs.single import to_gymnasium\nmake = lambda: to_gymnasium('CartPole-v1')")
    env = gpu_envs.make("old.py:make", 2, worker_processes=1)
    assert env.reset(seed=1)[0].shape == (2, 4)
    env.close()


def test_a_new_prefix_is_one_row(monkeypatch):
    from simulators import Counter

    monkeypatch.setitem(registry.PREFIXES, "count", lambda env_id, name: factory_from(env_id, Counter))
    assert gpu_envs.make("count:up", 2, end=5).kwargs == {"end": 5, "truncates": False}
    assert gpu_envs.make_async("count:up", 2, worker_processes=0).reset()[0].shape == (2, 1)
    assert registry.argument_names("count:up") >= {"end", "max_episode_steps"}


def test_a_file_is_executed_afresh_each_time_and_leaves_no_bytecode():
    for value in (1, 2):
        Path("script.py").write_text(f"VALUE = {value}")
        assert value == sources.execute_file(Path("script.py"), "a_script").VALUE
    assert not Path("__pycache__").exists() and sys.modules.pop("a_script")
    with pytest.raises(EnvError, match="no Python file"):
        sources.execute_file(Path("script.txt"), "a_script")
