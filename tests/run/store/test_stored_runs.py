"""Run folders that releases wrote still open, report, score, export and resume. Never regenerate one."""

import hashlib
import json
import math
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from support import ROOT, module_of, read_json, rows, shell, single_run

from gpu_algos.parts import Teacher
from gpu_algos.stored.trust import is_shipped
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.scripts import import_script
from gpu_benchmark.loading import load_runs
from gpu_buffers.run import RunError, parse_args
from gpu_buffers.run.store.released_scripts import released_name

STORED = ROOT / "tests" / "stored_runs"
IN_0_2, IN_0_3 = (list(read_json(ROOT / f"tests/released_interface_{x}.json")["scripts"]) for x in ("0_2", "0_3"))
LANGUAGE = "grpo_lm_gpu"


def folders(prefix, scripts):
    quick = ("ppo_gpu", "maddpg_gpu")
    return [pytest.param(f"{prefix}_{name}", marks=() if name in quick else pytest.mark.slow) for name in scripts]


# Version 0.1 wrote a `format1` folder, if it had that script. Version 0.2.0, commit 57397f3, wrote each `0_2`.
WITH_A_SCRIPT_THAT_RUNS = [*folders("0_2", IN_0_2), *folders("0_3", IN_0_3)]
EVERY = [*folders("format1", [name for name in IN_0_2 if name != LANGUAGE]), *WITH_A_SCRIPT_THAT_RUNS]


def unpack(name):
    """As `run`. Returns today's script."""
    if name.endswith(LANGUAGE):
        with zipfile.ZipFile(STORED / f"format1_{LANGUAGE}.zip") as first:  # it has the model and the simulator
            first.extractall(members=[file for file in first.namelist() if not file.startswith("run/")])
    zipfile.ZipFile(STORED / f"{name}.zip").extractall("run")
    return module_of(read_json("run/config.json")["script"].removesuffix(".py"))


def held_script():
    return import_script(Path(shutil.copy("run/script.py", read_json("run/config.json")["script"])))


def stored_args(module, flags):
    return parse_args(module.Args, module.PRESETS, f"{Path('run/flags.txt').read_text()} {flags}".split())


def steps_of(module, times):
    at_once = getattr(module, "UPDATES_AT_ONCE", 1)  # IQL's
    return math.ceil(160 * times / at_once) * at_once


def go_on(module, times, flags=""):
    result = module.main(stored_args(module, f"--run-dir run --total-timesteps {160 * times} {flags}"))
    assert result["env_steps"] == steps_of(module, times)


def edit_held(old, new):
    """As if the run had been trained with that edit."""
    source = Path("run/script.py").read_bytes()
    assert old in source
    Path("run/script.py").write_bytes(source := source.replace(old, new))
    config = read_json("run/config.json") | {"script_sha256": hashlib.sha256(source).hexdigest()}
    Path("run/config.json").write_text(json.dumps(config))


def contents():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file() and path.name != ".lock"}


def scored(capsys, run, *flags):
    capsys.readouterr()
    gatherrl(["eval", str(run), "--json", *flags])
    records = json.loads(capsys.readouterr().out)
    if records[0]["env_id"] == "tic_tac_toe":  # it plays each seat in turn
        return sum(each["scores"][f"episodic_return/{each['team']}"] for each in records) / len(records)
    return records[0]["scores"]["episodic_return"]


@pytest.mark.parametrize("name", EVERY)
def test_it_is_reported_and_its_policy_is_rebuilt_as_it_was(name, capsys):
    unpack(name)
    run = single_run("run")
    score = read_json(run / "result.json")["eval_return"]
    assert [each["eval_return"] for each in load_runs(run).runs if "teacher" not in each["run"]] == [score]
    if name.endswith(LANGUAGE):
        shutil.rmtree("run/adapter")
        gatherrl(["export", "run", "--trust"])  # of its simulator
        assert Path("run/adapter").is_dir() and scored(capsys, run, "--trust") == score
        return
    (run / "policy.pt2").unlink()
    gatherrl(["export", str(run)])
    if Path("run/expected.pt").exists():
        expected = torch.load("run/expected.pt", weights_only=True)
        torch.testing.assert_close(torch.export.load("run/policy.pt2").module()(expected["obs"]), expected["action"])
    assert scored(capsys, run) == pytest.approx(score, rel=0.01, abs=0.006)
    gatherrl(["eval", str(run), "--episodes", "1", "--video", "out.gif", "--video-episodes", "1"])
    assert Path("out.gif").read_bytes().startswith(b"GIF8")


@pytest.mark.parametrize("name", EVERY)
def test_it_goes_on_with_todays_script_and_keeps_its_own(name, without_export, capsys):
    today, held = unpack(name), Path("run/script.py").read_bytes()
    for times in (2, 3):
        go_on(today, times, "--execution auto" * (not name.endswith(LANGUAGE)))
        assert f"from step {steps_of(today, times - 1)}" in capsys.readouterr().err
    kept = sorted(path.read_bytes() for path in Path("run").glob("script*.py"))
    assert kept == sorted({held, Path(today.__file__).read_bytes()})
    assert read_json("run/config.json")["resolved"]["execution"] == "eager"


@pytest.mark.parametrize(("name", "scaled"), [("format1_ppo_explore_gpu", True), ("format1_sac_gpu", False)])
def test_rewards_stay_as_they_were_in_a_script_that_had_no_flag_for_them(name, scaled, without_export):
    go_on(unpack(name), 2)
    assert read_json("run/config.json")["args"]["norm_reward"] is scaled


def test_every_released_script_is_known_by_its_text():
    for version, scripts in (("0_2", IN_0_2), ("0_3", IN_0_3)):
        held = [zipfile.ZipFile(STORED / f"{version}_{name}.zip").read("script.py") for name in scripts]
        assert list(map(released_name, held)) == scripts


@pytest.mark.parametrize("name", WITH_A_SCRIPT_THAT_RUNS)
def test_an_unchanged_copy_of_a_released_script_trains_and_resumes_its_folder(name, without_export, capsys):
    unpack(name)
    held, before = held_script(), read_json("run/result.json")
    result = held.main(stored_args(held, "--run-dir new"))
    assert (result["env_steps"], result["updates"]) == (steps_of(held, 1), before["updates"])
    go_on(held, 2)
    assert f"from step {steps_of(held, 1)}" in capsys.readouterr().err
    go_on(held, 3)


def test_a_script_without_a_stream_refuses_an_offset():
    unpack("0_2_ppo_gpu")
    with pytest.raises(RunError, match="would ignore --reward-offset"):
        (held := held_script()).main(stored_args(held, "--run-dir new --reward-offset 5"))


def test_a_0_2_copy_discounts_chunks_as_the_release_did_and_leaves_the_callers_args(without_export, capsys):
    unpack("0_2_ppo_gpu")
    held = held_script()
    args = stored_args(held, "--gamma 0.9 --env-kwargs action_chunk=2")
    for run, gamma, discount in (("first", 0.9, 0.81), ("second", 0.5, 0.25)):
        args.run_dir, args.gamma = run, gamma
        given = vars(args) | {"env_kwargs": {"action_chunk": 2}}
        held.main(args)
        assert vars(args) == given and f"from one to the next is {discount}." in capsys.readouterr().err
        stored = read_json(f"{run}/config.json")
        assert (stored["args"]["gamma"], stored["env_kwargs"]["chunk_gamma"]) == (pytest.approx(discount), gamma)
    assert rows("first")[0]["losses/value_loss"] == pytest.approx(1.2981, rel=1e-3)  # the release's own figure


def test_a_copy_that_gatherrl_writes_is_shipped_and_resumes_a_released_folder(without_export):
    unpack("format1_ppo_gpu")
    gatherrl(["copy", "ppo_gpu"])
    assert (source := Path("ppo_gpu.py").read_bytes()) != (ROOT / "algos" / "ppo_gpu.py").read_bytes()
    assert is_shipped(source) and not is_shipped(source + b"#")
    go_on(import_script(Path("ppo_gpu.py")), 2)


@pytest.mark.parametrize("name", ["format1_ppo_gpu", "0_2_ppo_gpu"])
@pytest.mark.parametrize("edited", ["its own", "today's"])
def test_after_an_edit_to_either_script_it_goes_on_only_if_allowed(name, edited, without_export):
    today = unpack(name)
    if edited == "its own":
        edit_held(b"\ndef main(", b"\n# edited\ndef main(")
    else:
        Path("ppo_gpu.py").write_bytes(Path(today.__file__).read_bytes() + b"# edited\n")
        today = import_script(Path("ppo_gpu.py"))
    before = contents()
    with pytest.raises(RunError, match=r"The script changed .* --allow-changed-code"):
        go_on(today, 2)
    assert contents() == before
    go_on(today, 2, "--allow-changed-code")


def test_a_0_1_folder_teaches_with_todays_script():
    unpack("format1_ppo_gpu")
    teacher, expected = Teacher("run"), torch.load("run/expected.pt", weights_only=True)
    assert teacher.has_distribution
    torch.testing.assert_close(teacher.policy(expected["obs"]), expected["action"])


def test_an_edited_0_1_script_scores_if_it_imports_and_otherwise_gets_the_upgrade_step(capsys):
    unpack("format1_ppo_gpu")
    Path("run/policy.pt2").unlink()
    edit_held(b"\ndef main(", b"\n# edited\ndef main(")
    assert scored(capsys, "run", "--trust") == pytest.approx(read_json("run/result.json")["eval_return"], rel=0.01)
    edit_held(b"# edited", b"import gpu_buffers.run.link")
    before = contents()
    with pytest.raises(SystemExit, match=r"script\.py needs an edit: .*gpu_buffers\.run\.link.*class Args\(RunArgs\)"):
        gatherrl(["export", "run", "--trust"])
    assert contents() == before and load_runs("run").runs[0]["state"] == "finished"


@pytest.mark.slow
def test_a_0_1_copy_gets_the_upgrade_step_and_leaves_its_folder_alone():
    unpack("format1_ppo_gpu")
    before, flags = contents(), Path("run/flags.txt").read_text().split()
    done = shell([sys.executable, shutil.copy("run/script.py", "mine.py"), *flags, "--run-dir", "run"])
    assert done.returncode == 1 and "class Args(RunArgs)" in done.stderr and "Traceback" not in done.stderr
    assert contents() == before
