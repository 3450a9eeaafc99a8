"""A score is of the policy that ships, on the episodes that were meant."""

import json
import re
from pathlib import Path

import pytest
import torch
from support import read_json, rows, train
from torch import nn

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.evaluate.intervals import mean_with_interval
from gpu_benchmark.commands.evaluate.reordered import Reordered
from gpu_buffers.run import RunError, accelerate
from gpu_buffers.run.store.entry_order import entry_orders

SIMULATORS = """
import gymnasium, numpy as np, torch, gpu_envs
from gymnasium import spaces

class Paid(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)
    evaluation_kwargs = {"split": "test"}

    def __init__(self, split="train", pay=1.0):
        self.pay = pay * {"train": 9, "test": 7}[split]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.see(), {}

    def see(self):
        return np.zeros(2, np.float32)

    def step(self, action):
        return self.see(), self.pay, True, False, {}

class Days(Paid):
    day = -1

    def reset(self, *, seed=None, options=None):
        self.day += 1
        self.pay = 1 + self.day % 4
        return super().reset(seed=seed)

class DaysFromAGenerator(Paid):
    def __init__(self, split="train"):
        self.days = (1 + day % 4 for day in range(999))

    def reset(self, *, seed=None, options=None):
        self.pay = next(self.days)
        return super().reset(seed=seed)

class Broken(Paid):
    def step(self, action):
        return self.see(), float("nan"), True, False, {}

class Panels(Paid):
    order = ("lamp", "noise")

    def __init__(self, split="train"):
        self.observation_space = spaces.Dict([(name, spaces.Discrete(2)) for name in self.order])

    def see(self):
        self.lamp = int(self.np_random.integers(2))
        return {"lamp": self.lamp, "noise": int(self.np_random.integers(2))}

    def step(self, action):
        reward = float(action == self.lamp)
        return self.see(), reward, True, False, {}

class Swapped(Panels):
    order = ("noise", "lamp")

class Ageing(gpu_envs.BatchedEnv):
    def __init__(self, num_envs, device="cpu"):
        super().__init__(num_envs, device, spaces.Box(0, 1, (2,)), spaces.Discrete(2), 2)
        self.age = torch.zeros(())

    def initial_state(self):
        return {"x": torch.zeros(self.num_envs, 2)}

    def observe(self, state):
        return state["x"]

    def transition(self, state, action):
        return state, state["x"][:, 0] + self.age.add_(1), state["x"][:, 0] > 1
"""


@pytest.fixture(autouse=True)
def simulators(in_scratch_folder):
    Path("sims.py").write_text(SIMULATORS)


def scored(capsys, *words):
    capsys.readouterr()
    gatherrl(["eval", *words, "--json"])
    return json.loads(capsys.readouterr().out)[0]


def first_action(obs):
    return torch.zeros(len(obs), dtype=torch.int64)


@pytest.mark.parametrize("execution", ["eager", "capture"])
def test_a_policy_is_scored_in_evaluation_mode_and_left_as_it_was(execution):
    class Policy(nn.Sequential):
        def forward(self, obs):
            return super().forward(obs).argmax(1)

    policy = Policy(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2), nn.Dropout().eval())
    cpu = torch.device("cpu")
    evaluate = gpu_envs.evaluator(policy, "CartPole-v1", 9, cpu, {}, lambda step: accelerate(step, execution, cpu))
    returns = [evaluate().returns, gpu_envs.evaluate(policy, "CartPole-v1", 9).returns]
    assert [module.training for module in policy] == [True, True, True, False] and not policy[0].num_batches_tracked
    shipped = gpu_envs.evaluate(policy.eval().forward, "CartPole-v1", 9).returns
    assert all(torch.equal(each, shipped) for each in returns)


@pytest.mark.parametrize("typed", ["", "--env-kwargs split=train"])
def test_the_run_and_the_command_score_the_held_out_split(typed, capsys):
    result = train("ppo_gpu", f"--env-id sims.py:Paid --total-timesteps 120 --run-dir run {typed}")
    record = scored(capsys, "run")
    assert rows("run")[-1]["charts/episodic_return"] == 9 and result["eval_return"] == 7
    assert record["scores"]["episodic_return"] == 7 and record["env_kwargs"]["split"] == "test"
    assert scored(capsys, "run", "--env-kwargs", "split=train")["scores"]["episodic_return"] == 9
    config = read_json("run/config.json")
    config["env_kwargs"]["split"] = "train"  # as 0.2 recorded the default
    Path("run/config.json").write_text(json.dumps(config))
    assert scored(capsys, "run")["scores"]["episodic_return"] == 7


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [("Days", {}), ("DaysFromAGenerator", {}), pytest.param("Days", {"worker_processes": 2}, marks=pytest.mark.slow)],
)
def test_a_simulator_that_moves_through_scenarios_is_seen_in_all(name, kwargs):
    evaluate = gpu_envs.evaluator(first_action, f"sims.py:{name}", 8, "cpu", kwargs, lambda step: step)
    for played in (evaluate(), gpu_envs.evaluate(first_action, f"sims.py:{name}", 8, "cpu", kwargs)):
        assert sorted(played.returns.tolist()) == [1, 1, 2, 2, 3, 3, 4, 4]


def test_any_other_simulator_plays_its_episodes_side_by_side():
    batches = set()
    gpu_envs.evaluate(lambda obs: batches.add(len(obs)) or first_action(obs), "gym:CartPole-v1", 8)
    assert batches == {8}


def test_every_evaluation_starts_from_the_same_simulator():
    evaluate = gpu_envs.evaluator(first_action, "sims.py:Ageing", 3, "cpu", {}, lambda step: step)
    assert [evaluate().returns.tolist() for _ in range(2)] == [[3, 3, 3]] * 2


def test_entries_are_matched_by_name(capsys):
    train("ppo_gpu", "--env-id sims.py:Panels --total-timesteps 1200 --learning-rate 0.01 --run-dir run")
    assert scored(capsys, "run", "--env-id", "sims.py:Swapped", "--episodes", "40")["scores"]["episodic_return"] == 1
    with pytest.raises(RunError, match=r"in the order \['lamp', 'noise'\]"):
        train("ppo_gpu", "--env-id sims.py:Swapped --init-from run")


def test_agents_and_actions_are_matched_by_name_too():
    def team(*names):
        return {"agents": {"names": names}}

    orders = entry_orders(team("a", "b", "c"), team("c", "a", "b"), "own")
    by_agent = Reordered(lambda obs: obs[..., 0] + torch.tensor([10, 20, 30]), **orders)
    assert by_agent(torch.tensor([[[3], [1], [2]]])).tolist() == [[33, 11, 22]]
    there, here = ({"action_parts": x} for x in ([("a", 0, 1), ("b", 1, 3)], [("b", 0, 2), ("a", 2, 3)]))
    assert Reordered(lambda obs: obs, **entry_orders(there, here, "own"))(torch.tensor([[1, 2, 3]])).tolist() == [
        [2, 3, 1]
    ]
    assert not entry_orders(team("a", "b"), team("x", "y"), "own")
    with pytest.raises(RunError, match="trained for the agents"):
        entry_orders(team("a", "b"), team("b", "x"), "own")


def test_a_return_that_is_not_finite_is_an_error():
    with pytest.raises(SystemExit, match=r"5 of 5 episodes .* not finite"):
        gatherrl(["eval", "random", "--env-id", "sims.py:Broken", "--episodes", "5"])
    assert not list(Path().glob("runs/evaluations/*"))


@pytest.mark.parametrize(
    ("values", "wanted"),
    [([1] * 23 + [0] * 2, (0.75, 0.98)), ([1] * 10, (0.72, 1)), ([0] * 10, (0, 0.28)), ([1, 1, 1, 0.5], (0.48, 1))],
)
def test_a_success_rates_interval_stays_within_0_and_1(values, wanted):
    assert tuple(map(float, re.findall(r"[\d.]+", mean_with_interval(values, is_share=True))[-2:])) == wanted
