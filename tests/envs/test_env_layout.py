"""How the modules of gpu_envs import each other, and how ids find their simulators."""

import ast
import graphlib
import importlib.util
import sys
from pathlib import Path

import pytest
from support import ROOT, shell

import gpu_envs
from gpu_envs import EnvError, registry, sources
from gpu_envs.adapters.factory import factory_from

PACKAGE = ROOT / "envs" / "gpu_envs"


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
                assert source in files or not source.startswith("gpu_envs"), f"{name} imports the missing {source}"
                imports[name] |= {f"{source}.{a.name}" if f"{source}.{a.name}" in files else source for a in node.names}
    assert "gpu_envs.interface.env" in imports["gpu_envs.interface.batched"]
    graphlib.TopologicalSorter(imports).prepare()


def test_importing_the_package_loads_no_extra_and_installs_no_import_hook():
    code = """
import sys, gpu_envs
assert not {"pettingzoo", "envpool", "vmas", "selenium", "PIL.Image"} & sys.modules.keys()
assert not [finder for finder in sys.meta_path if type(finder).__module__.startswith("gpu_envs")]
"""
    done = shell([sys.executable, "-c", code])
    assert done.returncode == 0, done.stderr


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
