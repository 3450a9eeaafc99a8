import itertools
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage
from support import read_json, train

import gpu_envs
from gpu_buffers.run import RunError
from gpu_envs import EnvError
from gpu_envs.builtin.science.landscape import exact_barrier, muller_brown
from gpu_envs.evaluation import video

pytestmark = pytest.mark.usefixtures("without_export")

LEFT, RIGHT, DOWN, UP = range(4)
# From (0, 0) to (2, 0): straight over a 3, or round by three times as many cells of 2.
RIDGE = np.array([[0, 2, 2], [3, 9, 2], [1, 2, 2]]) - 226.0


def make(grid=RIDGE, num_envs=1, **kwargs):
    np.save("grid.npy", grid)
    env = gpu_envs.make(
        "reaction_path", num_envs, **{"landscape": "grid.npy", "start": (0, 0), "goal": (2, 0)} | kwargs
    )
    env.reset(seed=1)
    return env


def walk(env, moves):
    steps = [env.step(torch.tensor([move])) for move in moves]
    assert [bool(step[2]) for step in steps[:-1]] == [False] * (len(moves) - 1)
    return sum(step[1].item() for step in steps), steps[-1][4]["score_barrier"].item(), bool(steps[-1][2])


def test_the_muller_brown_surface_has_its_published_points():
    x, y = np.array([[-0.558, 1.442], [0.623, 0.028], [-0.822, 0.624]]).T
    assert muller_brown(x, y) == pytest.approx([-146.70, -108.17, -40.66], abs=0.01)
    env = gpu_envs.make("reaction_path")
    assert env.grid[env.start] == env.grid.min() == pytest.approx(-146.70, abs=0.01)
    assert env.grid[env.goal] == env.grid[30:, :12].min()
    assert env.exact_barrier() + env.grid[env.start] == pytest.approx(-40.66, abs=0.02)


def test_the_reward_prefers_the_low_path_to_the_short_one():
    env = make()
    short, around = walk(env, [RIGHT, RIGHT]), walk(env, [UP, UP, RIGHT, RIGHT, DOWN, DOWN])
    # The median above the lowest cell is 2, so heights are asinh(energy / 0.5).
    assert short == pytest.approx((2 - math.asinh(6) + 2 * 0.02 - 2 * 0.002, 3, True), abs=1e-6)
    assert around == pytest.approx((2 - math.asinh(4) + 2 * 0.02 - 6 * 0.002, 2, True), abs=1e-6)
    assert around[0] > short[0] and env.exact_barrier() == 2


def test_edges_wrap_only_where_asked_and_failure_never_looks_good():
    assert walk(make(), [LEFT, DOWN]) == pytest.approx((-0.004, 9, False))
    env = make(periodic="x")
    assert walk(env, [DOWN, LEFT])[1:] == (1, True) and env.exact_barrier() == 1
    assert make(RIDGE[..., None], start=[0, 0, 0], goal=[2, 0, 0]).single_action_space.n == 4


@given(arrays(np.float64, st.tuples(*[st.integers(2, 4)] * 3), elements=st.integers(-5, 5)))
def test_the_graph_search_agrees_with_connected_components(grid):
    def connected(level):
        labels = ndimage.label(grid <= level)[0]
        return labels[0, 0, 0] == labels[-1, -1, -1] != 0

    goal = tuple(size - 1 for size in grid.shape)
    assert exact_barrier(grid, (0, 0, 0), goal, [False] * 3) == next(filter(connected, range(-5, 6))) - grid[0, 0, 0]


def test_random_starts_are_for_training_alone_and_the_grid_is_held_once():
    env = make(np.arange(400).reshape(20, 20), 500, random_starts=0.5)
    assert 0.35 < env.state["cell"].any(1).float().mean() < 0.55
    assert sum(value.numel() for value in env.state.values()) == 3 * 500
    scores = gpu_envs.evaluate(lambda obs: torch.full([len(obs)], RIGHT), "reaction_path", 50, env_kwargs=env.kwargs)
    assert scores.summary()["success"] == 1 and scores.scores["barrier"].tolist() == [40] * 50


def test_the_video_follows_the_path():
    env, moves = make(), itertools.cycle([UP, UP, RIGHT, RIGHT, DOWN, DOWN])
    frames = list(video.frames(env, lambda obs: torch.tensor([next(moves)]), 2, seed=1))
    assert env.trail == [(0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1)] and np.array_equal(frames[0], frames[6])
    for half in (slice(0, 320), slice(320, 640)):
        red = [(frame[:, half] == (0xD9, 0x53, 0x4F)).all(2).sum() for frame in frames]
        assert red[5] > 3 * red[0] > 0


@pytest.mark.parametrize(
    ("grid", "kwargs", "message"),
    [
        (np.where(RIDGE == -217, np.nan, RIDGE), {}, "NaN cells: 1, the first at 1,1"),
        (np.where(RIDGE == -217, np.inf, RIDGE), {}, "infinite cells"),
        (RIDGE.ravel(), {}, "rank 1"),
        (RIDGE[None, None], {}, "rank 4"),
        (RIDGE.astype(object), {}, "is pickled"),
        (RIDGE.astype(complex), {}, "real numbers"),
        (RIDGE, {"start": (3, 0)}, "start=3,0 is off the grid"),
        (RIDGE, {"goal": (0, -1)}, "goal=0,-1 is off the grid"),
        (RIDGE, {"start": (0, 0, 0)}, "start must be a cell's 2 indices"),
        (RIDGE, {"start": (0.5, 0)}, "start must be"),
        (RIDGE, {"goal": None}, "needs its two cells"),
        (RIDGE, {"goal": (0, 0)}, "same cell"),
        (RIDGE, {"periodic": "x,z"}, "periodic must name axes out of x,y"),
        (RIDGE, {"periodic": True}, "periodic must"),
        (RIDGE, {"landscape": "none.npy"}, "Cannot read the landscape none.npy"),
        (RIDGE, {"landscape": "pickle.npy"}, "is pickled"),
        (RIDGE, {"landscape": "text.npy"}, "no whole .npy file"),
    ],
)
def test_bad_input_is_refused_by_name(grid, kwargs, message):
    Path("pickle.npy").write_bytes(pickle.dumps(RIDGE))
    Path("text.npy").write_text("0 1\n2 3\n")
    with pytest.raises(EnvError, match=message):
        make(grid, **kwargs)


def test_ppo_finds_the_pass_and_notices_a_changed_landscape():
    """The wall has a gap far from the straight line. Big-endian integers in Fortran's order are a grid too."""
    grid = np.zeros((5, 5), dtype=">i4", order="F")
    grid[2] = [8, 8, 8, 2, 8]
    np.save("grid.npy", grid)
    flags = "--preset reaction --env-kwargs landscape=grid.npy start=0,0 goal=4,0 --num-envs 64 --run-dir run"
    flags += " --update-epochs 4"
    train("ppo_gpu", f"{flags} --total-timesteps 61440", quick=False)
    result = read_json("run/result.json")
    assert (result["eval_barrier"], result["eval_success"]) == (2, 1)
    np.save("grid.npy", grid + 1)
    with pytest.raises(RunError, match="simulator changed"):
        train("ppo_gpu", f"{flags} --total-timesteps 409600", quick=False)
