"""Defaults that follow from the task."""

import importlib
import math
from types import SimpleNamespace

import pytest
import torch
from gymnasium import spaces
from support import module_of, read_json, set_up, stop_at, train

import gpu_envs
from gpu_benchmark.loading import load_runs
from gpu_buffers.run import Run, parse_args, rules
from gpu_buffers.run.networks import RewardScale
from gpu_buffers.run.startup.flag import RULE
from gpu_buffers.run.tasks.random_play import Task, examine

pytestmark = pytest.mark.usefixtures("without_export")


class Pays(gpu_envs.BatchedEnv):
    """A wage and the action in every step, or only in the last."""

    def __init__(self, num_envs, device="cpu", wage=0.0, late=False, terminates=False):
        super().__init__(num_envs, device, spaces.Box(0, 50, (1,)), spaces.Discrete(2), 50)
        self.wage, self.late, self.terminates = wage, late, terminates

    def initial_state(self):
        return {"t": torch.zeros(self.num_envs)}

    def transition(self, state, action):
        last = state["t"] == 49
        return {"t": state["t"] + 1}, self.wage + action * (last | (not self.late)), last & self.terminates

    def observe(self, state):
        return state["t"][:, None].clone()


@pytest.mark.parametrize(
    ("kwargs", "late", "pays", "offset"),
    [
        ({}, False, True, 0),
        ({"late": True}, True, True, 0),
        ({"wage": 100}, False, True, 101),
        ({"wage": -100}, False, False, -99),
        ({"wage": -1}, False, False, 0),
        ({"wage": 100, "terminates": True}, False, True, 0),
    ],
)
def test_what_random_play_shows(kwargs, late, pays, offset):
    assert examine(Pays(8, **kwargs), math.inf) == Task("batched", 50, False, late, pays, offset)


def test_an_outside_simulator_and_opposing_teams_are_told_apart():
    assert examine(gpu_envs.make("gym:CartPole-v1", 2), 0)[:3] == ("outside", 500, False)
    assert examine(gpu_envs.make("simple_tag", 2), 0)[:3] == ("batched", 25, True)


@pytest.mark.parametrize(
    ("limit", "late", "gamma"), [(25, False, 0.95), (200, False, 0.975), (50, True, 0.98), (None, False, 0.99)]
)
def test_the_discount(limit, late, gamma):
    assert rules.discount().metadata[RULE](Task("batched", limit, pays_late=late), None) == gamma


def test_an_offset_leaves_every_return_the_same_but_for_one_constant():
    """With γ = 0.5, an offset of 3 is worth 6 for ever. A termination must cost what is left of that."""
    stream = set_up("ppo_gpu", "--gamma 0.5 --reward-offset 3")["stream"]
    assert stream.less_offset(torch.tensor([10.0, 10]), torch.tensor([False, True])).tolist() == [7, 10 - 6]


def test_the_reward_scale_by_hand():
    scale = RewardScale(torch.zeros(2), gamma=0.5)
    scale.observe(torch.tensor([2.0, 6]), torch.tensor([False, True]))
    scale.observe(torch.tensor([1.0, 6]), torch.tensor([False, False]))  # returns of 2, 6, 2 and 6
    assert scale(torch.tensor([3.0])).item() == 1.5
    steady = RewardScale(torch.zeros(2), gamma=0)
    steady.observe(torch.tensor([10.0, 10]), torch.tensor([False, False]))
    assert steady(torch.tensor([10.0])).item() == 5


def test_values_are_printed_and_stored_and_a_resumed_run_keeps_them(capsys, monkeypatch):
    flags = f"--env-id {__file__}:Pays --env-kwargs late=True --total-timesteps 8000 --num-steps 50 --run-dir run"
    stop_at("ppo_gpu", 400, flags)
    assert "--gamma 0.98" in capsys.readouterr().out and "gamma" in read_json("run/config.json")["by_task"]
    monkeypatch.setattr("gpu_buffers.run.tasks.settling.examine", None)
    train("ppo_gpu", flags)
    assert read_json("run/config.json")["args"]["gamma"] == 0.98


@pytest.mark.parametrize("script", ["sac_gpu", "td3_gpu"])
@pytest.mark.parametrize(("task", "hold", "steps"), [("MountainCarContinuous-v0", 16, 999 * 16), ("Pays", 1, 50 * 16)])
def test_the_warm_up_searches_only_where_random_play_finds_no_reward(script, task, hold, steps):
    fields = importlib.import_module(f"gpu_algos.{script}").Args.__dataclass_fields__
    found = examine(Pays(8) if task == "Pays" else gpu_envs.make(task, 8), math.inf)
    args = SimpleNamespace(num_envs=16, total_timesteps=10**6, demonstrations=())
    assert [fields[name].metadata[RULE](found, args) for name in ("exploration_hold", "learning_starts")] == [
        hold,
        steps,
    ]


def test_runs_whose_rules_gave_other_values_are_one_method():
    train("ppo_gpu", "--env-id Pendulum-v1 --run-dir runs/a")
    train("ppo_gpu", "--env-id CartPole-v1 --run-dir runs/b")
    settings = load_runs("runs").settings
    assert {each["gamma"] for each in settings} == {0.975, 0.99} and {each["method"] for each in settings} == {
        "ppo_gpu"
    }


@pytest.mark.parametrize("script", ["sac_gpu", "mbpo_gpu", "ppo_population_gpu"])
def test_long_episodes_of_an_outside_simulator_are_evaluated_sparingly(script):
    module = module_of(script)
    flags = "--env-id gym:Pendulum-v1 --env-kwargs max_episode_steps=1000 --num-envs 2 --total-timesteps 24000"
    run = Run(parse_args(module.Args, module.PRESETS, flags.split()), module.__file__)
    run.open(module.SUPPORTS)
    assert run.args.eval_episodes == 20 and run.args.eval_interval >= 200_000
