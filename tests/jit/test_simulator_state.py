"""A batched simulator with Python state is called from Python, and the closure around it stays compiled."""

from collections import deque
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box
from pretend_gpu import pretend_gpu
from support import quick_flags, resumes_with_the_same_bits, rows, train

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.capture import identical
from gpu_buffers.jit import RecordedClosure

pytestmark = pytest.mark.usefixtures("without_export")


class Paid(gpu_envs.BatchedEnv):
    """Episodes of 10 steps, whose reward is `pay`."""

    def __init__(self, num_envs, device="cpu"):
        super().__init__(num_envs, device, Box(-9, 9, (1,)), Box(-1, 1, (1,)), max_episode_steps=10)
        self.prices = deque(-1.0 if hour % 20 < 5 else -3.0 for hour in range(8760))
        self.ages, self.count = np.zeros(num_envs, int), 0

    def initial_state(self):
        return {"x": torch.rand(self.num_envs, device=self.device)}

    def observe(self, state):
        return state["x"][:, None]

    def transition(self, state, action):
        reward = torch.zeros_like(state["x"]) + self.pay(action)
        return {"x": (state["x"] + 0.1 * action[:, 0]).clamp(-5, 5)}, reward, state["x"] > 9


class Tariff(Paid):
    def pay(self, action):
        self.prices.rotate(-1)
        return self.prices[0]


class Ageing(Paid):
    def pay(self, action):
        self.ages += 1
        return 1.0 if self.ages.mean() <= 40 else -1.0


class Reseeding(Paid):
    def pay(self, action):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(3)
            return torch.rand(())


class Branching(Paid):
    def pay(self, action):
        return action[:, 0] if action.mean() > 0 else -action[:, 0]


class Tabled(Paid):
    def pay(self, action):
        self.count += 1
        return float(pd.DataFrame({"price": list(self.prices)[:50]})["price"].iloc[self.count % 50])


class OwnStep(Paid):
    """It counts outside the three pure functions, and its reward's dtype changes."""

    def pay(self, action):
        return 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.count += 1
        return obs, reward + 0.5 if self.count <= 40 else torch.full((self.num_envs,), 2, device=self.device), *rest


@pytest.fixture(autouse=True)
def simulators(monkeypatch):
    for kind in (Tariff, Ageing, Reseeding, Branching, Tabled, OwnStep):
        monkeypatch.setitem(gpu_envs.registry.BUILT_IN, kind.__name__, kind)


@pytest.fixture
def closures(monkeypatch):
    made, init = [], RecordedClosure.__init__
    monkeypatch.setattr(RecordedClosure, "__init__", lambda self, *a, **k: (init(self, *a, **k), made.append(self))[0])
    return made


def state(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)["state"]


FIXED_DRAW = torch.rand((), generator=torch.Generator().manual_seed(3)).item()


@pytest.mark.parametrize(
    ("name", "line", "last_return", "evaluation"),
    [
        ("Tariff", "self.prices.rotate(-1)", -22, -22),  # the hours 61 to 70, and 1 to 10
        ("Ageing", "self.ages += 1", -10, 10),
        ("Reseeding", "with torch.random.fork_rng", 10 * FIXED_DRAW, 10 * FIXED_DRAW),
    ],
)
def test_returns_are_right_and_the_policy_stays_compiled(name, line, last_return, evaluation, closures, capsys):
    result = train("ppo_gpu", f"--env-id {name} --execution auto --no-stagger --log-interval 80 --run-dir run")
    assert rows("run")[-2]["charts/episodic_return"] == pytest.approx(last_return)
    assert result["eval_return"] == pytest.approx(evaluation)
    message, *lines = capsys.readouterr().err.splitlines()
    assert message.startswith("collect() calls the simulator from Python") and len(lines) == 2 and line in lines[1]
    assert all(each.guards and not each.eager for each in closures)
    plan = closures[0].program.plan
    assert [isinstance(step, list) or step.on_host for step in plan].count(False) == 1  # which draws the noise


@pytest.mark.parametrize("script", ["ppo_gpu", "sac_gpu"])
@pytest.mark.parametrize("name", ["Tariff", "Ageing", "Reseeding", "Branching", "Tabled", "OwnStep"])
def test_capture_gives_eagers_bits(script, name, closures):
    for execution in ("eager", "capture"):
        train(script, f"--env-id {name} --execution {execution} --run-dir {execution}")
    assert identical(state("eager"), state("capture")) and rows("eager", True) == rows("capture", True)
    assert closures[0].stand_ins and not any(each.eager for each in closures)


def test_in_chunks_too(closures):
    for execution in ("eager", "capture"):
        train("ppo_gpu", f"--env-id Tariff --env-kwargs action_chunk=2 --execution {execution} --run-dir {execution}")
    assert identical(state("eager"), state("capture")) and closures[0].stand_ins and closures[0].guards


def test_on_a_gpu_there_is_a_graph_on_each_side_of_it(closures):
    with pretend_gpu():
        for execution in ("eager", "auto"):
            train("ppo_gpu", f"--device cuda --env-id Tariff --execution {execution} --run-dir {execution}")
    assert identical(state("eager"), state("auto")) and len(closures[0].program.steps) == 3


def test_a_resumed_run_rounds_as_it_did():
    assert resumes_with_the_same_bits("ppo_gpu", 200, "--env-id Branching --execution auto")


def test_an_attribute_that_the_loop_sets_moves_only_the_simulator():
    env, said = Ageing(4), []
    env.pay = lambda action: env.count
    env.reset()
    step = RecordedClosure(lambda: env.step(torch.zeros(4, 1))[1] * 2, 1, None, pytest.fail, separate=said.append)
    for env.count in (0, 0, 0, 1, 1, 2, 3, 4, 5, 6):
        assert step().tolist() == [2 * env.count] * 4
    assert "env.count" in said[0].cause and step.guards


def test_a_closure_that_reads_what_the_step_changes_is_eager():
    env, problems = OwnStep(4), []
    env.reset()
    step = RecordedClosure(lambda: env.step(torch.zeros(4, 1))[1] * 0 + env.count, 1, None, problems.append)
    assert [step()[0].item() for _ in range(9)] == list(range(1, 10)) and "env.count" in problems[0].cause


def test_a_step_whose_info_gains_a_key_names_it():
    env = OwnStep(4)
    env.info = lambda state: {"late": state["x"]} if env.count > 5 else {}
    env.reset()
    step = RecordedClosure(lambda: env.step(torch.zeros(4, 1))[1] + 0, 9, None, pytest.fail)
    with pytest.raises(RuntimeError, match=r"gave the keys .*'late'.*--execution eager"):
        step()


def test_the_check_says_so_and_passes(capsys):
    gatherrl(["check", "ppo_gpu", *quick_flags("ppo_gpu", "--env-id Tariff --total-timesteps 1e6")])
    assert "calls the simulator from Python" in (output := capsys.readouterr().out) and "exactly the eager" in output
