"""A folder of version 0.1 keeps what its actor and critic saw, though a new run on that simulator sees otherwise."""

import re
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from support import ROOT, module_of, read_json

from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.evaluate import command as evaluate
from gpu_buffers.run import RunError, parse_args
from gpu_buffers.run.store.settings import require_same_run
from gpu_buffers.run.store.upgrade import kwargs_to_resume, stored_env_kwargs

# Written by the released code, commit e155ecf, each with its simulator as sim.py. Never regenerate one.
STORED = [
    "ppo_gpu_privileged_entry",
    "ppo_gpu_batched_state",
    "ppo_gpu_mask_method",
    "ppo_rnn_gpu_mask_entry",
    pytest.param("impala_gpu_privileged_entry", marks=pytest.mark.slow),
]


def unpack(name):
    """Returns today's script."""
    zipfile.ZipFile(ROOT / "tests" / "stored_runs" / f"format1_{name}.zip").extractall("run")
    shutil.move("run/sim.py", "sim.py")
    return module_of(read_json("run/config.json")["script"].removesuffix(".py"))


def run_as_stored(module, flags):
    return module.main(parse_args(module.Args, module.PRESETS, f"{Path('run/flags.txt').read_text()} {flags}".split()))


def printed_return(capsys, *argv):
    capsys.readouterr()
    gatherrl(["eval", *argv, "--trust"])
    return float(re.search(r"^return: (\S+)", capsys.readouterr().out, re.MULTILINE)[1])


def shapes(folder):
    state = torch.load(f"{folder}/checkpoint.pt", weights_only=True)["state"]
    return {part: [x.shape for name, x in state[part].items() if "weight" in name] for part in ("policy", "critic")}


@pytest.mark.parametrize("rebuilt", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", STORED)
def test_it_scores_as_it_did(name, rebuilt, capsys):
    unpack(name)
    if rebuilt:
        Path("run/policy.pt2").unlink()
        gatherrl(["export", "run"])
    assert printed_return(capsys, "run") == pytest.approx(read_json("run/result.json")["eval_return"], abs=0.006)


def test_it_scores_the_same_under_another_id(capsys):
    unpack("ppo_gpu_privileged_entry")
    shutil.copy("sim.py", "other.py")
    assert printed_return(capsys, "run", "--env-id", "other.py:Robot") == printed_return(capsys, "run")


@pytest.mark.parametrize("name", STORED)
def test_it_goes_on_with_todays_script(name, without_export, capsys):
    """First by no steps, which only scores it again."""
    today = unpack(name)
    config, before, score = read_json("run/config.json"), shapes("run"), read_json("run/result.json")["eval_return"]
    for total in (160, 200, 240):
        steps = read_json("run/result.json")["env_steps"]
        Path("run/result.json").unlink()
        result = run_as_stored(today, f"--run-dir run --total-timesteps {total}")
        assert f"from step {steps}" in capsys.readouterr().err and result["env_steps"] == total
        assert total > steps or result["eval_return"] == pytest.approx(score, abs=1e-4)
    after = read_json("run/config.json")
    assert shapes("run") == before and "privileged" not in after
    assert (after["env_kwargs"], after["args"]["env_kwargs"]) == (config["env_kwargs"], config["args"]["env_kwargs"])


@pytest.mark.parametrize(("name", "old_inputs"), [("ppo_gpu_batched_state", 2)])
def test_a_new_run_gives_the_readings_to_its_critic_alone_and_keeps_that(name, old_inputs, without_export):
    run_as_stored(today := unpack(name), "--run-dir new")
    assert [layers[0][1] for layers in shapes("run").values()] == [old_inputs, old_inputs]
    assert [layers[0][1] for layers in shapes("new").values()] == [2, 5]
    assert kwargs_to_resume(Path("new")) == stored_env_kwargs(read_json("new/config.json")) == {}
    with pytest.raises(RunError, match="privileged_keys: unset then, None now"):
        run_as_stored(today, "--run-dir new --total-timesteps 200 --env-kwargs privileged_keys=None")
    assert run_as_stored(today, "--run-dir new --total-timesteps 200")["env_steps"] == 200


def test_a_robot_that_was_trained_on_its_nominal_model_stays_on_it(monkeypatch):
    args = {"env_id": "playground:Go1Getup", "env_kwargs": {}, "total_timesteps": 9, "allow_changed_code": True}
    old = {"args": args, "env_kwargs": {}, "privileged": True, "script_sha256": "", "simulator_sha256": None}
    with pytest.raises(RunError, match="domain_randomization: False then, True now"):
        require_same_run(Path("run"), old, old | {"env_kwargs": {"domain_randomization": True}}, b"")
    nominal = {"env_kwargs": {"domain_randomization": False}}
    require_same_run(Path("run"), old, old | nominal | {"args": args | nominal}, b"")
    monkeypatch.setattr(evaluate, "without_training_defaults", lambda env_id, kwargs: kwargs)
    for names, expected in [({"domain_randomization"}, nominal["env_kwargs"]), (set(), {})]:
        monkeypatch.setattr(evaluate, "argument_names", lambda env_id, names=names: names)
        assert evaluate.carried_kwargs(old, args["env_id"]) == expected
