"""From a run folder to scores, videos and exported policies."""

import json
import re
import sys
from pathlib import Path
from unittest import mock

import onnxruntime
import psutil
import pytest
import torch
from PIL import Image
from support import ROOT, SINGLE_RUNS, read_json, shell, stop_at, train
from torch.utils._pytree import tree_leaves

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands import export
from gpu_benchmark.commands.evaluate.intervals import interval, t_quantile
from gpu_envs.evaluation.video import write_video
from gpu_envs.player import extra_inputs
from gpu_envs.registry import BUILT_IN

every_script = pytest.mark.parametrize("script", SINGLE_RUNS)
ORIGINALS = {"simple_spread": "pettingzoo:mpe2.simple_spread_v4"} | {
    n: f"gym:{n}" for n in ("CartPole-v1", "Pendulum-v1")
}


def printed_return(capsys, *argv):
    capsys.readouterr()
    gatherrl(["eval", *argv])
    output = capsys.readouterr()
    return [
        float(number) for number in re.search(r"return: (\S+) \(95% interval (\S+) to (\S+)\)", output.out).groups()
    ]


def test_intervals_by_hand():
    assert [t_quantile(n) for n in (1, 2, 9, 10**6)] == pytest.approx([12.706, 4.303, 2.262, 1.960], abs=1e-3)
    assert interval([1.0, 2.0, 3.0]) == pytest.approx((2 - 2.484, 2 + 2.484), abs=1e-3)


@pytest.mark.sampled
@every_script
def test_eval_repeats_the_runs_score_and_agrees_with_the_original(script, capsys):
    result = train(script, "--run-dir run --eval-episodes 60")
    mean, low, high = printed_return(capsys, "run")
    assert mean == pytest.approx(result["eval_return"], abs=0.006) and low < mean < high
    config = read_json("run/config.json")
    if (original := ORIGINALS.get(config["args"]["env_id"])) and not config["env_kwargs"].get("pixels"):
        _, their_low, their_high = printed_return(capsys, "run", "--env-id", original)
        assert their_low < high and low < their_high


def test_eval_carries_arguments_over_and_refuses_other_spaces(capsys):
    train("maddpg_gpu", "--env-id simple_tag --env-kwargs max_cycles=7 num_good=2 --run-dir run")
    gatherrl(["eval", "run", "--env-id", "pettingzoo:mpe2.simple_tag_v4"])
    assert re.search("(?s)of 7.0 steps.*return of adversary.*return of agent", capsys.readouterr().out)
    for flags, message in [
        ("--env-kwargs num_good=3", r"trained for observations of shape \(5, 20\)"),
        ("--env-kwargs continuous_actions=False", "trained for actions of shape .* from 0 to 1"),
        ("--video out.mp4", r"\.gif"),
        ("--episodes 0", "1 or more"),
    ]:
        with pytest.raises(SystemExit, match=message):
            gatherrl(["eval", "run", *flags.split()])
    Path("empty").mkdir()
    with pytest.raises(SystemExit, match="no run folder"):
        gatherrl(["eval", "empty"])


@pytest.mark.parametrize("env_id", BUILT_IN)
def test_every_built_in_environment_is_drawn(env_id):
    space = gpu_envs.make(env_id).single_action_space
    space.seed(0)
    limits = {name: 7 for name in gpu_envs.default_kwargs(env_id) if name.startswith("max_")}
    with open("out.gif", "wb") as file:
        write_video(file, lambda obs: torch.tensor(space.sample())[None], env_id, limits, 2, seed=1)
    with Image.open("out.gif") as image:
        assert (
            2 < image.n_frames <= (84 if env_id == "connect_four" else 14)
            and len(image.convert("RGB").getcolors(1000)) > 3
        )


@pytest.mark.sampled
@every_script
def test_a_stopped_run_is_scored_drawn_and_exported_from_its_checkpoint(script, capsys):
    stop_at(script, 320, "--run-dir run")
    from_checkpoint = printed_return(capsys, "run", "--video", "out.gif", "--video-episodes", "1")
    assert Path("out.gif").exists() and not Path("run/policy.pt2").exists()
    gatherrl(["export", "run"])
    Path("run/checkpoint.pt").rename("checkpoint.pt")
    assert printed_return(capsys, "run") == from_checkpoint
    Path("checkpoint.pt").rename("run/checkpoint.pt")
    Path("run/policy.pt2").write_bytes(b"from some other torch")
    assert printed_return(capsys, "run") == from_checkpoint


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("script", "flags"),
    [
        *((script, "") for script in SINGLE_RUNS),
        ("mappo_gpu", "--env-id tag_grid"),
        ("ppo_gpu", "--env-id Pendulum-v1"),
        pytest.param("ppo_gpu", "--env-id gym:FrozenLake-v1", marks=pytest.mark.slow),
        pytest.param(
            "maddpg_gpu",
            "--env-id simple_speaker_listener --env-kwargs continuous_actions=False",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_export_rebuilds_the_same_policy_and_onnx_agrees_at_any_batch_size(script, flags):
    train(script, f"{flags} --run-dir run")
    config, trained = read_json("run/config.json"), torch.export.load("run/policy.pt2").module()
    Path("run/policy.pt2").unlink()
    with mock.patch.object(gpu_envs, "make", side_effect=AssertionError("export needs no simulator")):
        gatherrl(["export", "run", "--onnx", "policy.onnx"])
    rebuilt, runtime = torch.export.load("run/policy.pt2").module(), onnxruntime.InferenceSession("policy.onnx")
    for batch in (1, 2, 100):
        obs, info = gpu_envs.make(config["args"]["env_id"], batch, **config["env_kwargs"]).reset()
        extra = extra_inputs(trained).items()
        inputs = {"obs": obs, **{name: info.get(name, torch.randn(batch, *row.shape)) for name, row in extra}}
        wanted = tree_leaves(trained(*inputs.values()))
        torch.testing.assert_close(tree_leaves(rebuilt(*inputs.values())), wanted, atol=0, rtol=0)
        outputs = runtime.run(None, {name: value.numpy() for name, value in inputs.items()})
        torch.testing.assert_close([torch.from_numpy(output) for output in outputs], wanted, atol=1e-5, rtol=0)
    assert b"script.py" not in Path("policy.onnx").read_bytes()


@pytest.mark.slow
def test_onnx_that_disagrees_is_refused_and_the_docs_run_it_without_torch():
    train("ppo_gpu", "--env-id Pendulum-v1 --run-dir run")
    train("ppo_gpu", "--env-id Pendulum-v1 --run-dir other --seed 2")
    other = export.to_onnx(torch.export.load("other/policy.pt2"))
    with mock.patch.object(export, "to_onnx", return_value=other), pytest.raises(SystemExit, match="differ"):
        gatherrl(["export", "run", "--onnx", "policy.onnx"])
    assert not Path("policy.onnx").exists()

    gatherrl(["export", "run", "--onnx", "policy.onnx"])
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "policies.md").read_text(), re.DOTALL)
    (code,) = [block for block in blocks if "onnxruntime" in block]
    done = shell([sys.executable, "-c", f"import sys; sys.modules['torch'] = None\n{code}"])
    assert done.returncode == 0 and abs(float(done.stdout.strip("[]\n"))) <= 2, done.stderr


def test_a_flag_that_config_json_lacks_has_its_default(capsys):
    result = train("ppo_gpu", "--run-dir run")
    config = read_json("run/config.json")
    lacking = {name: config["args"].pop(name) for name in ("gae_lambda", "norm_obs", "wandb_entity")}
    Path("run/config.json").write_text(json.dumps(config))
    Path("run/policy.pt2").unlink()
    assert printed_return(capsys, "run")[0] == pytest.approx(result["eval_return"], abs=0.006)
    train("ppo_gpu", f"--run-dir run --total-timesteps {2 * result['env_steps']}")
    assert f"from step {result['env_steps']:,}" in capsys.readouterr().err
    assert lacking.items() <= read_json("run/config.json")["args"].items()


def test_saving_does_not_double_memory():
    code = """
import resource, torch
from pathlib import Path
from gpu_buffers import ReplayBuffer
from gpu_buffers.run.store.checkpoint import first_non_finite, gather_state, save_checkpoint
rows = torch.ones(1000, 1000)
replay = ReplayBuffer(100_000, {"x": rows})
for _ in range(50):
    replay.add(x=rows)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
state = gather_state({"replay": replay})
first_non_finite(state, {})
save_checkpoint(Path("checkpoint.pt"), state)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    growth = int(shell([sys.executable, "-c", code]).stdout) * (1024 if psutil.LINUX else 1)
    assert growth < 50e6 and 200e6 < Path("checkpoint.pt").stat().st_size < 201e6  # the filled half alone
