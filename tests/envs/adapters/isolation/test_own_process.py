"""A simulator runs as in plain Python, and nothing that it does to the process reaches the learner."""

import contextlib
import copy
import os
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, set_up

import gpu_envs
from gpu_envs import EnvError, sources
from gpu_envs.adapters.host.copies import copies_in
from gpu_envs.adapters.isolation import generators, placement

FILE, HABITS = ROOT / "tests" / "process_habits.py", ROOT / "tests" / "habits.py"
WORKER = pytest.param({"worker_processes": 1}, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def nothing_known_of_sharing():
    yield
    placement.SHARING.clear()


def opened(name, /, count=3, **kwargs):
    return contextlib.closing(gpu_envs.make(name if ":" in name else f"{FILE}:{name}", count, **kwargs))


def scored(name, /, **kwargs):
    env_id = name if ":" in name else f"{FILE}:{name}"
    return gpu_envs.evaluate(lambda obs: obs.argmax(-1), env_id, 3, env_kwargs=kwargs).returns.flatten().tolist()


def draws():
    return float(torch.randn(())), np.random.randn(), random.gauss(0, 1)


@pytest.mark.parametrize("workers", [{}, WORKER])
def test_each_copy_gets_its_own_arguments(workers):
    config = {"prizes": [1, 7]}
    assert scored("Pops", config=config, **workers) == [35] * 3
    with opened("PopsInBatch", config=config) as env:
        assert env.prize == 7 and env.kwargs["config"] == config == {"prizes": [1, 7]}


def test_an_argument_that_cannot_be_copied_is_shared():
    assert scored("Pops", config={"prizes": [2], "lock": threading.Lock()}) == [10] * 3


@pytest.mark.parametrize("workers", [{}, WORKER])
def test_each_copy_draws_what_it_would_alone_and_the_learner_what_it_would_without_it(workers):
    plain = sources.find(f"{FILE}:Seeds")[0]()
    plain.reset()
    rewards = [plain.step(0)[1] for _ in range(5)]
    learners = {}
    for name in ("Seeds", "Doors"):
        with opened(name, **workers) as env:
            env.reset(seed=1)
            steps = [(env.step(torch.zeros(3).long())[1], draws()) for _ in range(10)]
        paid, learners[name] = zip(*steps, strict=True)
        assert name == "Doors" or torch.equal(
            torch.stack(paid), torch.tensor(2 * rewards).float()[:, None].expand(-1, 3)
        )
    assert learners["Seeds"] == learners["Doors"] and len(set(learners["Seeds"])) == 10


@pytest.mark.parametrize("access", [generators.numpy_access, generators.python_access])
@pytest.mark.parametrize("finds_memory", [True, False])
def test_a_generators_state_includes_the_normal_draw_that_it_holds_back(access, finds_memory, monkeypatch):
    if not finds_memory:
        monkeypatch.setattr(generators, "memory_like", lambda *given: None)
    get, put = access()
    assert (get not in (np.random.get_state, random.getstate)) == finds_memory
    index = 1 + (access is generators.python_access)
    np.random.seed(0), random.seed(0), draws()
    state, following = copy.deepcopy(get()), [draws()[index] for _ in range(700)]
    put(state)
    assert [draws()[index] for _ in range(700)] == following


def test_autograd_is_on_and_torchs_settings_stay_the_simulators():
    assert scored("Meddles") == [5] * 3
    with opened("Meddles") as env, torch.inference_mode():
        obs, _ = env.reset(seed=1)
        assert env.step(obs.argmax(-1))[1].tolist() == [1] * 3 and not torch.is_grad_enabled()
    assert torch.get_default_dtype() == torch.float32 and not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("workers", [{}, WORKER])
@pytest.mark.parametrize("when", ["made", "reset"])
def test_each_copy_has_its_own_folder(when, workers, tmp_path, caplog):
    assert scored("InFolder", when=when, **workers) == [5] * 3
    assert Path.cwd() == tmp_path and not Path("door").exists() and not caplog.text


def test_a_simulator_of_text_has_its_own_folder_and_generators(tmp_path):
    env, before = gpu_envs.make_text(f"{FILE}:TextInFolder", 3), torch.get_rng_state()
    episodes = env.reset([1, 2, 3])
    while playing := env.playing:
        env.step([episode[-1].text for episode in playing])
    assert [sum(turn.reward for turn in episode) for episode in episodes] == [5] * 3
    assert Path.cwd() == tmp_path and torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("place", ["lab.py", "lab_that_moves"])
def test_what_an_import_does_is_the_simulators_alone(place):
    Path("data").mkdir()
    Path("data/prize").write_text("3")
    Path(place).with_suffix(".py").write_text(
        "import os, numpy, torch\nfrom gpu_envs.sources import find\n"
        "os.chdir('data'); numpy.random.seed(5); torch.set_grad_enabled(False)\n"
        f"class Lab(find('{FILE}:Pops')[0]):\n"
        "    def __init__(self): self.layout = numpy.random.rand()\n"
        "    prize = property(lambda self: int(open('prize').read()))\n"
    )
    here, _ = os.getcwd(), np.random.seed(1)
    with opened(f"{place}:Lab", 1) as env:
        assert env.call("layout") == [np.random.RandomState(5).rand()]
    assert np.random.rand() == np.random.RandomState(1).rand() and torch.is_grad_enabled()
    assert scored(f"{place}:Lab") == [15] * 3 and os.getcwd() == here


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("UnseededWithEngine", {}),
        (f"{HABITS}:Unseeded", {}),
        (f"{HABITS}:InClass", {}),
        (f"{HABITS}:vector", {"of": "InModule"}),
        (f"{HABITS}:Counted", {"licences": 1}),
    ],
)
def test_copies_that_share_state_get_processes(name, kwargs):
    sources.import_file(HABITS).WORLD["made"] = 0
    assert scored(name, **kwargs) == scored(name, **kwargs) == [5] * 3


def test_a_simulator_that_only_ignores_its_seed_stays_in_the_process():
    with opened("OnlyUnseeded") as env:
        assert len(copies_in(env)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("episodes", [1, 3])
def test_a_single_copy_plays_on_undisturbed_by_evaluations(episodes):
    with opened(env_id := f"{HABITS}:InModule", 1) as env:
        obs, _ = env.reset(seed=1)
        evaluate = gpu_envs.evaluator(lambda obs: obs.argmax(-1), env_id, episodes, "cpu", {}, lambda step: step)
        for step in range(1, 6):
            assert evaluate().returns.tolist() == [5] * episodes
            obs, reward, terminated, truncated, _ = env.step(obs.argmax(-1))
            assert reward == 1 and terminated == (step == 5) and not truncated


@pytest.mark.slow
def test_copies_that_share_a_file_are_refused_until_each_has_its_own():
    Path("engine").mkdir()
    with pytest.raises(EnvError, match=r"even in separate processes.*mkdtemp"):
        scored("InFolder", is_new=False)
    assert scored("InFolder", is_new=True) == [5] * 3


@pytest.mark.parametrize(
    ("name", "kind", "wrapper"),
    [
        ("normalised", "observation", "NormalizeObservation"),
        ("normalised", "reward", "NormalizeReward"),
        ("normalised", "sb3", "VecNormalize"),
        ("normalised", "team", "Standardise"),
        ("normalised_vector", "outside", "NormalizeReward"),
        ("normalised_vector", "sync", "NormalizeObservation"),
        ("normalised_vector", "async", "NormalizeObservation"),
    ],
)
def test_a_running_normaliser_is_refused_by_name(name, kind, wrapper):
    with pytest.raises(EnvError, match=f"behind {wrapper},"):
        opened(name, kind=kind)


def test_a_frozen_normaliser_of_observations_is_part_of_the_task():
    assert scored("normalised", kind="frozen") == [5] * 3
    assert scored("normalised", kind="sb3", training=False, norm_reward=False) == [5] * 3


def test_a_time_limit_that_an_inner_one_would_forestall_is_refused():
    for name, own in (("pendulum", 200), ("limited_inside", 3)):
        with pytest.raises(EnvError, match=f"of its own, of {own} steps"):
            opened(name, max_episode_steps=400)
    for env_id, kwargs in ((f"{FILE}:pendulum", {"limit": 400}), ("gym:Pendulum-v1", {})):
        played = gpu_envs.evaluate(lambda obs: obs[:, :1], env_id, 1, env_kwargs=kwargs | {"max_episode_steps": 400})
        assert played.lengths.tolist() == [400]


def test_an_agent_that_waits_for_its_turn_sees_zeros_and_stays_alive():
    with opened("MoverAlone", 1) as env:
        obs, info = env.reset(seed=1)
        for step in range(5):
            assert obs[0].sum(-1).tolist() == [step % 2 == 0, step % 2 == 1] and info["alive"].all()
            obs, reward, terminated, truncated, info = env.step(obs.argmax(-1))
            assert reward[0, step % 2] == 1 and terminated == (step == 4) and not truncated
            assert info["final_alive"].tolist() == [[step < 4] * 2]


def relabelled(arguments):
    parts = set_up("td3_gpu", f"--env-id {FILE}:Costly --env-kwargs {arguments} --her --num-envs 8 --buffer-size 4000")
    for _ in range(300):
        parts["collect"]()
    batch = parts["replay"].sample_relabelled(4000)
    return batch, (batch["next_obs"][:, 0] - batch["next_obs"][:, 1]).abs() < 0.07


def test_a_relabelled_step_keeps_a_cost_that_compute_reward_leaves_out():
    batch, arrived = relabelled("bonus=0")
    assert torch.equal(batch["reward"], 2.0 * arrived - (batch["action"][:, 0] < 0).float())


def test_a_bonus_for_the_goal_must_be_in_compute_reward():
    with pytest.raises(EnvError, match="depends on the goal"):
        relabelled("bonus=10")
    batch, arrived = relabelled("bonus=10 told=True")
    assert torch.equal(batch["reward"], 12.0 * arrived - (batch["action"][:, 0] < 0).float())
