"""Physics from ranges, state that outlives episodes, and parameters that change during training."""

import contextlib

import gymnasium
import numpy as np
import pytest
import torch
from habits import Halls
from support import ROOT

import gpu_envs
from gpu_buffers.run import accelerate
from gpu_envs import EnvError

HABITS = ROOT / "tests" / "habits.py"
CARTPOLE = {"gravity": (5, 15), "masscart": (0.5, 2), "masspole": (0.05, 0.5), "length": (0.3, 1), "force_mag": (5, 15)}


@pytest.mark.parametrize(
    ("env_id", "ranges"),
    [
        ("CartPole-v1", CARTPOLE),
        ("Pendulum-v1", {"g": [8, 12], "m": (0.5, 2), "l": (0.5, 2)}),
        ("MountainCar-v0", {"gravity": (0.001, 0.004), "force": (0.0005, 0.002)}),
        ("MountainCarContinuous-v0", {"power": (0.001, 0.002)}),
    ],
)
def test_each_episode_draws_its_physics_and_moves_as_the_original_with_those(env_id, ranges):
    env = gpu_envs.make(env_id, 50, dtype=torch.float64, max_episode_steps=2, **ranges)
    env.reset(seed=1)
    start, action = {name: value.clone() for name, value in env.state.items()}, env.single_action_space.sample()
    final = env.step(actions := torch.tensor(np.array([action] * 50)))[4]["final_obs"]
    for row in range(3):
        original = gymnasium.make(env_id).unwrapped
        vars(original).update({name: start[name][row].item() for name in ranges}, state=start["physics"][row].numpy())
        if env_id == "CartPole-v1":
            original.total_mass, original.polemass_length = (
                original.masspole + original.masscart,
                original.masspole * original.length,
            )
        np.testing.assert_allclose(final[row], original.step(action)[0], atol=1e-6)
    assert all(torch.equal(env.state[name], start[name]) for name in ranges)
    env.step(actions)
    for name, (low, high) in ranges.items():
        drawn = env.state[name]
        assert (
            low <= drawn.min()
            and drawn.max() <= high
            and drawn.std() > (high - low) / 5
            and (drawn != start[name]).all()
        )


def test_an_acrobot_without_gravity_stays_at_rest():
    env = gpu_envs.make("Acrobot-v1", 2, gravity=(0, 0))
    env.reset(seed=1)
    env.state["physics"][:] = torch.tensor([1.0, 0.5, 0, 0])
    env.step(torch.ones(2).long())
    assert torch.allclose(env.state["physics"], torch.tensor([1.0, 0.5, 0, 0]), atol=1e-6)


@pytest.mark.parametrize("execution", ["eager", "capture", "graph"])
def test_a_replayed_step_sees_what_was_set_and_a_checkpoint_holds_it(execution):
    env, action = gpu_envs.make("Pendulum-v1", 4, m=(1, 1), max_episode_steps=3), torch.zeros(4, 1)
    env.reset(seed=1)
    step = accelerate(lambda: env.step(action), execution, torch.device("cpu"))
    for _ in range(8):
        step()
    env.set_attr("g", 0)
    env.set_attr("m", (2, 3))
    step()
    spin = env.state["physics"][:, 1].clone()
    step()
    assert torch.equal(env.state["physics"][:, 1], spin) and (env.state["m"] >= 2).all()
    (other := gpu_envs.make("Pendulum-v1", 4, m=(1, 1))).load_state_dict(env.state_dict())
    assert other.call("g") == [0] and other.call("m")[0].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("env_id", "name", "value", "message"),
    [
        ("CartPole-v1", "gravity", 5, "give it in --env-kwargs"),
        ("Pendulum-v1", "g", (1, 2), "began as one"),
        ("Pendulum-v1", "g", float("nan"), "finite number"),
        ("Pendulum-v1", "gg", 1, "Did you mean g"),
        ("gym:Pendulum-v1", "gg", 1, "Did you mean g"),
        ("envpool:Pendulum-v1", "g", 1, "no set_attr"),
    ],
)
def test_what_would_have_no_effect_is_refused(env_id, name, value, message):
    with pytest.raises(EnvError, match=message):
        gpu_envs.make(env_id).set_attr(name, value)


@pytest.mark.parametrize("g", [(12, 8), (1, 2, 3), ("a", 2), (1, float("inf"))])
def test_a_wrong_range_is_refused(g):
    with pytest.raises(EnvError, match="g must be"):
        gpu_envs.make("Pendulum-v1", g=g)


class Levels(Halls):
    def initial_state(self):
        return super().initial_state() | {"level": torch.zeros(self.num_envs), "won": torch.zeros(self.num_envs)}

    def transition(self, state, action):
        return state | {"won": action.float()}, action.float(), action < 0

    def next_episode(self, state):
        return self.initial_state() | {"level": state["level"] + state["won"]}


def test_a_level_outlives_episodes_and_checkpoints_but_not_a_reset():
    env, other = Levels(3), Levels(3)
    env.reset(seed=1)
    for _ in range(12):
        env.step(torch.arange(3))
    other.load_state_dict(env.state_dict())
    assert other.state["level"].tolist() == [0, 2, 4]
    other.reset()
    assert not other.state["level"].any()


@pytest.mark.parametrize(
    ("make", "name", "kwargs"),
    [
        (gpu_envs.make, "locked", {}),
        (gpu_envs.make, "locked", {"worker_processes": 2}),
        (gpu_envs.make_async, "locked", {"worker_processes": 2}),
        (gpu_envs.make_async, "locked", {"worker_processes": 0}),
        *((gpu_envs.make, "vector", {"of": "locked", "kind": kind}) for kind in ("sync", "wrapped", "unshared")),
    ],
)
def test_outside_simulators_are_set_and_called_behind_their_wrappers(make, name, kwargs):
    with contextlib.closing(make(f"{HABITS}:{name}", 3, place="info", **kwargs)) as env:
        doors = env.reset(seed=1)[0].argmax(1).tolist()
        assert env.call("door") == doors == [look.argmax() for look in env.call("look")] and len(set(doors)) > 1
        with pytest.raises(EnvError, match="no attribute 'dor'"):
            env.set_attr("dor", 1)
        env.set_attr("door", 2)
        assert env.step(torch.full((3,), 2))[1].tolist() == [1, 1, 1]


@pytest.mark.parametrize("make", [gpu_envs.make, gpu_envs.make_async])
def test_a_restarted_worker_gets_what_was_set(make):
    with contextlib.closing(make(f"{HABITS}:Reporting", 1, worker_processes=1)) as env:
        env.reset(seed=1)
        env.set_attr("name", "kept")
        assert env.step(torch.tensor([7]))[4]["restarted"].all()  # an action outside its space
        assert env.call("name") == ["kept"]


def test_a_vmas_scenario_and_a_pettingzoo_simulator():
    for env_id, name, count in (
        ("vmas:navigation", "final_reward", 1),
        ("pettingzoo:mpe2.simple_spread_v4", "max_cycles", 2),
    ):
        (env := gpu_envs.make(env_id, 2)).set_attr(name, 3)
        assert env.call(name) == [3] * count
    env.reset(seed=1)
    assert [env.step(torch.zeros(2, 3).long())[3].all() for _ in range(3)] == [False, False, True]
