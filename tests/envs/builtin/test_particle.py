"""The particle environments, stepped beside mpe2."""

import importlib
import inspect

import numpy as np
import pytest
import torch

import gpu_envs

MODULES = {
    "simple_spread": "simple_spread_v4",
    "simple_tag": "simple_tag_v4",
    "simple_adversary": "simple_adversary_v3",
    "simple_speaker_listener": "simple_speaker_listener_v4",
    "simple": "simple_v3",
    "simple_push": "simple_push_v3",
    "simple_reference": "simple_reference_v3",
    "simple_crypto": "simple_crypto_v3",
    "simple_world_comm": "simple_world_comm_v3",
}
SIGHTS = [
    {"num_agent_neighbors": 2, "num_landmark_neighbors": 1},
    {"num_agent_neighbors": 9, "num_landmark_neighbors": 9},
    {"radius": 0.8},
    {"radius": 0.9, "num_agent_neighbors": 2, "num_landmark_neighbors": 2},
    {"radius": 1.0, "num_agent_neighbors": 2, "num_landmark_neighbors": 1, "knn_mode": "masked"},
    {"knn_mode": "masked"},
]
CASES = [
    *((env_id, {}) for env_id in MODULES),
    ("simple_spread", {"N": 1}),
    ("simple_spread", {"N": 12, "local_ratio": 0.2, "max_cycles": 10}),
    ("simple_tag", {"num_good": 3, "num_adversaries": 4, "num_obstacles": 5}),
    ("simple_tag", {"num_good": 1, "num_adversaries": 1, "num_obstacles": 0}),
    ("simple_adversary", {"N": 1}),
    *(("simple_spread", {"N": 4, **sight}) for sight in SIGHTS),
    *(("simple_tag", {"num_good": 3, "num_adversaries": 2, **sight}) for sight in SIGHTS),
    *(("simple_adversary", {"N": 3, **sight}) for sight in SIGHTS),
    *(("simple_push", sight) for sight in SIGHTS),
    *(("simple_world_comm", sight) for sight in SIGHTS),
    ("simple_reference", {"local_ratio": 0.2}),
    ("simple_world_comm", {"num_good": 1, "num_adversaries": 1, "num_obstacles": 0, "num_food": 5, "num_forests": 0}),
    ("simple_world_comm", {"num_good": 3, "num_forests": 6}),
]


def original(env_id):
    return importlib.import_module(f"mpe2.{MODULES[env_id]}")


def copy_state(env, references):
    for row, reference in enumerate(references):
        values = env.state_from(reference.unwrapped)
        for name, tensor in env.state.items():
            tensor[row] = torch.as_tensor(np.array(values[name])).view_as(tensor[row])


def pair(env_id, kwargs, dtype, copies=2, crowding=1.0):
    env = gpu_envs.make(env_id, copies, dtype=dtype, **kwargs)
    env.reset(seed=0)
    references = [original(env_id).parallel_env(**kwargs) for _ in range(copies)]
    for seed, reference in enumerate(references):
        reference.reset(seed=seed)
        for entity in reference.unwrapped.world.entities:
            entity.state.p_pos *= crowding
    copy_state(env, references)
    return env, references


def random_action(env):
    if env.continuous_actions:
        # Sixteenths are exact in mpe2's float32 actions. Padding is filled too: it must be ignored.
        return torch.randint(17, (env.num_envs, *env.single_action_space.shape)) / 16
    return torch.stack([torch.randint(size, (env.num_envs,)) for size in env.agents.action_sizes], dim=1)


def step_both(env, references, action, tolerance):
    """Step both, compare everything, and return whether the episodes ended."""
    _, reward, terminated, truncated, info = env.step(action)
    for row, reference in enumerate(references):
        actions = {
            name: action[row, i, :size].numpy() if env.continuous_actions else action[row, i].item()
            for i, (name, size) in enumerate(zip(env.agents.names, env.agents.action_sizes, strict=True))
        }
        obs, rewards, terminations, truncations, _ = reference.step(actions)
        seen, ends = info["final_obs"][row].numpy(), (terminated[row].item(), truncated[row].item())
        for ours, name, size in zip(seen, env.agents.names, env.agents.obs_sizes, strict=True):
            assert obs[name].shape == (size,) and not ours[size:].any()
            assert np.abs(ours[:size] - obs[name]).max() <= tolerance
            assert ends == (terminations[name], truncations[name])
        assert reward[row].tolist() == pytest.approx([rewards[name] for name in env.agents.names], abs=tolerance)
    return terminated | truncated


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize(("env_id", "kwargs"), CASES, ids=str)
def test_whole_episodes_match_in_float64(env_id, kwargs, continuous):
    env, references = pair(env_id, {**kwargs, "continuous_actions": continuous}, torch.float64)
    assert list(env.agents.names) == references[0].possible_agents
    ended = [step_both(env, references, random_action(env), 1e-5).all() for _ in range(env.max_episode_steps)]
    assert ended[-1] and not any(ended[:-1])


@pytest.mark.parametrize(("env_id", "kwargs"), CASES[:14], ids=str)
def test_single_steps_match_in_float32_when_crowded(env_id, kwargs):
    env, references = pair(env_id, {**kwargs, "continuous_actions": True}, torch.float32, copies=4, crowding=0.1)
    if env_id in ("simple_spread", "simple_tag") and len(env.agents) > 2:
        assert min(torch.pdist(row).min() for row in env.state["position"]) < 0.1, "the case should have a collision"
    for _ in range(8):
        copy_state(env, references)
        step_both(env, references, random_action(env), 1e-4)


def test_tag_matches_far_out_of_bounds_and_at_top_speed():
    env, references = pair("simple_tag", {"max_cycles": 40}, torch.float64)
    for _ in range(39):
        step_both(env, references, torch.full((2, 4), 2), 1e-5)
    assert env.state["position"][:, 3, 0].min() > 2.2


@pytest.mark.parametrize("max_cycles", [1, 25])
@pytest.mark.parametrize("env_id", ["simple_spread", "simple_tag"])
def test_success_terminates(env_id, max_cycles):
    env, references = pair(env_id, {"terminate_on_success": True, "max_cycles": max_cycles}, torch.float64)
    world = references[0].unwrapped.world
    targets = world.landmarks if env_id == "simple_spread" else world.agents[-1:]
    for agent, target in zip(world.agents, targets, strict=False):
        agent.state.p_pos = target.state.p_pos + 0.05
    copy_state(env, references)
    assert step_both(env, references, random_action(env), 1e-5).tolist() == [True, max_cycles == 1]
    assert any(references[0].unwrapped.terminations.values()) or not references[0].agents


@pytest.mark.slow
@pytest.mark.parametrize("env_id", MODULES)
def test_initial_states_have_the_original_distribution(env_id):
    env = gpu_envs.make(env_id, 20_000)
    ours = env.reset(seed=0)[0]
    reference = original(env_id).parallel_env()
    theirs = [reference.reset(seed=seed)[0] for seed in range(3000)]
    for i, (name, size) in enumerate(zip(env.agents.names, env.agents.obs_sizes, strict=True)):
        samples = np.array([obs[name] for obs in theirs])
        np.testing.assert_allclose(ours[:, i, :size].mean(0), samples.mean(0), atol=0.08)
        np.testing.assert_allclose(ours[:, i, :size].std(0), samples.std(0), rtol=0.06, atol=1e-4)
    if env_id != "simple_crypto":
        reach = 0.9 if env_id in ("simple_tag", "simple_world_comm") else 1
        assert env.state["landmarks"].abs().max() == pytest.approx(reach, abs=1e-3)


@pytest.mark.parametrize("env_id", MODULES)
def test_every_mpe2_argument_has_its_default_or_is_refused_by_name(env_id):
    ours = gpu_envs.default_kwargs(env_id)
    for name, parameter in inspect.signature(original(env_id).raw_env).parameters.items():
        if name in ours:
            assert ours.pop(name) == parameter.default
        else:
            with pytest.raises(gpu_envs.EnvError, match=f"does not support {name}"):
                gpu_envs.make(env_id, **{name: True})
    assert not ours


def test_actions_out_of_bounds_are_clipped_as_in_mpe2():
    env, references = pair("simple_speaker_listener", {"continuous_actions": True}, torch.float64)
    assert not step_both(env, references, random_action(env) * 4 - 2, 1e-5).any()


def test_agents_on_one_spot_stay_finite():
    env = gpu_envs.make("simple_spread", 1)
    env.reset()
    env.state["position"].zero_()
    obs, reward, *_ = env.step(torch.zeros(1, 3, dtype=torch.int64))
    assert obs.isfinite().all() and reward.isfinite().all()
