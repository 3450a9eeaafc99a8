"""A user's torch vector environment in Isaac Lab's convention, and mjlab, which follows it."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import train

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_envs.errors import warn_once

CARTPOLE = "mjlab:Mjlab-Cartpole-Balance"


class Counters(gymnasium.Env):
    """Each counts to its time limit of 3, in tensors that it reuses. An action over 1 ends the task."""

    max_episode_length, single_action_space = 3, spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, num_envs, device, final=True, extra=None, group=None):
        self.num_envs, self.device, self.final, self.extra = num_envs, device, final, extra
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)
        self.obs = {name: torch.zeros(num_envs, 1) for name in ("policy", "critic", *[group] * bool(group))}

    def look(self):
        self.obs["policy"].copy_(self.episode_length_buf[:, None])
        self.obs["critic"].copy_(10 * self.episode_length_buf[:, None])
        return self.obs

    def reset(self, seed=None, options=None):
        self.episode_length_buf.zero_()
        return self.look(), {}

    def step(self, action):
        self.episode_length_buf += 1
        terminated, truncated = action[:, 0] > 1, self.episode_length_buf >= 3
        extras = {"success": terminated, **({self.extra: torch.ones(self.num_envs)} if self.extra else {})}
        extras |= {"final_obs": {name: x.clone() for name, x in self.look().items()}} if self.final else {}
        self.episode_length_buf[terminated | truncated] = 0
        return self.look(), -(action[:, 0] - 0.5).square(), terminated, truncated, extras


class Plain(Counters):
    def look(self):
        return super().look()["policy"]


COUNTERS = f"{__file__}:Counters"


@pytest.fixture(autouse=True)
def warn_again():
    warn_once.cache_clear()


@pytest.mark.parametrize(("final", "last"), [(True, [3, 2]), (False, [2, 1])])
def test_ends_and_final_observations_and_what_is_said_without_them(final, last, caplog):
    env = gpu_envs.make(COUNTERS, 2, final=final)
    obs, info = env.reset(seed=0)
    assert ("stands in" in caplog.text) != final and env.max_episode_steps == 3 and not env.actions_are_bounded
    steps = [env.step(torch.tensor([[0.0], [push]])) for push in (0.0, 2.0, 0.0)]
    assert [x[0].flatten().tolist() for x in steps] == [[1, 1], [2, 0], [0, 1]] and not obs.any()
    assert [x[4]["final_obs"].flatten().tolist() for x in steps] == [[1, 1], [2, last[1]], [last[0], 1]]
    assert steps[2][4]["final_state"].flatten().tolist() == [10 * last[0], 10] and steps[2][4]["state"][0] == 0
    assert (steps[1][2].tolist(), steps[2][2].tolist(), steps[2][3].tolist()) == ([0, 1], [0, 0], [1, 0])
    assert all(x[4].keys() == info.keys() for x in steps)
    assert env.pop_episode_statistics() == {"episodic_return": -1.625, "episodic_length": 2.5, "success": 0.5}


def test_further_groups_and_extras_are_delivered_or_named(caplog):
    obs, info = gpu_envs.make(COUNTERS, group="teacher", privileged_keys="teacher").reset()
    assert (obs.shape, info["state"].shape) == ((1, 1), (1, 2))
    assert "score_effort" in gpu_envs.make(COUNTERS, extra="effort", info_scores="effort").reset()[1]
    gpu_envs.make(COUNTERS, extra="log")
    assert "are not reported" in caplog.text
    for env_id, kwargs, cause in [
        (COUNTERS, {"extra": "action_mask"}, "has action_mask in its extras"),
        (COUNTERS, {"group": "action_mask"}, "has an action mask"),
        (COUNTERS, {"info_scores": "sucess"}, "Did you mean success"),
        (COUNTERS, {"max_episode_steps": 2}, "pass on every size and limit"),
        (f"{__file__}:Plain", {}, "a dict of tensors with the key policy"),
    ]:
        with pytest.raises(gpu_envs.EnvError, match=cause):
            gpu_envs.make(env_id, **kwargs)


@pytest.mark.slow
def test_it_passes_the_checker_and_trains(capsys, without_export):
    gatherrl(["check-env", COUNTERS])
    assert "Found no fault" in capsys.readouterr().out
    flags = f"--env-id {COUNTERS} --execution auto --total-timesteps 4000 --learning-rate 0.01 --initial-log-std -1.5"
    assert train("ppo_gpu", flags)["eval_return"] > -0.05  # an action of 0 gets −0.75
    assert "slower" not in capsys.readouterr().err


@pytest.mark.slow
def test_mjlab_agrees_with_its_own_steps_and_keeps_the_last_observation(capsys):
    env = gpu_envs.make(CARTPOLE, 3, episode_length_s=0.2)
    obs, info = env.reset(seed=1)
    assert not capsys.readouterr().out and env.max_episode_steps == 4 and info["state"].shape == obs.shape == (3, 5)
    actions = torch.rand(6, 3, 1)
    steps = [env.step(action) for action in actions]

    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    config = load_env_cfg(CARTPOLE.partition(":")[2])
    config.scene.num_envs = 3
    original = ManagerBasedRlEnv(config, "cpu")
    torch.testing.assert_close(original.reset(seed=1)[0]["actor"], obs)
    for action, (_, reward, _, _, info) in zip(actions[:4], steps, strict=False):
        seen, theirs, *_ = original.step(action)
        torch.testing.assert_close(
            [seen["actor"], seen["critic"], theirs], [info["final_obs"], info["final_state"], reward]
        )
    assert [bool(x[3].all()) for x in steps] == [False, False, False, True, False, False]
    assert not any(x[2].any() for x in steps) and not torch.equal(steps[3][0], steps[3][4]["final_obs"])
    scores = env.pop_episode_statistics()
    assert scores["termination_time_out"] == 1
    paid = sum(value for name, value in scores.items() if name.startswith("reward_"))
    assert 0.2 * paid == pytest.approx(scores["episodic_return"])  # it logs rewards for each second


@pytest.mark.slow
def test_mjlab_trains_and_names_near_tasks(without_export):
    flags = f"--preset locomotion --env-id {CARTPOLE} --env-kwargs episode_length_s=0.5 --total-timesteps 120"
    assert train("ppo_gpu", f"{flags} --execution auto")["eval_length"] == 10
    with pytest.raises(gpu_envs.EnvError, match="Did you mean Mjlab-Cartpole-Balance"):
        gpu_envs.make("mjlab:Cartpole-Balance")
