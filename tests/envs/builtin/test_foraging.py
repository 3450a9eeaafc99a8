"""`foraging` beside lbforaging, and the simulators with Tuple spaces as teams."""

import collections

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from lbforaging.foraging import ForagingEnv
from support import train

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.studies.foraging import FirstVersion
from gpu_envs.adapters.gymnasium import GymnasiumCopy
from gpu_envs.adapters.isolation.independence import require_independent
from gpu_envs.builtin.games.foraging import EAST, LOAD, NORTH, SOUTH, WEST

COOP = "gym:lbforaging:Foraging-8x8-2p-2f-coop-v3"
USUAL = {"min_player_level": 1, "max_player_level": 2, "min_food_level": 1, "max_food_level": None}
CROWD = {"players": 4, "field_size": (6, 7), "max_num_food": 3, "sight": 7, "force_coop": False}


def arguments(**changes):
    return USUAL | CROWD | {"max_episode_steps": 50} | changes


def unbounded(original):
    """It checks its observations against bounds that have rows and columns swapped."""
    original.observation_space[0].high[:] = 99
    return original


def put(port, players, foods):
    """Rows of row, column and level."""
    port.reset()
    for prefix, things in (("", players), ("food_", foods)):
        for name, values in zip(("row", "column", "level"), zip(*things, strict=True), strict=True):
            port.state[prefix + name][0] = torch.tensor(values)
    port.state["spawned"][0] = sum(food[2] for food in foods)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"sight": 1},
        {"sight": 2, "field_size": (9, 9), "observe_agent_levels": False},
        {"penalty": 0.1, "normalize_reward": False},
        {"force_coop": True, "players": 3, "field_size": (5, 5), "max_num_food": 1, "max_player_level": [1, 2, 3]},
        {"max_food_level": [1, 2, 2], "field_size": (5, 5), "sight": 3},  # some food finds no room
    ],
)
def test_whole_episodes_agree_with_lbforaging(changes):
    kwargs, random, seen = arguments(**changes), np.random.default_rng(0), collections.Counter()
    original, port = unbounded(ForagingEnv(**kwargs)), gpu_envs.make("foraging", **kwargs)
    port.reset()
    for seed in range(8):
        obs, done, total = original.reset(seed=seed)[0], False, 0.0
        for name, value in port.state_from(original).items():
            port.state[name][0] = torch.tensor(value)
        assert np.array_equal(port.observe(port.state)[0], obs)
        while not done:
            action = random.choice(6, kwargs["players"], p=[0.04, 0.14, 0.14, 0.14, 0.14, 0.4])
            obs, reward, done, _, _ = original.step(action.tolist())
            _, ours, terminated, truncated, info = port.step(torch.from_numpy(action)[None])
            assert np.array_equal(info["final_obs"][0], obs) and ours[0].tolist() == pytest.approx(reward, abs=1e-6)
            assert (terminated | truncated) == done and terminated == (not original.field.any())
            seen["loads"] += max(reward) > 0
            total += sum(reward)
        assert "penalty" in changes or info["score_food_share"].item() == pytest.approx(total, abs=1e-6)
    assert seen["loads"] or changes.get("force_coop")


def test_conflicts_and_shares_by_hand():
    port = gpu_envs.make("foraging", **arguments(max_num_food=2, penalty=0.5))
    foods = [(1, 1, 3), (4, 4, 5)]
    # The first two want one cell. The third walks onto the first, who stays. The last walks into food.
    put(port, [(3, 0, 1), (3, 2, 1), (4, 0, 1), (0, 1, 1)], foods)
    port.step(torch.tensor([[EAST, WEST, NORTH, SOUTH]]))
    assert port.state["row"].tolist() == [[3, 3, 3, 0]] and port.state["column"].tolist() == [[0, 2, 0, 1]]
    put(port, [(1, 0, 1), (0, 1, 2), (4, 3, 2), (2, 2, 2)], foods)
    _, reward, terminated, _, info = port.step(torch.full((1, 4), LOAD))
    assert reward.tolist() == [[1 / 8, 2 / 8, -0.5, 0]] and not terminated and info["score_food_share"] == 3 / 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "changes"), [(2, {}), (1, {}), (2, {"max_player_level": [1, 1, 3, 2], "max_food_level": [1, 2, 4]})]
)
def test_episodes_start_as_in_each_version(version, changes):
    kwargs = arguments(**changes)
    original = unbounded((ForagingEnv if version == 2 else FirstVersion)(**kwargs))
    theirs = np.array([original.reset(seed=seed)[0][0] for seed in range(2000)])
    ours = gpu_envs.make("foraging", 20_000, version=version, **kwargs).reset(seed=0)[0][:, 0].numpy()
    for value in range(-1, 8):  # each share has a deviation of 0.012 at most
        np.testing.assert_allclose((ours == value).mean(0), (theirs == value).mean(0), atol=0.045)


def test_only_the_second_version_often_needs_all_three_players():
    shares = {}
    for version in (1, 2):
        env = gpu_envs.make("foraging", 20_000, **arguments(players=3, field_size=10), version=version)
        env.reset(seed=0)
        two_best = env.state["level"].sum(1) - env.state["level"].amin(1)
        shares[version] = (env.state["food_level"] > two_best[:, None]).float().mean().item()
    assert shares == pytest.approx({1: 1 / 8 / 5, 2: (1 / 3 + 3 / 4 + 3 / 5 + 2 / 6) / 8}, abs=0.006)


@given(st.integers(3, 9), st.integers(4, 9), st.data())
def test_any_start_keeps_things_apart(rows, columns, data):
    inner = (rows - 2) * (columns - 2)
    players, foods = data.draw(st.integers(1, min(inner - 1, 9))), data.draw(st.integers(1, min(inner, 6)))
    env = gpu_envs.make("foraging", 32, players=players, field_size=(rows, columns), max_num_food=foods)
    obs, state = env.reset(seed=0)[0], env.state
    assert all(env.single_observation_space.contains(each) for each in obs.numpy()) and state["spawned"].min() > 0
    for row in range(32):
        there = state["food_level"][row] > 0
        food = torch.stack([state["food_row"][row], state["food_column"][row]], 1)[there]
        cells = [*torch.stack([state["row"][row], state["column"][row]], 1).tolist(), *food.tolist()]
        assert len(set(map(tuple, cells))) == len(cells) and food.tolist() == sorted(food.tolist())
        assert (food >= 1).all() and (food <= torch.tensor([rows - 2, columns - 2])).all()
        assert (torch.pdist(food, p=1) > 2).all()


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"field_size": (8, 8, 8)}, "field_size must be one whole number or a list of 2"),
        ({"field_size": 10**6}, "field_size must be a finite number from 3 to 4096"),
        ({"players": 36}, "raise field_size"),
        ({"min_player_level": 3}, "must not exceed max_player_level"),
        ({"min_food_level": 3, "force_coop": False}, "set max_food_level"),
        ({"version": 3}, "version must be 1 or 2"),
        ({"grid_observation": True}, "does not support grid_observation"),
        ({"max_food": 3}, "Did you mean max_num_food"),
    ],
)
def test_refusals(kwargs, cause):
    with pytest.raises(gpu_envs.EnvError, match=cause):
        gpu_envs.make("foraging", **kwargs)


@pytest.mark.slow
def test_the_checker_passes_it_beside_the_original(capsys):
    gatherrl(["check-env", "foraging", "--against", COOP])
    assert "episode ends agree" in capsys.readouterr().out


@pytest.mark.parametrize(("env_id", "agents", "obs"), [(COOP, 2, 12), ("gym:rware:rware-tiny-4ag-v2", 4, 71)])
def test_the_real_simulators_train_as_teams(env_id, agents, obs, without_export):
    env = gpu_envs.make(env_id, 2)
    assert env.reset(seed=0)[0].shape == (2, agents, obs) and set(env.agents.teams) == {"agent"}
    flags = f"--env-id {env_id} --env-kwargs max_episode_steps=20 --total-timesteps 80"
    assert train("mappo_gpu", flags)["eval_length"] == 20


class Forgetful(gymnasium.Env):
    """As in lbforaging, a start depends on where this copy's last episode stopped."""

    observation_space, action_space, steps = spaces.Box(0, 1, (1,)), spaces.Discrete(2), 0

    def reset(self, seed=None, options=None):
        obs, self.steps = np.float32([self.steps > 0]), 0
        return obs, {}

    def step(self, action):
        self.steps += 1
        return np.float32([0]), 0.0, False, False, {}


def test_a_copys_own_past_is_not_taken_for_shared_state():
    copies = [GymnasiumCopy(Forgetful()) for _ in range(2)]
    require_independent(*copies)
    assert copies[0].env.steps > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize(("script", "steps"), [("mappo_gpu", 2e6), ("qmix_gpu", 1.2e6)])
def test_the_presets_learn_and_their_policies_forage_in_lbforaging(script, steps):
    """Random players collect 0.002 of the food."""
    train(script, f"--preset foraging --total-timesteps {steps} --eval-interval 0 --run-dir run", quick=False)
    policy = torch.export.load("run/policy.pt2").module()
    assert gpu_envs.evaluate(policy, COOP, 100).returns.sum(1).mean() > 0.8
