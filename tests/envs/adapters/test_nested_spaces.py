"""Random nested spaces through every adapter: observations arrive whole, and each action sent is in its space."""

import contextlib
import copy

import gymnasium
import habits
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map

import gpu_envs

COUNT, LARGEST = 2, float(np.finfo(np.float32).max)
shapes = st.sampled_from([(1,), (3,), (2, 2)])
starts = st.integers(-3, 3)
choices = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4), start=starts),
    st.builds(
        lambda counts, start: spaces.MultiDiscrete(counts, start=np.full_like(counts, start)),
        st.sampled_from([[2, 3], [[2, 4], [3, 1]]]),
        starts,
    ),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (2, 2)])),
    st.builds(
        lambda low, span, shape: spaces.Box(low, low + span, shape, np.int32),
        starts,
        st.sampled_from([2, 1000]),
        shapes,
    ),
    st.builds(lambda shape: spaces.Box(0, 255, shape, np.uint8), shapes),
)
bounds = st.sampled_from([(-1, 2), (0, np.inf), (-np.inf, -4), (-np.inf, np.inf), (-LARGEST, LARGEST)])
numbers = st.builds(lambda pair, shape: spaces.Box(*pair, shape, np.float32), bounds, shapes)
nested = st.recursive(
    choices | numbers,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zyx"), inner, min_size=1).map(lambda each: spaces.Dict(**each))
    ),
    max_leaves=4,
)


class Plain(gymnasium.Env):
    """It shows the values that it is given, in turn, and its second step ends the episode."""

    def __init__(self, seen, acted, values):
        self.observation_space, self.action_space, self.values = seen, acted, values

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.values[0], {}

    def step(self, action):
        self.time += 1
        return self.values[self.time], float(self.action_space.contains(action)), self.time == 2, False, {}


def vector(num_envs, mode="NEXT_STEP", wrapped=False, **kwargs):
    mode = gymnasium.vector.AutoresetMode[mode]
    env = gymnasium.vector.SyncVectorEnv([lambda: Plain(**kwargs)] * num_envs, autoreset_mode=mode)
    return gymnasium.vector.VectorWrapper(env) if wrapped else env


class Team(habits.Team):
    possible_agents = ("a_0", "a_1")

    def __init__(self, **kwargs):
        self.each = {name: Plain(**kwargs) for name in self.possible_agents}

    def reset(self, seed=None, options=None):
        self.agents = list(self.each)
        return {name: env.reset()[0] for name, env in self.each.items()}, {}

    def step(self, actions):
        results = zip(*(env.step(actions[name]) for name, env in self.each.items()), strict=True)
        return tuple(dict(zip(self.each, values, strict=True)) for values in results)


class Tuples(Plain):
    n_agents = 2

    def __init__(self, seen, acted, values):
        super().__init__(spaces.Tuple([seen] * 2), spaces.Tuple([acted] * 2), [(value, value) for value in values])


class Batched(gpu_envs.BatchedEnv):
    def __init__(self, num_envs, device, seen, acted, values):
        super().__init__(num_envs, device, spaces.Tuple([seen]), acted)
        self.acted = acted
        self.table = tree_map(torch.from_numpy, concatenate(seen, values, create_empty_array(seen, len(values))))

    def initial_state(self):
        return {"time": torch.zeros(self.num_envs, dtype=torch.int64)}

    def transition(self, state, action):
        rows = iterate(batch_space(self.acted, self.num_envs), tree_map(torch.Tensor.numpy, action))
        return {"time": state["time"] + 1}, torch.tensor([*map(self.acted.contains, rows)]).float(), state["time"] == 1

    def observe(self, state):
        return (tree_map(lambda column: column[state["time"]], self.table),)


def sample(space, random):
    """Gymnasium's own overflows between the largest floats."""
    if isinstance(space, spaces.Dict):
        return {key: sample(child, random) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(sample(child, random) for child in space)
    if isinstance(space, spaces.Box) and space.dtype.kind == "f":
        return random.normal(0, 300, space.shape).clip(space.low, space.high).astype(space.dtype)
    (space := copy.deepcopy(space)).seed(int(random.integers(2**31)))
    return space.sample()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("Plain", "vector", "Team", "Tuples", "Batched")),
        ("vector", {"mode": "SAME_STEP"}),
        ("vector", {"wrapped": True}),
        pytest.param("Plain", {"worker_processes": 1}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
@settings(max_examples=20)
@given(seen=nested, acted=nested, seed=st.integers(0, 99))
def test_observations_arrive_whole_and_actions_are_in_the_simulators_space(name, options, seen, acted, seed):
    random = np.random.default_rng(seed)
    values = [sample(seen, random) for _ in range(3)]
    flat = [spaces.flatten(seen, value).tolist() for value in values]
    kwargs = {"seen": seen, "acted": acted, "values": values, **options}
    with contextlib.closing(gpu_envs.make(f"{__name__}:{name}", COUNT, **kwargs)) as env:
        rows = COUNT * len(env.agents or [None])
        assert env.reset(seed=1)[0].reshape(rows, -1).tolist() == [flat[0]] * rows
        for following, final in ((1, 1), (0, 2), (1, 1)):
            action = np.array([sample(env.single_action_space, random) for _ in range(COUNT)])
            obs, reward, _, _, info = env.step(torch.from_numpy(action))
            assert obs.reshape(rows, -1).tolist() == [flat[following]] * rows
            assert info["final_obs"].reshape(rows, -1).tolist() == [flat[final]] * rows
            assert reward.all(), "an action was outside the simulator's space"
