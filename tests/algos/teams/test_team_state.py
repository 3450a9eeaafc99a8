"""What the multi-agent actor-critic scripts do with `info["state"]` and `info["alive"]`."""

import shutil
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from gymnasium import spaces
from support import ROOT, read_json, rows, set_up, stop_at, those_it_has, train

import gpu_envs
from gpu_benchmark.commands.capture import identical
from gpu_envs.player import Player

pytestmark = pytest.mark.usefixtures("without_export")
MADDPG = ["maddpg_gpu", "maddpg_swarm_gpu"]


class Tanks(gpu_envs.BatchedEnv):
    """A tank starts full or empty, and only `state` tells which. The one step pays its level and fills it."""

    def __init__(self, num_envs, device, offset=0.0):
        agents, space = gpu_envs.Agents(("x", "y"), ("a", "a"), (1, 1), (1, 1)), spaces.Box(-1, 1, (2, 1))
        super().__init__(num_envs, device, space, space, 1, agents)
        self.offset = offset

    def initial_state(self):
        return {"level": torch.randint(2, (self.num_envs, 1)).float()}

    def transition(self, state, action):
        return {"level": torch.ones_like(state["level"])}, state["level"].repeat(1, 2), state["level"][:, 0] < 0

    def observe(self, state):
        return torch.zeros(self.num_envs, 2, 1)

    def info(self, state):
        return {"state": self.offset + state["level"]}


class Dropouts(gpu_envs.BatchedEnv):
    """The second agent is out after the first of three steps, and then reads `junk`."""

    def __init__(self, num_envs, device, junk=0.0):
        agents, space = gpu_envs.Agents(("x", "y"), ("a", "a"), (1, 1), (1, 1)), spaces.Box(-9, 9, (2, 1))
        super().__init__(num_envs, device, space, space, 3, agents)
        self.junk = junk

    def initial_state(self):
        return {"reading": torch.rand(self.num_envs, 2), "alive": torch.ones(self.num_envs, 2, dtype=torch.bool)}

    def transition(self, state, action):
        alive = state["alive"] & (torch.arange(2) == 0)
        return self.initial_state() | {"alive": alive}, action[..., 0] * state["alive"], ~alive.any(1)

    def observe(self, state):
        return torch.where(state["alive"], state["reading"], self.junk)[..., None]

    def info(self, state):
        return {"alive": state["alive"]}


TANKS, DROPOUTS = f"--env-id {__file__}:Tanks", f"--env-id {__file__}:Dropouts"


def saved(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)["state"]


@pytest.mark.parametrize(
    ("script", "flags", "loss"),
    [
        ("maddpg_gpu", "", "qf_loss"),
        ("maddpg_swarm_gpu", "--no-norm-reward --env-kwargs offset=1000.0", "qf_loss"),
        ("mappo_gpu", "--no-norm-reward --norm-obs --env-kwargs offset=1000.0", "value_loss"),
        ("mappo_rnn_gpu", "--no-norm-value --env-kwargs offset=1000.0", "value_loss"),
    ],
)
def test_the_critic_learns_what_only_the_state_tells_and_the_policy_never_takes_it(script, flags, loss):
    """Without the state the squared error is 0.25, of which MAPPO's loss is half."""
    train(script, f"{TANKS} {flags} --gamma 0 --learning-rate 0.02 --run-dir run")
    assert rows("run")[-1][f"losses/{loss}"] < 0.02
    policy = set_up(script, f"{TANKS} {flags}")["policy"]
    assert Player(policy)(torch.zeros(3, 2, 1), {}).shape == (3, 2, 1)


@pytest.mark.parametrize("script", MADDPG)
def test_the_target_takes_the_state_from_before_the_reset(script):
    parts = set_up(script, f"{TANKS} --gamma 0.5 --exploration-noise 0 {those_it_has(script, '--n-step 1')}")
    for _ in range(3):
        parts["collect"]()
    batch = parts["replay"].sample(16)
    assert (batch["final_state"] == 1).all() and torch.equal(batch["state"], batch["reward"][:, :1])
    losses = []
    for final_state in (1.0, 0.0):
        with (
            mock.patch.object(parts["replay"], "sample", return_value=batch),
            mock.patch.object(type(parts["actor_optimizer"]), "step"),
        ):
            batch["final_state"].fill_(final_state)
            losses.append(parts["update"]()["losses/qf_loss"].sum().item())
    assert losses[0] != pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize("script", MADDPG)
def test_what_the_dead_see_changes_no_weight(script):
    for junk in (0.0, 5.0):
        train(script, f"{DROPOUTS} --env-kwargs junk={junk} --total-timesteps 160 --run-dir {junk}")
    for name in saved("0.0").keys() & {"policy", "critic", "critics"}:
        assert identical(saved("0.0")[name], saved("5.0")[name])


@pytest.mark.parametrize("script", MADDPG)
def test_the_dead_give_their_actor_no_gradient(script):
    parts = set_up(script, f"{DROPOUTS} {those_it_has(script, '--n-step 1')}")
    parts["collect"]()
    batch = parts["replay"].sample(16)
    for alive in (True, False):
        batch["alive"].fill_(alive)
        with (
            mock.patch.object(parts["replay"], "sample", return_value=batch),
            mock.patch.object(parts["actor_optimizer"], "step") as step,
        ):
            parts["update"]()
        assert any(gradient.any() for gradient in step.call_args.args[0]) == alive


@pytest.mark.parametrize("env", [TANKS, DROPOUTS])
@pytest.mark.parametrize(("script", "flags"), [*((script, "") for script in MADDPG), ("mappo_gpu", "--norm-obs")])
def test_a_resumed_run_has_the_same_bits(script, flags, env):
    flags = f"{env} {flags} --total-timesteps 160"
    train(script, f"{flags} --run-dir whole")
    stop_at(script, 80, f"{flags} --run-dir resumed")
    train(script, f"{flags} --run-dir resumed")
    assert identical(saved("whole"), saved("resumed"))


@pytest.mark.parametrize("script", [*MADDPG, "mappo_gpu"])
def test_a_released_run_with_a_state_and_deaths_goes_on_as_it_began(script, capsys):
    """Written by commit e155ecf. The swarm's replay is in float16, which today is too narrow for its readings."""
    zipfile.ZipFile(ROOT / "tests" / "stored_runs" / f"format1_{script}_state_and_deaths.zip").extractall("run")
    shutil.move("run/sim.py", "sim.py")
    parts, score = saved("run").keys(), read_json("run/result.json")["eval_return"]
    Path("run/result.json").unlink()
    flags = f"{Path('run/flags.txt').read_text()} --run-dir run --allow-changed-code"
    assert train(script, flags, quick=False)["eval_return"] == pytest.approx(score, abs=1e-4)
    for steps in (200, 240):
        assert train(script, f"{flags} --total-timesteps {steps}", quick=False)["env_steps"] == steps
        assert f"from step {steps - 40}" in capsys.readouterr().err and saved("run").keys() == parts
