"""The package as a user gets it: built, installed away from the checkout, and run from a copied script."""

import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from support import ROOT, command, quick_flags, read_json, shell

from gpu_benchmark.cli import main as gatherrl

SOURCES = {
    "gpu_algos": "algos",
    "gpu_benchmark": "benchmark",
    "gpu_buffers": "gpu_buffers",
    "gpu_envs": "envs/gpu_envs",
}
SPEED = "speed --only compat --agents 1 --repeats 1 --no-peers"


def test_a_copy_runs_from_the_wheel_beside_the_users_own_folders(tmp_path):
    for folder in (*SOURCES.values(), "docs"):
        shutil.copytree(ROOT / folder, tmp_path / "source" / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, "source")
    built = shell([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source"])
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        wheel.extractall("site")
        packed = {name for name in wheel.namelist() if name.endswith(".py")}
        studies = {name for name in wheel.namelist() if "/studies/" in name}
    assert studies == {"gpu_benchmark/studies/__init__.py", "gpu_benchmark/studies/slow_cartpole.py"}
    assert packed - studies == {
        f"{package}/{path.relative_to(ROOT / folder)}"
        for package, folder in SOURCES.items()
        for path in (ROOT / folder).rglob("*.py")
        if not path.is_relative_to(ROOT / "benchmark" / "studies")
    }
    importing = re.compile(r"^\s*(from|import) .*\bstudies\b", re.MULTILINE)
    assert not [name for name in packed if importing.search(Path("site", name).read_text(encoding="utf-8"))]

    for folder in ("envs", "algos", "benchmark"):
        Path("project", folder).mkdir(parents=True)
        Path("project", folder, "__init__.py").write_text("raise ImportError('this belongs to the user')")
    user = {"cwd": "project", "env": {**os.environ, "PYTHONPATH": str(tmp_path / "site")}}
    where = shell([sys.executable, "-c", "import gpu_algos; print(gpu_algos.__file__)"], **user)
    assert where.stdout.startswith(str(tmp_path / "site"))
    assert shell([sys.executable, "-m", "gpu_benchmark", "copy", "maddpg_gpu"], **user).returncode == 0
    manual = tmp_path / "site" / "gpu_benchmark" / "manual"
    assert {x.relative_to(manual) for x in manual.rglob("*")} == {
        x.relative_to(ROOT / "docs") for x in (ROOT / "docs").rglob("*")
    }
    asked = shell([sys.executable, "-m", "gpu_benchmark", "ask", "What is --tau?", "--model", "."], **user)
    assert asked.stdout.startswith(f"From the manual in {manual}\n") and "The flag --tau" in asked.stdout
    timed = shell([sys.executable, "-m", "gpu_benchmark", *SPEED.split()], **user)
    assert timed.returncode == 0 and "compat.ReplayBuffer against A list" in timed.stdout, timed.stderr
    done = shell([sys.executable, "maddpg_gpu.py", *quick_flags("maddpg_gpu", "--progress --run-dir run")], **user)
    assert done.returncode == 0 and "100%" in done.stderr, done.stderr
    assert read_json("project/run/result.json")["env_steps"] == 640


def test_copy_never_overwrites_and_names_near_matches():
    gatherrl(["copy", "maddpg_gpu.py", "--to", "mine/edited.py"])
    gatherrl(["copy", "maddpg_gpu.py", "--to", "mine/edited.py"])  # an unchanged copy is no conflict
    Path("mine/edited.py").write_text("my work")
    with pytest.raises(SystemExit, match="exists"):
        gatherrl(["copy", "maddpg_gpu", "--to", "mine/edited.py"])
    assert Path("mine/edited.py").read_text() == "my work"
    with pytest.raises(SystemExit, match="Did you mean maddpg_gpu"):
        gatherrl(["copy", "maddpg"])


def test_48_agents_with_a_huge_buffer_are_refused_at_once():
    done = shell(command("maddpg_gpu", "--env-kwargs N=48 --buffer-size 1e8"))
    (line,) = done.stderr.splitlines()
    # A slot and an eighth of 48 × 288 floats with its counter, two slot numbers, 48 × 6 more floats, and a flag.
    assert done.returncode == 1 and f"{(55_296 + 8) * 9 // 8 + 16 + 1152 + 1:,} bytes each" in line
    assert "would fit" in line and "--buffer-size" in line and "maddpg_swarm_gpu" in line
    assert not list(Path().iterdir())


def test_the_buffers_import_nothing_of_the_run_mechanics():
    code = "import sys, gpu_buffers; print([m for m in ('gpu_buffers.run', 'tyro', 'gpu_envs') if m in sys.modules])"
    assert shell([sys.executable, "-c", code]).stdout == "[]\n"


def test_no_source_file_imports_a_mocking_library():
    files = [path for folder in SOURCES.values() for path in (ROOT / folder).rglob("*.py")]
    importing = re.compile(r"^\s*(from|import) .*\b(unittest|mock)\b", re.MULTILINE)
    assert files and not [path for path in files if importing.search(path.read_text(encoding="utf-8"))]
