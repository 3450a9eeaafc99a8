"""The library finds a script's flags by their types, whatever they are called."""

import re
from pathlib import Path

import pytest
from support import ROOT, quick_flags, read_json

from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.scripts import import_script
from gpu_benchmark.commands.sweep.plan import make_plan
from gpu_benchmark.loading import load_policy, load_runs
from gpu_buffers.run import RunError, parse_args
from gpu_buffers.run.startup import sizes

pytestmark = pytest.mark.usefixtures("without_export")
OTHER_NAMES = {
    "buffer_on_cpu": "spill",
    "buffer_in_half": "narrow",
    "activation": "curve",
    "encoder": "eyes",
    "hidden_size": "units",
    "batch_size": "draws",
}


def renamed(script, more=""):
    """Returns what trains that script with other names for its flags, and with `more` flags."""
    names = "|".join(OTHER_NAMES)
    source = (ROOT / "algos" / f"{script}.py").read_text("utf-8")
    source = re.sub(rf'(?:(?<=args\.)|(?<=self\.)|(?<=^    )(?=\w+:)|(?<="))({names})\b', by_name, source, flags=re.M)
    Path("mine.py").write_text(source.replace("(RunArgs):\n", f"(RunArgs):\n    {more}\n"), "utf-8")
    module = import_script(Path("mine.py"))
    quick = re.sub(names.replace("_", "-"), by_name, " ".join(quick_flags(script, "--total-timesteps 80")))
    return lambda flags: module.main(parse_args(module.Args, None, f"{quick} {flags}".split()))


def by_name(found):
    return OTHER_NAMES[found[0].replace("-", "_")]


def test_a_free_flag_may_change_and_half_storage_may_end():
    train = renamed("maddpg_gpu")
    train("--run-dir run --narrow")
    assert train("--run-dir run --total-timesteps 160 --spill")["env_steps"] == 160
    with pytest.raises(RunError, match="--narrow: False then, True now"):
        train("--run-dir run --total-timesteps 240 --narrow")


def test_a_free_flag_tells_no_methods_apart_and_a_former_name_alone_frees_none():
    train = renamed("maddpg_gpu", "buffer_on_cpu: bool = False")
    for seed, flags in enumerate(("", "--spill", "--buffer-on-cpu")):
        train(f"--run-dir runs/{seed} --seed {seed} {flags}")
    first, second, third = (run["method"] for run in sorted(load_runs("runs").runs, key=lambda run: run["run"]))
    assert first == second != third
    with pytest.raises(RunError, match="--buffer-on-cpu: False then, True now"):
        train("--run-dir runs/0 --seed 0 --buffer-on-cpu")


def test_a_free_flag_keeps_a_sweeps_runs_in_their_folders():
    renamed("maddpg_gpu")

    def folder(flag):
        Path("study.toml").write_text(f'scripts = ["mine.py"]\n[flags]\n{flag}')
        return make_plan(Path("study.toml"), Path("out")).jobs[0].folder

    assert folder("") == folder("spill = true") != folder("narrow = true")


def test_a_structural_flag_must_be_the_parents():
    train = renamed("ppo_gpu")
    train("--run-dir parent --curve relu")
    with pytest.raises(RunError, match="was trained with --curve relu"):
        train("--init-from parent")
    assert train("--init-from parent --curve relu")["env_steps"] == 80


def test_a_part_is_kept_watched_and_used_to_rebuild_the_policy():
    train, flags = renamed("ppo_pixels_gpu"), "--env-kwargs image_size=16 --eyes my_nature.py:NatureEncoder"
    gatherrl(["copy", "nature"])
    Path("run").mkdir()
    Path("run/eyes_part.py").write_text("mine")
    with pytest.raises(RunError, match=r"holds a eyes_part\.py"):
        train(f"--run-dir run {flags}")
    Path("run/eyes_part.py").unlink()
    train(f"--run-dir run {flags}")
    source = Path("my_nature.py").read_bytes()
    assert Path("run/eyes_part.py").read_bytes() == source and list(read_json("run/config.json")["parts_sha256"])
    Path("my_nature.py").write_bytes(source + b"# edited\n")
    with pytest.raises(RunError, match="The eyes changed"):
        train(f"--run-dir run {flags} --total-timesteps 160")
    Path("my_nature.py").unlink()
    Path("run/policy.pt2").unlink()
    assert callable(load_policy("run"))


def test_an_update_that_cannot_fit_is_refused_by_its_flags(monkeypatch):
    monkeypatch.setattr(sizes, "free_bytes", lambda device: 1e9)
    with pytest.raises(RunError, match=r"at least 8\.2 GB.* Lower --draws 1_000_000 or --units 1_024\.$"):
        renamed("td3_gpu")("--draws 1e6 --units 1024")
