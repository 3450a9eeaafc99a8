"""What the multi-agent scripts assume of a task is checked: a common goal, and agents that can be told apart."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import closed_over, read_json, set_up, train

import gpu_envs
from gpu_buffers.run import RunError

pytestmark = pytest.mark.usefixtures("without_export")


class Lamps(gpu_envs.BatchedEnv):
    """Each agent sees its own lamp of three. `rule` says what pays."""

    def __init__(self, num_envs, device, rule="own", count=2, length=10):
        agents = gpu_envs.Agents(tuple("abcdefgh"[:count]), ("team",) * count, (3,) * count, (3,) * count)
        super().__init__(num_envs, device, spaces.Box(0, 1, (count, 3)), spaces.MultiDiscrete([3] * count), 999, agents)
        self.rule, self.count, self.length = rule, count, length

    def lamps(self):
        return torch.randint(3, (self.num_envs, self.count)) * (self.rule != "blind")

    def initial_state(self):
        points = torch.zeros(self.num_envs, self.count)
        return {"lamp": self.lamps(), "time": torch.zeros(self.num_envs), "points": points, "last": points.clone()}

    def observe(self, state):
        return torch.eye(3)[state["lamp"]]

    def transition(self, state, action):
        index, over = torch.arange(self.count), state["time"] + 1 >= self.length
        right = (action == state["lamp"]).float()
        lead, points = right - right.roll(1, 1), state["points"] + right
        reward = {
            "own": right,
            "rivals": lead,
            "rivals_mean": lead.mean(1, keepdim=True).expand_as(lead),
            "rivals_with_costs": lead - 0.1 - 0.01 * action,
            "winner": (points - points.roll(1, 1)).sign() * over[:, None],
            "pays_later": right - state["last"].roll(1, 1),
            "two_rivals": torch.cat([right[:, :2] - right[:, :2].flip(1), right[:, 2:]], dim=1),
            "blind": (action == 2 * index).float(),
            "roles": (action == 2 * index).float(),
            "shifted": (action == (state["lamp"] + index) % 3).float(),
            "joint_roles": (action == 2 * index).all(1, keepdim=True).float().expand_as(right),
        }[self.rule]
        return {"lamp": self.lamps(), "time": state["time"] + 1, "points": points, "last": right}, reward, over


class Grid(gpu_envs.BatchedEnv):
    """Readings of 1 ± 0.0002, which are `first` at an episode's start."""

    def __init__(self, num_envs, device, first=1.0):
        agents = gpu_envs.Agents(("a", "b"), ("t", "t"), (1, 1), (1, 1))
        super().__init__(num_envs, device, spaces.Box(-np.inf, np.inf, (2, 1)), spaces.Box(-1, 1, (2, 1)), 20, agents)
        self.first = first

    def initial_state(self):
        return {"drift": torch.zeros(self.num_envs, 2)}

    def observe(self, state):
        return torch.where(state["drift"] == 0, self.first, 1 + 2e-4 * state["drift"])[..., None]

    def transition(self, state, action):
        drift = state["drift"]
        return {"drift": torch.randn_like(drift).sign()}, -action[..., 0] * drift, drift[:, 0] > 5


def lamps(rule, more=""):
    return f"--env-id {__file__}:Lamps --env-kwargs rule={rule} {more}"


@pytest.mark.parametrize(
    "task",
    [
        "rivals",
        "rivals count=5",
        "rivals_with_costs",
        "winner length=100",
        "pays_later length=64",
        "two_rivals count=4",
    ],
)
def test_rewards_that_cancel_are_refused_before_any_work(task):
    with pytest.raises(RunError, match=r"The rewards of a and b.* cancel"):
        train("qmix_gpu", f"{lamps(task)} --run-dir run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("script", "flags", "advice", "then"),
    [
        ("qmix_gpu", "", "use mappo_gpu", ("mappo_gpu", "")),
        ("mappo_rnn_gpu", "", "add --no-share-reward", ("mappo_rnn_gpu", "--no-share-reward")),
        ("mappo_gpu", "--share-reward", "add --no-share-reward", ("mappo_gpu", "--share-reward --no-share-reward")),
    ],
)
def test_the_remedy_for_rivals_trains_each_on_its_own_reward(script, flags, advice, then):
    with pytest.raises(RunError, match=advice):
        train(script, f"{lamps('rivals', 'agent_teams=team,team')} {flags}")
    parts = set_up(then[0], f"{lamps('rivals')} {then[1]}")
    parts["collect"]()
    assert closed_over(parts["collect"].__wrapped__)["rollout"]["reward"].abs().max() == 1
    assert set_up(script, f"{lamps('rivals_mean')} {flags}")


@pytest.mark.parametrize("task", ["own", "own count=8", "joint_roles"])
def test_a_common_goal_is_accepted(task):
    assert set_up("qmix_gpu", lamps(task))


@pytest.mark.parametrize(
    ("task", "wanted"),
    [
        ("own", False),
        ("own count=8", False),
        ("rivals", False),
        *((x, True) for x in ("blind", "roles", "shifted", "joint_roles")),
    ],
)
def test_agents_are_told_their_index_if_they_need_it(task, wanted):
    flags = lamps(task, "agent_teams=team,team" * (task == "rivals"))  # or each would be a team
    assert (set_up("mappo_gpu", flags)["policy"].ids is not None) == wanted
    assert (len(set_up("maddpg_swarm_gpu", flags)["policy"].actor[0].bias) > 1) == wanted


@pytest.mark.slow
def test_agents_that_see_the_same_learn_their_roles_and_the_run_keeps_that():
    """One shared answer gets 5."""
    flags = f"{lamps('blind')} --run-dir run --num-envs 32 --learning-rate 0.02"
    assert train("mappo_gpu", f"{flags} --total-timesteps 3200")["eval_return"] == 10
    assert read_json("run/config.json")["args"]["agent_ids"] is True
    assert train("mappo_gpu", f"{flags} --total-timesteps 3360")["eval_return"] == 10


def test_a_run_that_had_no_ids_goes_on_without():
    train("mappo_gpu", f"{lamps('blind')} --run-dir run --total-timesteps 40 --no-agent-ids")
    assert train("mappo_gpu", f"{lamps('blind')} --run-dir run --total-timesteps 80")["env_steps"] == 80
    assert set_up("mappo_gpu", f"{lamps('blind')} --init-from run")["policy"].ids is None


@pytest.mark.parametrize(("first", "flags"), [(1.0, ""), (1.0, "--buffer-in-half"), (0.0, "")])
def test_replay_keeps_small_changes_of_a_reading(first, flags):
    parts = set_up("maddpg_swarm_gpu", f"--env-id {__file__}:Grid --env-kwargs first={first} {flags}")
    parts["collect"]()
    assert parts["replay"].sample(50)["next_obs"].unique().tolist() == pytest.approx([0.9998, 1.0002], abs=1e-6)


def test_half_precision_that_loses_the_signal_after_the_first_step_stops_the_run():
    flags = f"--env-id {__file__}:Grid --env-kwargs first=0.0 --total-timesteps 240 --run-dir run --buffer-in-half"
    with pytest.raises(RunError, match=r"goes from 0.9998 to 1.0002: add --no-buffer-in-half"):
        train("maddpg_swarm_gpu", flags)
    assert train("maddpg_swarm_gpu", f"{flags} --no-buffer-in-half")["env_steps"] == 240


def test_simple_spread_stays_in_half_precision():
    assert set_up("maddpg_swarm_gpu")["replay"].rounded["obs"][0] == torch.float16
