"""Scripts repeat each other's algorithm on purpose, and stay short because they repeat nothing else."""

import ast
import collections
import dataclasses
from pathlib import Path

import pytest
from support import ROOT, module_of

from gpu_benchmark.cli import main as gatherrl
from gpu_buffers.run import parse_args
from gpu_envs.sources import execute_file

SOURCES = {path.stem: path.read_text() for path in sorted((ROOT / "algos").glob("*_gpu.py"))}
EACH_SCRIPTS_OWN = ("Args", "Policy", "main")


def without_docstrings(node):
    for each in ast.walk(node):
        if isinstance(each, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(each):
            del each.body[0]
    return ast.unparse(node)


def names_with_variants(sources):
    versions = collections.defaultdict(set)
    for node in (node for source in sources for node in ast.parse(source).body):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name not in EACH_SCRIPTS_OWN:
            versions[node.name].add(without_docstrings(node))
    return [name for name, codes in versions.items() if len(codes) > 1]


def test_one_name_is_one_function_in_every_script():
    """So a fix to one belongs in every copy, and a variant needs a name that says how it differs."""
    assert names_with_variants(SOURCES.values()) == []


def test_that_comparison_reads_the_code_and_not_the_docstring():
    dqn = SOURCES["dqn_gpu"]
    assert names_with_variants([dqn, dqn.replace("Every tensor is [batch].", "Other words.")]) == []
    assert names_with_variants([dqn, dqn.replace("reward + discount *", "reward - discount *")]) == ["td_target"]


@pytest.mark.parametrize("name", SOURCES)
def test_a_script_is_short_and_holds_no_plumbing(name):
    assert SOURCES[name].count("\n") <= {"ppo_gpu": 270, "sac_gpu": 350}.get(name, 340)
    plumbing = ("startup", "product_size", "began_in_release", "gpu_envs.make(", "gpu_envs.evaluator(")
    assert [word for word in plumbing if word in SOURCES[name]] == []


@pytest.mark.parametrize("name", SOURCES)
def test_a_copy_has_its_presets_in_it(name):
    gatherrl(["copy", name, "--to", "mine.py"])
    assert "task_presets" not in Path("mine.py").read_text()
    copy, shipped = execute_file(Path("mine.py"), f"copy_of_{name}"), module_of(name)
    assert copy.PRESETS == shipped.PRESETS
    for preset, flags in copy.PRESETS.items():
        args = dataclasses.asdict(parse_args(copy.Args, copy.PRESETS, ["--preset", preset]))
        assert {flag: args[flag] for flag in flags} == flags
