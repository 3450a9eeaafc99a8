import pytest
import torch
from gymnasium import spaces

import gpu_envs
from gpu_benchmark.commands.capture import call_on_meta, identical, replayed
from gpu_envs import EnvError, registry


class Counter(gpu_envs.BatchedEnv):
    """Counts its steps, earns 1 for each, and terminates at its own `ends`. Its observation is a view of its state."""

    def __init__(self, num_envs, device="cpu", ends=(99,), limit=3):
        super().__init__(num_envs, device, spaces.Box(0, 99, (1,)), spaces.Discrete(2), limit)
        self.ends = torch.tensor(ends)

    def initial_state(self):
        return {"count": torch.zeros(self.num_envs, 1)}

    def transition(self, state, action):
        state["count"] += 1
        return state, torch.ones(self.num_envs), state["count"][:, 0] >= self.ends

    def observe(self, state):
        return state["count"]


def run(env, steps):
    return [env.step(torch.zeros(env.num_envs, dtype=torch.int64)) for _ in range(steps)]


def test_reset_happens_in_the_same_step_and_nothing_returned_is_overwritten():
    env = Counter(3, ends=(99, 2, 3))
    first, first_info = env.reset()
    obs, _, terminated, truncated, infos = zip(*run(env, 4), strict=True)
    assert first.tolist() == [[0], [0], [0]]
    assert torch.cat(obs, 1).tolist() == [[1, 2, 0, 1], [1, 0, 1, 0], [1, 2, 0, 1]]
    assert torch.cat([i["final_obs"] for i in infos], 1).tolist() == [[1, 2, 3, 1], [1, 2, 1, 2], [1, 2, 3, 1]]
    assert torch.stack(terminated, 1).int().tolist() == [[0, 0, 0, 0], [0, 1, 0, 1], [0, 0, 1, 0]]
    assert torch.stack(truncated, 1).int().tolist() == [[0, 0, 1, 0], [0, 0, 0, 0], [0, 0, 1, 0]]
    assert all(info.keys() == first_info.keys() for info in infos)


def test_a_nan_does_not_survive_the_reset():
    env = Counter(1)
    env.reset()
    env.state["count"].fill_(torch.nan)
    obs, *_, info = run(env, 3)[-1]
    assert info["final_obs"].isnan().all() and obs.item() == 0


def test_statistics_cover_the_episodes_since_the_last_call():
    env = Counter(2, ends=(2, 5), limit=None)
    env.reset()
    run(env, 1)
    assert env.pop_episode_statistics() == {}
    run(env, 4)
    assert env.pop_episode_statistics() == {"episodic_return": 3, "episodic_length": 3}  # 2, 2 and 5
    run(env, 1)
    assert env.pop_episode_statistics() == {"episodic_return": 2, "episodic_length": 2}


def test_statistics_give_the_mean_over_agents_and_each_team():
    env = gpu_envs.make("simple_adversary", 5)
    env.reset(seed=1)
    returns = sum(env.step(torch.randint(5, (5, 3)))[1] for _ in range(25))
    assert env.pop_episode_statistics() == pytest.approx(
        {
            "episodic_return": returns.mean().item(),
            "episodic_return/adversary": returns[:, 0].mean().item(),
            "episodic_return/agent": returns[:, 1:].mean().item(),
            "episodic_length": 25,
        },
        abs=1e-4,
    )


def test_staggered_first_episodes_end_everywhere_and_are_not_scored():
    env = Counter(500, limit=10)
    env.reset(seed=0, options={"stagger": True})
    truncated = torch.stack([step[3] for step in run(env, 10)])
    assert (truncated.sum(0) == 1).all() and truncated.sum(1).min() > 25
    assert env.pop_episode_statistics() == {}
    run(env, 10)
    assert env.pop_episode_statistics() == {"episodic_return": 10, "episodic_length": 10}


def test_evaluation_counts_one_episode_from_each_environment(monkeypatch):
    monkeypatch.setitem(registry.BUILT_IN, "counter", Counter)
    before = torch.get_rng_state()
    kwargs = {"ends": (1, 9), "limit": None}
    scores = gpu_envs.evaluate(lambda obs: torch.randint(2, (2,)), "counter", 2, env_kwargs=kwargs).summary()
    assert scores == {"episodic_return": 5, "episodic_length": 5, "episodes": 2}
    assert torch.equal(torch.get_rng_state(), before)


def sampled_action(env):
    env.single_action_space.seed(0)
    return torch.stack([torch.as_tensor(env.single_action_space.sample()) for _ in range(env.num_envs)])


@pytest.mark.parametrize("env_id", registry.BUILT_IN)
def test_seed_and_state_dict_repeat_a_run(env_id):
    env, copy = gpu_envs.make(env_id, 4), gpu_envs.make(env_id, 4)
    action = sampled_action(env)
    assert torch.equal(env.reset(seed=2)[0], env.reset(seed=1)[0]) == (
        env_id in ("two_step", "reaction_path", "tic_tac_toe", "connect_four")
    )
    assert torch.equal(env.reset(seed=1)[0], env.reset(seed=1)[0])
    env.step(action)
    copy.load_state_dict(env.state_dict())
    histories = []
    for each in (env, copy):
        torch.manual_seed(5)
        histories.append([[each.step(action) for _ in range(60)], each.pop_episode_statistics()])
    assert identical(*histories)


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        *((env_id, {}) for env_id in registry.BUILT_IN),
        ("simple_tag", {"radius": 1.0, "num_agent_neighbors": 2, "terminate_on_success": True}),
        ("simple_tag", {"radius": 1.0, "knn_mode": "masked", "continuous_actions": True}),
    ],
    ids=str,
)
def test_steps_are_safe_to_capture(env_id, kwargs):
    def history(wrap):
        env = gpu_envs.make(env_id, 4, **kwargs)
        env.reset(seed=1, options={"stagger": True})
        action = sampled_action(env)
        step = wrap(lambda: env.step(action))
        return [[tensor.clone() for tensor in step()[:4]] for _ in range(30)]

    assert identical(history(lambda step: step), history(replayed))
    env = gpu_envs.make(env_id, 4, "meta", **kwargs)
    env.reset()
    action = sampled_action(env).to("meta")
    assert call_on_meta(lambda: env.step(action), "step")[0].shape == (4, *env.single_observation_space.shape)


@pytest.mark.parametrize(
    ("env_id", "kwargs", "message"),
    [
        ("simple_sprad", {}, "Did you mean simple_spread"),
        ("simple_spread", {"n": 3}, "no argument 'n'. Did you mean N"),
        ("simple_spread", {"local_ration": 0.5}, "Did you mean local_ratio"),
        ("simple_speaker_listener", {"N": 3}, "choices are: max_cycles, continuous_actions"),
        ("simple_spread", {"N": 0}, "N must be a whole number"),
        ("simple_spread", {"N": 2.5}, "N must be a whole number"),
        ("simple_spread", {"local_ratio": 2}, "local_ratio must be"),
        ("simple_spread", {"continuous_actions": "no"}, "True or False"),
        ("simple_spread", {"radius": 0}, "radius must be"),
        ("simple_spread", {"knn_mode": "near"}, "knn_mode must be"),
        ("simple_spread", {"dtype": "float64"}, "dtype must be"),
        ("simple_tag", {"num_envs": 0}, "num_envs must be"),
    ],
)
def test_bad_ids_and_arguments_are_refused(env_id, kwargs, message):
    with pytest.raises(EnvError, match=message):
        gpu_envs.make(env_id, **kwargs)


def test_misuse_is_refused():
    env = gpu_envs.make("simple_spread", 2)
    with pytest.raises(EnvError, match="reset"):
        env.step(torch.zeros(2, 3, dtype=torch.int64))
    env.reset()
    with pytest.raises(EnvError, match=r"shape \(2, 3\)"):
        env.step(torch.zeros(1, 3, dtype=torch.int64))
    with pytest.raises(EnvError, match="integers"):
        env.step(torch.zeros(2, 3))
    with pytest.raises(IndexError):
        env.step(torch.full((2, 3), -1))
