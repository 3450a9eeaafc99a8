"""The `gymnax:` and `playground:` adapters, beside those packages' own steps."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import resumes_with_the_same_bits, train

import gpu_envs
from gpu_benchmark.cli import main as gatherrl

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Breakout-MinAtar", "FrozenLake-misc"])
def test_gymnax_agrees_with_its_own_step(name):
    env = gpu_envs.make(f"gymnax:{name}", 16, max_steps_in_episode=12)
    env.reset(seed=0)
    env.single_action_space.seed(0)
    import jax

    own, ends = env.simulator, np.zeros(2)
    step = jax.jit(jax.vmap(lambda *given: own.env.step_env(*given, own.params)))
    for _ in range(30):
        action = torch.as_tensor(np.array([env.single_action_space.sample() for _ in range(16)]))
        keys = jax.vmap(lambda key: jax.random.split(key, 3)[1])(env._carry[0])
        seen, state, reward, done, _ = step(keys, env._carry[1], action.numpy())
        obs, ours, terminated, truncated, info = env.step(action)
        seen = np.eye(obs.shape[1])[seen] if hasattr(own.seen, "n") else seen
        np.testing.assert_allclose(info["final_obs"], np.reshape(seen, obs.shape), atol=1e-6)
        np.testing.assert_allclose(ours, reward, atol=1e-5)
        assert np.array_equal(terminated, done) and np.array_equal(truncated, state.time == 12)
        over = (terminated | truncated).numpy()
        assert not np.any(env._carry[1].time[over]) and torch.equal(obs[~over], info["final_obs"][~over])
        ends += terminated.sum(), truncated.sum()
    assert ends[1] and (ends[0] or name == "Pendulum-v1")


def test_gymnax_passes_the_checker_and_learns(capsys, without_export):
    gatherrl(["check-env", "gymnax:CartPole-v1"])
    assert "Found no fault" in capsys.readouterr().out
    assert train("ppo_gpu", "--env-id gymnax:CartPole-v1", quick=False)["eval_return"] > 400
    assert "slower" not in capsys.readouterr().err


def test_the_copies_of_a_group_start_alike():
    obs, _ = gpu_envs.make("gymnax:CartPole-v1", 6).reset(seed=0, options={"group_size": 3})
    assert torch.equal(obs, obs[::3].repeat_interleave(3, 0)) and not torch.equal(obs[0], obs[3])


def test_compiled_steps_are_kept_beside_our_kernels():
    gpu_envs.make("gymnax:CartPole-v1", 2)
    import jax

    assert Path(jax.config.jax_compilation_cache_dir).parent == Path(os.environ["XDG_CACHE_HOME"], "gatherrl", "jax")


def test_playground_agrees_with_its_own_steps_and_starts_afresh():
    env = gpu_envs.make("playground:CartpoleBalance", 4, episode_length=6, action_repeat=2)
    first, _ = env.reset(seed=0)
    import jax

    state, step, upright = env._carry[1][0], jax.jit(jax.vmap(env.simulator.env.step)), 0
    for number in range(3):
        action, total = 2 * torch.rand(4, 1) - 1, 0
        for _ in range(2):
            state = step(state, action.numpy())
            total, upright = total + state.reward, upright + state.metrics["reward/upright"]
        obs, reward, terminated, truncated, info = env.step(action)
        np.testing.assert_allclose(info["final_obs"], state.obs, atol=1e-5)
        np.testing.assert_allclose(reward, total, atol=1e-5)
        assert not terminated.any() and truncated.tolist() == [number == 2] * 4
    np.testing.assert_allclose(info["score_reward_upright"], upright, atol=1e-5)
    assert (obs != first).any(1).all() and (obs != info["final_obs"]).any(1).all()


def test_a_robots_privileged_state_goes_to_the_critic():
    """Playground's robots download their models, so this reads an observation of their form."""
    own = gpu_envs.make("playground:CartpoleBalance").simulator
    obs = {"state": np.float32([1, 2]), "privileged_state": np.float32([3])}
    assert {name: x.tolist() for name, x in own.see(obs).items()} == {"obs": [1, 2], "state": [3]}
    with pytest.raises(gpu_envs.EnvError, match="observes 'pixels'"):
        own.see({"pixels": np.zeros(3)})


def test_refusals(monkeypatch):
    for env_id, kwargs, cause in [
        ("gymnax:Breakout", {}, "Did you mean Breakout-MinAtar"),
        ("gymnax:CartPole-v1", {"gravty": 1}, "Did you mean gravity"),
        ("gymnax:CartPole-v1", {"info_scores": "discont"}, "Did you mean discount"),
        ("playground:CartpoleBalanse", {}, "Did you mean CartpoleBalance"),
        ("playground:CartpoleBalance", {"episode_lenght": 5}, "Did you mean episode_length"),
        ("playground:CartpoleBalance", {"impl": "warp"}, "does not support impl"),
        ("playground:CartpoleBalance", {"episode_length": "long"}, "episode_length"),
    ]:
        with pytest.raises(gpu_envs.EnvError, match=cause):
            gpu_envs.make(env_id, **kwargs)
    for module, extra in (("gymnax", "gymnax"), ("mujoco_playground", "playground"), ("mjlab.tasks.registry", "mjlab")):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(gpu_envs.EnvError, match=f"pip install {extra}"):
            gpu_envs.make(f"{extra}:task")


@pytest.mark.parametrize(
    "env",
    [
        "gymnax:Pendulum-v1 max_steps_in_episode=9",
        pytest.param("playground:CartpoleBalance episode_length=9", marks=pytest.mark.exhaustive),
    ],
)
def test_a_resumed_run_has_the_same_bits(env, without_export):
    flags = f"--env-id {env.replace(' ', ' --env-kwargs ')} --eval-episodes 8 --total-timesteps 160"
    assert resumes_with_the_same_bits("ppo_gpu", 80, flags)
