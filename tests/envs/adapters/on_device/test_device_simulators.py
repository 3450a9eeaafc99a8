"""Simulators with tensors of their own run as they would alone, and show the actor only what is the actor's."""

import os
import random
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from test_isaac_convention import COUNTERS, Counters

import gpu_envs
from gpu_envs.checking.checks import check_isolation
from gpu_envs.controllers import Controller
from gpu_envs.randomness import seed_globals


class Unruly(Counters):
    """It seeds every generator, and takes its reward from autograd."""

    def reset(self, seed=None, options=None):
        seed_globals(0)
        return super().reset()

    def step(self, action):
        seed_globals(0)
        obs, _, *rest = super().step(action)
        position = action[:, 0].clone().requires_grad_()
        (force,) = torch.autograd.grad(position.square().sum(), position, create_graph=True)
        return obs | {"policy": obs["policy"] + 0 * force[:, None]}, force, *rest


class Noisy(Counters):
    def step(self, action):
        obs, _, terminated, truncated, extras = super().step(action)
        torch.rand(int((terminated | truncated).sum()))  # as for the starts of those that ended
        return obs, self.noise, terminated, truncated, extras

    def look(self):
        self.noise = torch.rand(self.num_envs)
        return super().look()


class Seeing(Counters):
    def __init__(self, num_envs, device):
        super().__init__(num_envs, device, group="camera")
        self.obs["teacher"] = torch.zeros(num_envs, 4)
        self.obs_groups = {"policy": ["policy", "camera"]}


class Wandering(Counters):
    def __init__(self, num_envs, device):
        super().__init__(num_envs, device)
        os.chdir("assets")

    def look(self):
        assert os.path.basename(os.getcwd()) == "assets"
        return super().look()


class Dice(gymnasium.Env):
    observation_space, action_space, _max_episode_steps = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2), 9

    def reset(self, *, seed=None, options=None):
        return np.random.rand(1).astype("float32"), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


def slope(obs):
    position = obs[:, :1].clone().requires_grad_()
    return torch.autograd.grad((0.5 * position).sum(), position)[0]


def draws():
    return torch.rand(1).item(), np.random.rand(), random.random()


@pytest.mark.parametrize(("env_id", "shape"), [(f"{__file__}:Unruly", (2, 1)), ("vmas:navigation", (2, 4, 2))])
def test_the_learners_random_state_is_left_alone(env_id, shape):
    env = gpu_envs.make(env_id, 2)
    seed_globals(5)
    wanted = draws()
    seed_globals(5)
    env.reset(seed=1, options={"stagger": True}), env.step(torch.zeros(shape))
    assert draws() == wanted


def test_autograd_is_on_inside_and_its_graphs_stay_there():
    with torch.no_grad():
        (env := gpu_envs.make(f"{__file__}:Unruly", 2)).reset(seed=1)
        obs, reward, *_ = env.step(torch.tensor([[0.25], [0.5]]))
        assert Controller(f"{__file__}:slope", env, 0)(obs).tolist() == [[0.5], [0.5]]
    assert reward.tolist() == [0.5, 1] and not reward.requires_grad and not obs.requires_grad


def test_a_simulator_keeps_its_working_folder_to_itself():
    os.mkdir("assets")
    (env := gpu_envs.make(f"{__file__}:Wandering")).reset(seed=1)
    env.step(torch.zeros(1, 1))
    assert os.path.isdir("assets")


def test_a_simulators_noise_follows_its_seed_whatever_the_learner_draws():
    def noise(seed, learners_draws):
        (env := gpu_envs.make(f"{__file__}:Noisy", 2)).reset(seed=seed)
        torch.rand(learners_draws)
        return env.step(torch.zeros(2, 1))[1].tolist()

    assert noise(1, 0) == noise(1, 9) != noise(2, 0)
    assert noise(1, 0)[0] not in torch.rand(100, generator=torch.Generator().manual_seed(1)).tolist()


@pytest.mark.parametrize("env_id", [f"{__file__}:Noisy", f"{__file__}:Dice", "vmas:navigation"])
def test_the_checker_takes_a_shared_generator_for_no_fault(env_id):
    assert "leave the others alone" in check_isolation(partial(gpu_envs.make, env_id), 40)


@pytest.mark.parametrize("neighbours_gap", [0.5, -0.01])
def test_a_vmas_penalty_does_not_depend_on_other_copies(neighbours_gap):
    (env := gpu_envs.make("vmas:navigation", 2, n_agents=2, info_scores="agent_collisions")).reset(seed=1)
    first, second = env.env.agents
    first.set_pos(torch.zeros(2, 2), None)
    second.set_pos(torch.tensor([[0.2 + 0.003, 0], [0.2 + neighbours_gap, 0]]), None)
    assert env.step(torch.zeros(2, 2, 2))[4]["score_agent_collisions"][0] == -1


def test_a_further_group_reaches_the_actor_only_if_it_is_named_for_it():
    with pytest.raises(gpu_envs.EnvError, match=r"privileged_keys=camera\..*'policy': \['policy', 'camera'\]"):
        gpu_envs.make(COUNTERS, group="camera")
    for env, seen, hidden in [
        (gpu_envs.make(COUNTERS, group="camera", privileged_keys="camera"), ["policy"], 2),
        (gpu_envs.make(f"{__file__}:Seeing"), ["camera", "policy"], 5),
    ]:
        assert [part.name for part in env.observation_parts] == seen and env.reset()[1]["state"].shape == (1, hidden)


@pytest.mark.slow
def test_playground_draws_a_model_for_each_episode(monkeypatch):
    """Its robots download their models, so the cart gets a randomiser of their form."""
    gpu_envs.registry.factory_of(env_id := "playground:CartpoleBalance")
    import jax
    from mujoco_playground import registry

    def randomise(model, rng):
        gears = jax.vmap(lambda key: model.actuator_gear * jax.random.choice(key, np.float32([-1, 1])))(rng)
        axes = jax.tree.map(lambda _: None, model).tree_replace({"actuator_gear": 0})
        return model.tree_replace({"actuator_gear": gears}), axes

    monkeypatch.setattr(registry, "get_domain_randomizer", lambda name: randomise)
    monkeypatch.setattr("gpu_envs.adapters.jax.batch.SIMULATORS", {})
    (env := gpu_envs.make(env_id, 16, episode_length=2)).reset(seed=0)
    rightwards = [env.step(torch.ones(16, 1))[4]["final_obs"][:, 3] > 0 for _ in range(3)]
    assert 2 < rightwards[0].sum() < 14 and torch.equal(*rightwards[:2]) and not torch.equal(*rightwards[1:])
    assert env.kwargs["domain_randomization"] and not gpu_envs.make(env_id, domain_randomization=False).simulator.models
