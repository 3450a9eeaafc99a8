"""The classic control tasks, stepped beside Gymnasium's, and our environments behind other libraries' interfaces."""

import inspect
import itertools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import parallel_api_test, parallel_seed_test

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_envs.registry import BUILT_IN

CLASSIC = [env_id for env_id in BUILT_IN if env_id in gymnasium.registry]
MULTI_AGENT = [env_id for env_id in BUILT_IN if gpu_envs.make(env_id).agents]


def pump(env_id, obs, random):
    """Mostly along the motion, which reaches the goals, walls and speed limits that random actions miss."""
    direction = np.sign(obs[-1]) if random.random() < 0.9 else random.choice([-1, 1])
    if env_id in ("Pendulum-v1", "MountainCarContinuous-v0"):
        return np.array([direction * random.uniform(0.5, 3)])
    return int(direction > 0) if env_id == "CartPole-v1" else int(direction) + 1


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        *((env_id, {}) for env_id in CLASSIC),
        ("CartPole-v1", {"sutton_barto_reward": True}),
        ("MountainCar-v0", {"goal_velocity": 0.03, "max_episode_steps": 300}),
        ("Pendulum-v1", {"g": 3.7}),
    ],
)
def test_whole_episodes_in_float64(env_id, kwargs):
    ours, theirs = gpu_envs.make(env_id, dtype=torch.float64, **kwargs), gymnasium.make(env_id, **kwargs)
    random, terminations = np.random.default_rng(0), 0
    for seed in range(4):
        obs, _ = theirs.reset(seed=seed)
        ours.reset()
        for step in itertools.count():
            if step == 0 or (env_id == "Acrobot-v1" and step % 50 == 0):  # chaos magnifies even float64's rounding
                ours.state["physics"][0] = torch.tensor(theirs.unwrapped.state)
            action = pump(env_id, obs, random)
            obs, reward, *ends, _ = theirs.step(action)
            _, our_reward, *our_ends, info = ours.step(torch.tensor(action)[None])
            np.testing.assert_allclose(info["final_obs"][0], obs, atol=1e-4)
            assert our_reward.item() == pytest.approx(reward, abs=1e-6) and [end.item() for end in our_ends] == ends
            if any(ends):
                break
        terminations += ends[0]
    assert terminations or env_id == "Pendulum-v1"


@pytest.mark.parametrize("env_id", CLASSIC)
def test_spaces_arguments_starts_and_single_steps_in_float32(env_id, capsys):
    ours, theirs = gpu_envs.make(env_id), gymnasium.make(env_id)
    assert (ours.single_observation_space, ours.single_action_space) == (theirs.observation_space, theirs.action_space)
    arguments = inspect.signature(type(theirs.unwrapped).__init__).parameters
    wanted = {name: p.default for name, p in arguments.items() if name not in ("self", "render_mode")}
    ports = {name: value for name, value in ours.kwargs.items() if name not in ("pixels", "image_size", "frames")}
    ports = {name: value for name, value in ports.items() if value is not None}  # physics that are the original's
    assert ports == {**wanted, "max_episode_steps": theirs.spec.max_episode_steps}
    gatherrl(["check-env", env_id, "--against", f"gym:{env_id}", "--steps", "60"])
    assert "agree within 0.0001" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized|not having a spec)")
@pytest.mark.parametrize("env_id", CLASSIC)
def test_gymnasiums_checker_accepts_ours(env_id):
    check_env(gpu_envs.to_gymnasium(env_id, render_mode="rgb_array"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "continuous"), [(x, False) for x in MULTI_AGENT] + [(x, True) for x in MULTI_AGENT if "simple" in x]
)
def test_pettingzoos_checkers_accept_ours(env_id, continuous):
    kwargs = {"continuous_actions": continuous} if env_id.startswith("simple") else {}
    kwargs |= {"num_taggers": 2, "num_runners": 5, "side": 2} if env_id == "tag_continuous" else {}
    parallel_api_test(gpu_envs.to_pettingzoo(env_id, **kwargs), num_cycles=30)
    parallel_seed_test(lambda: gpu_envs.to_pettingzoo(env_id, **kwargs), num_cycles=30)


def test_the_pettingzoo_view_reports_deaths_and_masks():
    view = gpu_envs.to_pettingzoo("tag_continuous", num_taggers=1, num_runners=40, side=2)
    view.reset(seed=0)
    _, rewards, terminations, *_ = view.step({name: np.zeros(2) for name in view.agents})
    out = {name for name, reward in rewards.items() if reward == -10}
    assert out and out == {name for name in terminations if terminations[name]} == rewards.keys() - view.agents
    infos = gpu_envs.to_pettingzoo("tag_grid", side=2).reset(seed=0)[1]
    assert [info["action_mask"].sum() for info in infos.values()] == [3] * 5


@pytest.mark.parametrize("continuous", [False, True])
def test_the_pettingzoo_view_routes_each_agents_own_entries(continuous):
    view = gpu_envs.to_pettingzoo("simple_speaker_listener", continuous_actions=continuous)
    view.reset(seed=0)
    actions = (
        {"speaker_0": np.eye(3)[2], "listener_0": np.eye(5)[1]} if continuous else {"speaker_0": 2, "listener_0": 1}
    )
    obs = view.step(actions)[0]
    assert obs["speaker_0"].shape == (3,) and obs["listener_0"][[0, 1, 8, 9, 10]].tolist() == [-0.5, 0, 0, 0, 1]


def test_the_gymnasium_view_shows_the_last_observation_and_keeps_to_its_own_stream():
    env, before = gpu_envs.to_gymnasium("CartPole-v1"), torch.get_rng_state()
    env.reset(seed=0)
    while not (step := env.step(1))[2]:
        pass
    assert abs(step[0][2]) > 0.2 and torch.equal(torch.get_rng_state(), before)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(1)
    env.reset()
    with pytest.raises(gpu_envs.EnvError, match="not in Discrete"):
        env.step(2)
    with pytest.raises(gpu_envs.EnvError, match="use to_pettingzoo"):
        gpu_envs.to_gymnasium("simple_spread")
