"""Logs as people save them, matched to an environment."""

from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_envs.data.transitions import read_transitions

LOG = """obs_0,obs_1,action,reward,terminated,truncated
1,10,0.5,-1,0,0
2,20,0.25,-2,0,0
3,30,1,-3.5,0,1
4,40,0,-4,0,0
5,50,0.75,-5,1,0
"""
# The row at the time limit has no successor, so the one before it ends that stretch.
STEPS = {
    "obs": [[1, 10], [2, 20], [4, 40], [5, 50]],
    "action": [[0.5], [0.25], [0], [0.75]],
    "reward": [-1, -2, -4, -5],
    "next_obs": [[2, 20], [3, 30], [5, 50], [5, 50]],
    "terminated": [False, False, False, True],
    "done": [False, True, False, True],
}
NAMED = spaces.Dict({"level": spaces.Box(0, 99, (2,)), "mode": spaces.Discrete(3, start=1)})
MIXED = spaces.Dict({"gear": spaces.Discrete(2), "push": spaces.Box(0, 1, (1,))})


class Shaped(gymnasium.Env):
    """It has any spaces, and a time limit of 3."""

    def __init__(self, seen=None, taken=None, masks=False):
        self.observation_space, self.action_space = seen or spaces.Box(0, 99, (2,)), taken or spaces.Box(0, 1, (1,))
        self.info = {"action_mask": np.array([True, False, True])} if masks else {}

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), self.info

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), 1.0, False, False, self.info


def made(**kwargs):
    env = gpu_envs.make(Shaped, max_episode_steps=3, **kwargs)
    env.reset(seed=0)
    return env


def read(text, extras=(), **kwargs):
    Path(name := f"log{len(list(Path().iterdir()))}.csv").write_bytes(text.encode())
    return {name: values.tolist() for name, values in read_transitions(name, made(**kwargs), extras).items()}


def with_column(name, cells, text=LOG):
    return "\n".join(f"{line},{cell}" for line, cell in zip(text.splitlines(), [name, *cells], strict=True))


def without_ends(text=LOG):
    return "\n".join(line.rsplit(",", 2)[0] for line in text.splitlines())


@pytest.mark.parametrize(
    "text",
    [
        LOG,
        "\ufeffBoiler 3, March\r\n\r\n" + LOG.replace("\n", "\r\n") + "\r\n,,,,,\r\n",
        LOG.replace(",", ";").replace(".", ","),
        LOG.replace(",", "\t").replace("-", "−"),
        LOG.replace(
            "obs_0,obs_1,action,reward,terminated,truncated", '"Obs[1]", Obs[2],Actions,Rewards,terminals,timeouts'
        ),
        LOG.replace(",0,0", ",FALSE,").replace(",1,0\n", ",True,no\n"),
        LOG.replace("terminated", "done").replace("0,1\n", "1,1\n"),
        "# " + LOG.replace("obs_1", "obs_1 [m/s]").replace("truncated", "trunc"),
        LOG.replace("obs", "state"),
        with_column("T,state,action_source,obs_mean", [f"{n},RUN,auto,1" for n in "13131"]),
        LOG.replace("1,-3.5,0,1", ",,,") + "6,60,,,,\n",
        with_column("obstacle", "abcde", with_column("# rewards", "12345")),
        LOG.replace("4,40", f"{LOG.splitlines()[0]}\n4,40"),
    ],
)
def test_a_log_as_people_save_it(text):
    assert read(text) == STEPS


@given(st.permutations(range(6)))
def test_columns_go_by_name(order):
    assert read("\n".join(",".join(line.split(",")[i] for i in order) for line in LOG.splitlines())) == STEPS


def test_episodes_by_their_number_or_their_clock():
    """The last row of each is then at a time limit."""
    wanted = {name: values[:3] for name, values in STEPS.items()} | {"done": [False, True, True]}
    lines = with_column("episode", ["b", "B.", "ｂ", "a", "a"], without_ends()).splitlines()
    assert read("\n".join(lines[i] for i in (0, 1, 4, 2, 5, 3))) == wanted
    for heading, cells in [
        ("timestamp,step", [f"2026-01-01T0{hour}:00Z,{step}" for hour, step in enumerate("01201")]),
        ("Time (s)", ["", '"0,5"', '"1,0"', "0", "1"]),
        ("is_first", "10010"),
    ]:
        assert read(with_column(heading, cells, without_ends())) == wanted


def test_a_row_with_its_successor_is_kept_and_a_gap_ends_a_stretch():
    steps = read(with_column("next_obs_1", [20, 25, 0, 50, 0], with_column("next_obs_0", "23050")))
    assert steps["done"] == [False, True, True, False, True] and steps["terminated"] == [False] * 4 + [True]
    assert steps["next_obs"][1:3] == [[3, 25], [0, 0]]


def test_an_end_at_the_simulators_time_limit_is_no_termination():
    assert read(with_column("terminated", "00101", without_ends())) == STEPS


def test_dicts_go_by_the_names_of_their_entries():
    steps = read(
        "action_push,obs_mode,obs_level_1,obs_level_0,action_gear,reward\n.5,3,8,7,1,0\n0,1,0,0,0,0",
        seen=NAMED,
        taken=MIXED,
    )
    assert (steps["obs"], steps["action"]) == ([[7, 8, 0, 0, 1]], [[-1, 1, 0.5]])
    assert read("obs,action,reward\n2,1,0\n0,0,0", seen=spaces.Discrete(3), taken=spaces.Discrete(2))["obs"] == [
        [0, 0, 1]
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LOG.replace("4,40", "4,"), "row 5: obs_1 is '', which is no number"),
        (LOG.replace("-3.5", "nan"), "row 4: reward is nan"),
        (LOG.replace("0.75", "75"), r"row 6: action is \[75.\], which is not in Box"),
        (LOG.replace("-2,0", "-2,2"), "row 3: terminated is 2, and must be 0 or 1"),
        (LOG.replace("0.25", "0,25"), "row 3: it has more cells"),
        (LOG + "6,60", "row 7: it has fewer cells"),
        (LOG + "Total,,,-15.5,,", "row 7: obs_0 is 'Total'"),
        (LOG.replace("50", '"1,050"'), "row 2: action is '0.5'.*one kind of decimal mark"),
        ("obs_0;obs_1;action;reward\n1;1.250;0;1\n1;2;0;1", "row 2: in 1.250, the '.' may mark decimals or thousands"),
        (with_column("done", "00101", without_ends()), "row 4: `done` may be the task's end or a time limit"),
        (with_column("time", [f"2026-01-0{n}" for n in "54321"]), "time runs backwards"),
        (with_column("Date,time", [f"0{n // 3 + 1}.02.2026,0{n}:00" for n in range(5, 0, -1)]), "time runs backwards"),
        (LOG.replace("4,40", "#N/A,40"), "row 5: obs_0 is '#N/A'"),
        (LOG.replace("truncated", "truncted"), "'truncted' is not read. Name it truncated"),
        (LOG.replace("obs_1", "obs_0"), "hold the same thing"),
        (LOG.replace("obs_1", "obs_2"), "there is no column obs_1"),
        (LOG.replace("obs_1", "obs_0_next"), "begin the heading"),
        (with_column("obs_2", "12345"), r"calls for obs_0 to obs_1, and the log has obs \(3 numbers\)"),
        (LOG.replace("obs_0,obs_1", "obs_air,obs_slab"), "calls for obs_0 to obs_1, and the log has obs_air"),
        (LOG.replace("reward", "cost"), "no row has the headings"),
        (LOG[: LOG.index("\n")], "no row under the header"),
        (LOG[: LOG.index("2,20")], "no row has a successor"),
    ],
)
def test_a_fault_is_refused_with_its_row(text, message):
    with pytest.raises(gpu_envs.EnvError, match=message):
        read(text)


def test_masks_are_needed_and_obeyed():
    log, task = "obs_0,obs_1,action,reward\n0,0,2,0\n0,0,1,0", {"taken": spaces.Discrete(3), "masks": True}
    with pytest.raises(gpu_envs.EnvError, match="action_masks=False"):
        read(log, ["action_mask"], **task)
    masks = "action_mask_0,action_mask_1,action_mask_2"
    assert read(with_column(masks, ["0,0,1", "1,1,0"], log), ["action_mask"], **task)["final_action_mask"] == [
        [1, 1, 0]
    ]
    with pytest.raises(gpu_envs.EnvError, match="row 3: its action is one that its mask forbids"):
        read(with_column(masks, ["0,0,1", "1,0,1"], log), ["action_mask"], **task)


def test_an_npz_file_with_the_names_of_d4rl():
    rows = np.loadtxt(LOG.splitlines()[1:], delimiter=",")
    arrays = {"observations": rows[:, :2], "actions": rows[:, 2], "rewards": rows[:, 3], "terminals": rows[:, 4] > 0}
    np.savez("log.npz", **arrays, timeouts=rows[:, 5], **{"infos/qpos": rows})
    assert {name: x.tolist() for name, x in read_transitions("log.npz", made(), ()).items()} == STEPS
    np.savez("long.npz", **arrays | {"observations": np.ones((6, 2))})
    np.savez("pickled.npz", **arrays | {"actions": np.array([{}] * 5)})
    for name, message in (
        ("long", "for each of the 5 rewards"),
        ("pickled", "no NPZ file of numbers"),
        ("no", "no file"),
    ):
        with pytest.raises(gpu_envs.EnvError, match=message):
            read_transitions(f"{name}.npz", made(), ())


def test_eval_writes_a_dataset_that_minari_opens(monkeypatch):
    command = "eval random --env-id CartPole-v1 --env-kwargs max_episode_steps=15 --episodes 9 --dataset data/poles-v0"
    gatherrl(command.split())
    monkeypatch.setenv("MINARI_DATASETS_PATH", "data")
    episodes = list(minari.load_dataset("poles-v0"))
    assert len(episodes) == 9 and {bool(each.terminations[-1]) for each in episodes} == {True, False}
    for each in episodes:
        assert each.truncations[-1] == (len(each) == 15) and not each.terminations[:-1].any()
        original = gymnasium.make("CartPole-v1").unwrapped
        original.state = each.observations[0]
        replayed = [original.step(int(action))[0] for action in each.actions]
        np.testing.assert_allclose(replayed, each.observations[1:], atol=1e-4)
    for source in ("data/poles-v0", "poles-v0"):
        steps = read_transitions(source, gpu_envs.make("CartPole-v1"), ())
        assert steps["done"].sum() == 9 and steps["terminated"].sum() == sum(x.terminations[-1] for x in episodes)
        assert steps["next_obs"].equal(torch.cat([torch.tensor(each.observations[1:]) for each in episodes]))
    with pytest.raises(SystemExit, match="exists, and was left as it is"):
        gatherrl(command.split())


@pytest.mark.filterwarnings("ignore")
def test_a_dataset_that_minari_collected_with_dicts(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    obs = {"level": np.float32([[1, 2], [3, 4]]), "mode": np.array([1, 2])}
    episode = {"actions": {"gear": np.array([0]), "push": np.float32([[1]])}, "rewards": [2.0]}
    episode = minari.data_collector.EpisodeBuffer(observations=obs, terminations=[False], truncations=[True], **episode)
    minari.create_dataset_from_buffers("mine/dicts-v0", [episode], observation_space=NAMED, action_space=MIXED)
    for env in (made(seen=NAMED, taken=MIXED), gpu_envs.make("data:mine/dicts-v0")):
        steps = read_transitions("mine/dicts-v0", env, ())
        assert [steps[name].tolist() for name in ("next_obs", "action", "terminated")] == [
            [[3, 4, 0, 1, 0]],
            [[1, -1, 1]],
            [False],
        ]


def test_a_log_alone_gives_spaces():
    Path("log.csv").write_text(LOG)
    Path("named.csv").write_text("obs_Slab,obs_air,action,reward\n1,2,3,0\n1,2,5,0")
    assert gpu_envs.make("data:log.csv").single_action_space == spaces.Box(0, 1, (1,))
    assert gpu_envs.make("data:log.csv", high=2).single_action_space == spaces.Box(0, 2, (1,))
    env = gpu_envs.make("data:named.csv")
    assert env.single_action_space == spaces.Discrete(3, start=3) and [x.name for x in env.observation_parts] == [
        "Slab",
        "air",
    ]
    with pytest.raises(gpu_envs.EnvError, match="no policy can act"):
        gpu_envs.evaluate(lambda obs: torch.full((len(obs),), 3), "data:named.csv", 2)
