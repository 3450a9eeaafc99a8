"""An adapter drops nothing that it was given: masks, privileged readings, scores. Shared state is kept apart."""

import contextlib
import sys

import numpy as np
import pytest
import torch
from support import ROOT, rows, train

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_envs import EnvError, sources

FILE = ROOT / "tests" / "habits.py"
VECTORS = [{"mode": "NEXT_STEP"}, {"mode": "SAME_STEP"}, {"mode": "DISABLED"}, {"kind": "wrapped"}]


def opened(name, /, count=3, pool=False, **kwargs):
    make = gpu_envs.make_async if pool else gpu_envs.make
    return contextlib.closing(make(name if ":" in name else f"{FILE}:{name}", count, **kwargs))


def through_the_door(obs):
    return obs[..., :3].argmax(-1)


def scored(name, policy=through_the_door, episodes=6, **kwargs):
    return gpu_envs.evaluate(policy, f"{FILE}:{name}", episodes, env_kwargs=kwargs)


@pytest.fixture
def world():
    """What the simulators of this process share."""
    world = sys.modules[sources.find(f"{FILE}:Doors")[0].__module__].WORLD
    world["made"] = 0
    return world


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("InModule", {}),
        ("InClass", {}),
        ("Team", {"of": "InClass"}),
        ("vector", {"of": "InModule"}),
        ("InModule", {"worker_processes": 2}),
        ("InModule", {"worker_processes": 2, "pool": True}),
        ("Counted", {"licences": 1}),
        ("Counted", {"licences": 1, "worker_processes": 2, "pool": True}),
    ],
)
def test_too_few_processes_for_copies_that_share_state_are_refused(name, kwargs, world):
    with pytest.raises(EnvError, match="worker_processes=N"), opened(name, **{"worker_processes": 0} | kwargs) as env:
        env.reset(seed=1)
    with opened(name, **kwargs | {"worker_processes": 3}) as env:
        assert len(env.reset(seed=1)[0]) == 3


@pytest.mark.parametrize(("name", "kwargs"), [("InModule", {}), ("Counted", {"licences": 1})])
def test_a_single_copy_is_refused_before_training_if_evaluations_would_disturb_it(name, kwargs, world):
    kwargs = kwargs | {"worker_processes": 0}
    with opened(name, 1, **kwargs) as env, pytest.raises(EnvError, match="worker_processes=N"):
        env.reset(seed=1)
        gpu_envs.evaluator(through_the_door, f"{FILE}:{name}", 5, "cpu", kwargs, lambda step: step)


@pytest.mark.parametrize("copies", [1, 3])
def test_the_checks_build_no_copies_of_their_own(copies, world, without_export):
    flags = "--preset short --num-minibatches 1 --total-timesteps 15"
    train("ppo_gpu", f"--env-id {FILE}:Counted --num-envs {copies} {flags}")
    assert world["made"] == copies + 4


@pytest.mark.parametrize(("name", "kwargs"), [("InModule", {}), ("Unseeded", {}), ("Counted", {"licences": 1})])
def test_evaluation_gives_each_worker_one_copy(name, kwargs):
    assert scored(name, episodes=5, worker_processes=2, **kwargs).returns.tolist() == [5] * 5


def test_workers_play_the_episodes_that_one_process_would():
    alone, shared = (scored("Reporting", lambda obs: 0 * through_the_door(obs), 7, worker_processes=k) for k in (0, 3))
    assert alone.returns.std() > 0 and torch.equal(alone.returns, shared.returns)
    assert torch.equal(alone.scores["success"], shared.scores["success"])


def test_harmless_sharing_passes(caplog):
    assert scored("Globally").returns.tolist() == [5] * 6 and not caplog.text


def test_a_reset_without_a_seed_does_not_go_on_from_the_checks():
    with opened("Doors", 30) as one, opened("Doors", 30) as other:
        assert not torch.equal(one.reset()[0], other.reset()[0])


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        *(("locked", {"place": place}) for place in ("info", "observation", "method", "steps")),
        *(
            ("vector", {"of": "locked", "place": p, **kind})
            for kind in VECTORS
            for p in ("info", "observation", "method")
        ),
        ("locked", {"place": "method", "worker_processes": 2}),
        ("locked", {"place": "steps", "worker_processes": 2, "pool": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("space", [{"start": -4}, {"start": 2, "levers": True}], ids=str)
def test_masks_arrive_from_every_usual_place(name, kwargs, space):
    def expected(obs, step):
        doors, told = obs[:, :3].roll(-1, 1) == 0, torch.tensor(step > 0 or kwargs["place"] != "steps")
        if "levers" not in space:
            return doors | ~told
        return torch.stack([doors | ~told, torch.tensor([not told, True, False]).expand(3, 3)], 1)

    with opened(name, **kwargs, **space) as env:
        obs, info = env.reset(seed=1)
        action = torch.tensor(np.array([env.single_action_space.start] * 3))
        for step in range(7):
            assert torch.equal(info["action_mask"], expected(obs, step % 5))
            obs, _, _, _, info = env.step(action)
            if step != 4:
                assert torch.equal(info["final_action_mask"], info["action_mask"])


def test_taxis_masks_survive_a_vector_environment(tmp_path):
    (tmp_path / "taxis.py").write_text(
        "import gymnasium\nmake = lambda num_envs: gymnasium.make_vec('Taxi-v4', num_envs)"
    )
    with opened("taxis.py:make") as ours, opened("gym:Taxi-v4") as plain:
        mask = ours.reset(seed=2)[1]["action_mask"]
        assert not mask.all() and torch.equal(mask, plain.reset(seed=2)[1]["action_mask"])


def test_a_teams_mask_for_two_choices_each_allows_their_combinations():
    with opened("Team", of="Locked", place="info", levers=True) as env:
        obs, info = env.reset(seed=1)
    doors = obs.roll(-1, 2) == 0
    assert torch.equal(info["action_mask"], torch.stack([torch.zeros_like(doors), doors], 3).flatten(2))


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("Locked", {"place": "late"}, "none in reset.. or in its first step"),
        ("MaskedLever", {}, "mask cannot be honoured.*action_masks=False"),
        ("Rounded", {}, "in 'inner/doors' that int8 cannot hold"),
        ("Old", {}, "old interface.*gpu_envs.FromGym"),
        ("Robot", {"privileged_keys": "fricton"}, "Did you mean friction"),
        ("Robot", {"privileged_keys": "state,friction"}, "leaves the actor nothing"),
        ("Reporting", {"info_scores": "label"}, "must be a number"),
        ("Sideways", {}, r"shape \(3, 4\).*shape \(4, 3\)"),
        ("RoundedHalls", {}, "in 'doors', which .* cannot hold"),
        ("NestedHalls", {"info_scores": "hight"}, "Did you mean height"),
        ("envpool:CartPole-v1", {"info_scores": "fuel"}, "has no info"),
        ("vmas:navigation", {"info_scores": "pos_reward"}, "Did you mean pos_rew"),
    ],
)
def test_refusals(name, kwargs, message):
    with pytest.raises(EnvError, match=message), opened(name, 4, **kwargs) as env:
        env.reset(seed=1)
        for _ in range(5):
            env.step(torch.zeros(4, dtype=torch.int64))


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [("Robot", {}), ("Robot", {"worker_processes": 2}), *(("vector", {"of": "Robot", **kind}) for kind in VECTORS)],
    ids=str,
)
def test_privileged_entries_go_to_the_state_alone(name, kwargs):
    with opened(name, privileged_keys="friction,wind", **kwargs) as env:
        obs, info = env.reset(seed=1)
        assert obs.sum(1).tolist() == [1] * 3 and obs.shape == (3, 3) and info["state"].tolist() == [[2, 0]] * 3
        for _ in range(5):
            info = env.step(torch.zeros(3, dtype=torch.int64))[4]
        assert info["final_state"].tolist() == [[2, 3]] * 3 and info["state"].tolist() == [[2, 0]] * 3


@pytest.mark.parametrize(
    ("name", "kwargs", "sizes"),
    [
        ("Robot", {}, (4, 0)),
        ("Robot", {"name": "privileged_state"}, (3, 1)),
        ("Robot", {"name": "privileged_state", "privileged_keys": None}, (4, 0)),
        ("Team", {"of": "Robot", "name": "critic"}, (3, 8)),
        ("NestedHalls", {}, (4, 1)),
        ("NestedHalls", {"privileged_keys": "friction,height"}, (3, 3)),
        ("vmas:navigation", {"n_agents": 2, "privileged_keys": "pos_rew"}, (18, 38)),
        ("envpool:Go1JoystickFlatTerrain-v1", {}, (48, 123)),
        ("envpool:Go1JoystickFlatTerrain-v1", {"privileged_keys": None}, (171, 0)),
    ],
    ids=str,
)
def test_what_the_actor_and_the_critic_see(name, kwargs, sizes):
    with opened(name, 1, **kwargs) as env:
        assert (env.reset(seed=1)[0].shape[-1], gpu_envs.state_size(env)) == sizes


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("Reporting", {}),
        ("Reporting", {"name": "success", "worker_processes": 2}),
        ("Reporting", {"worker_processes": 2, "pool": True}),
        ("Reporting", {"worker_processes": 0, "pool": True}),
        ("Team", {"of": "Reporting"}),
        *(("vector", {"of": "Reporting", **kind}) for kind in VECTORS),
    ],
    ids=str,
)
def test_figures_in_info_become_scores(name, kwargs):
    """One of four copies always takes the open door, and the others never."""

    def policy(obs):
        return ((through_the_door(obs).movedim(0, -1) + (torch.arange(len(obs)) > 0)) % 3).movedim(-1, 0)

    figures = {"success": 0.25, "time": 5, "costs_fuel": 7, "costs_fuel_share": 0.25}
    with opened(name, 4, info_scores="time,costs/fuel", **kwargs) as env:
        obs, info = env.reset(seed=1)
        for _ in range(12):
            obs, *_, step_info = env.step(policy(obs))
            assert step_info.keys() == info.keys()
        assert env.pop_episode_statistics() == {"episodic_return": 1.25, "episodic_length": 5, **figures}
    own = {key: value for key, value in kwargs.items() if key != "pool"} | {"info_scores": ["time", "costs/fuel"]}
    own |= {"worker_processes": 4} if own.get("worker_processes") else {}

    def make(env_id, num_envs, device, **more):
        return (gpu_envs.make_async if "pool" in kwargs else gpu_envs.make)(env_id, num_envs, **more)

    assert figures.items() <= gpu_envs.evaluate(policy, f"{FILE}:{name}", 4, "cpu", own, make=make).summary().items()


def test_a_simulator_that_reports_no_success_has_no_such_entry():
    with opened("Doors") as env:
        assert list(env.reset()[1]) == ["final_obs"]
    assert not scored("Doors").scores


@pytest.mark.parametrize("pool", [False, True])
def test_envpools_figures(pool):
    with opened("envpool:CartPole-v1", info_scores="elapsed_step", pool=pool) as env:
        env.reset(seed=1)
        for _ in range(30):
            env.step(torch.zeros(3, dtype=torch.int64))
        figures = env.pop_episode_statistics()
    assert figures["elapsed_step"] == figures["episodic_length"] > 5


def test_vmass_figures_are_the_mean_over_its_agents():
    with opened("vmas:navigation", n_agents=2, max_steps=3, info_scores="pos_rew", shared_rew=False) as env:
        env.reset(seed=1)
        for _ in range(3):
            _, reward, _, _, info = env.step(torch.ones(3, 2, 2))
        assert reward.abs().min() > 0 and torch.allclose(info["score_pos_rew"], reward.mean(1))
        assert env.pop_episode_statistics()["pos_rew"] == pytest.approx(reward.mean().item())


def test_a_batched_simulators_scores_stay_apart_from_the_return_and_may_be_undefined(without_export):
    result = train("ppo_gpu", f"--env-id {FILE}:ScoredHalls --eval-episodes 300 --run-dir run")
    assert result["eval_return"] <= 5 and (result["eval_simulator_return"], result["eval_wait"]) == (50, 6)
    assert result["eval_wait_share"] == pytest.approx(1 / 3, abs=0.1)
    assert rows("run")[-1]["charts/wait"] == 6 and 0 < rows("run")[-1]["charts/wait_share"] < 1


def test_a_batched_simulator_with_nested_spaces():
    with opened("NestedHalls", info_scores="height") as env:
        obs, info = env.reset(seed=1)
        assert obs[:, 3].tolist() == [2] * 3 and info["state"].tolist() == [[5]] * 3
        assert torch.equal(info["action_mask"][:, 0], obs[:, :3].roll(1, 1) == 0)
        assert info["action_mask"][:, 1].tolist() == [[True, True, False]] * 3
        for _ in range(5):
            obs = env.step(torch.stack([through_the_door(obs), torch.zeros(3).long()], 1))[0]
        assert env.pop_episode_statistics() == {"episodic_return": 5, "episodic_length": 5, "success": 1, "height": 8}


def test_the_old_interface_in_its_wrapper_is_seeded_and_tells_a_time_limit_from_an_end():
    with opened("wrapped_old", 2) as env:
        obs = env.reset(seed=1)[0]
        assert torch.equal(obs, env.reset(seed=1)[0])
        for _ in range(5):
            obs, reward, terminated, truncated, _ = env.step((through_the_door(obs) + torch.tensor([0, 1])) % 3)
    assert (reward.tolist(), terminated.tolist(), truncated.tolist()) == ([1, 0], [False, True], [True, False])


def test_a_checkpoint_without_the_sums_of_scores_loads():
    with opened("ScoredHalls") as env, opened("ScoredHalls") as other:
        env.reset(seed=1)
        other.load_state_dict({name: value for name, value in env.state_dict().items() if "scores" not in name})
        assert torch.equal(env.state["door"], other.state["door"])


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("Team", {"habit": "all_key"}),
        ("Team", {"habit": "state"}),
        ("Tuples", {}),
        ("vector", {"of": "Doors", "kind": "unshared"}),
    ],
    ids=str,
)
def test_episodes_end_where_the_simulator_says(name, kwargs):
    with opened(name, 2, **kwargs) as env:
        obs, info = env.reset(seed=1)
        assert ("state" in info) == (kwargs.get("habit") == "state") and bool(env.agents) == (name != "vector")
        for _ in range(15):
            obs, _, terminated, *_ = env.step(through_the_door(obs))
        assert terminated.all() and env.pop_episode_statistics() == {"episodic_return": 5, "episodic_length": 5}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("ppo_gpu", "Pushed"),
        ("ppo_gpu", "NestedHalls"),
        ("ppo_gpu", "Numbered"),
        ("mappo_gpu", "Team --env-kwargs of=Pushed"),
    ],
)
def test_scripts_learn_with_any_action_space(script, name, without_export):
    flags = f"--env-id {FILE}:{name} --num-envs 8 --num-steps 16 --total-timesteps 6000"
    assert train(script, flags, quick=False)["eval_return"] > 4.9


@pytest.mark.parametrize(
    ("name", "finding"),
    [
        ("InModule --env-kwargs worker_processes=0", "FAULT.*worker_processes=N"),
        ("Rounded", "FAULT.*correct its observation space"),
        ("Old", "FAULT.*FromGym"),
        ("Sideways", r"FAULT.*\(3, 7\)"),
        ("Tripled", "goals: FAULT.*a compute_reward.. of its own"),
        ("locked --env-kwargs place=method", "(?s)it gives masks.*no fault"),
        ("Pushed", "(?s)door in 0:3, push/0 in 3:4.*no fault"),
        ("NestedHalls", "(?s)replay gives exactly.*critics also get 1 privileged.*no fault"),
        ("ScoredHalls", r"(?s)eval_simulator_return.*eval_wait, from the \d+% of.*no fault"),
    ],
)
def test_check_env_says_what_it_finds(name, finding, capsys):
    with pytest.raises(SystemExit, match=finding):
        gatherrl(["check-env", *f"{FILE}:{name} --steps 30".split()])
        raise SystemExit(capsys.readouterr().out)
