"""The `jaxmarl:` adapter, beside JaxMARL's own steps."""

import os
import sys

import numpy as np
import pytest
import torch
from support import read_json, resumes_with_the_same_bits, shell

import gpu_envs

pytestmark = pytest.mark.slow
SMAX = "jaxmarl:HeuristicEnemySMAX"


def allowed(info):
    return (torch.rand(info["action_mask"].shape) + info["action_mask"]).argmax(2)


def test_battles_agree_with_jaxmarls_own_step_and_keep_their_last_observation():
    env = gpu_envs.make(SMAX, 8, scenario="3m", max_steps=14)
    obs, info = env.reset(seed=1)
    import jax

    game, names, ends = env.simulator.env, env.agents.names, np.zeros(3, int)
    step, masks = jax.jit(jax.vmap(game.step_env)), jax.jit(jax.vmap(game.get_avail_actions))
    lengths = torch.zeros(8)
    for _ in range(45):
        action, (keys, state, _) = allowed(info), env._carry
        action[:4] = torch.where(info["alive"][:4], 1, 4)  # these walk towards the enemy
        own = jax.vmap(lambda key: jax.random.split(key, 3)[1])(keys)
        seen, state, reward, done, _ = step(own, state, dict(zip(names, action.T.int().numpy(), strict=True)))
        obs, ours, terminated, truncated, info = env.step(action)
        by_agent = lambda values: np.stack([values[name] for name in names], 1)  # noqa: E731
        np.testing.assert_allclose(info["final_obs"], by_agent(seen), atol=1e-5)
        np.testing.assert_allclose(info["final_state"], seen["world_state"], atol=1e-5)
        np.testing.assert_allclose(ours, by_agent(reward), atol=1e-6)
        assert np.array_equal(info["final_action_mask"], by_agent(masks(state)))
        assert np.array_equal(~info["final_alive"], by_agent(done))
        over = terminated | truncated
        assert np.array_equal(over, done["__all__"]) and not (terminated & truncated).any()
        lengths += 1
        assert (lengths[truncated] == env.max_episode_steps).all() and info["final_alive"][truncated].any(1).all()
        assert info["alive"][over].all() and torch.equal(obs[~over], info["final_obs"][~over])
        ends += [int(x.sum()) for x in (terminated, truncated, ~over & ~info["alive"].all(1))]
        lengths[over] = 0
    assert ends.all()


@pytest.mark.exhaustive
def test_a_win_is_a_success():
    def shoot(obs, action_mask):
        return torch.where(action_mask[..., 5:].any(2), 5 + action_mask[..., 5:].byte().argmax(2), 4)

    shoot.extra_inputs = {"action_mask": None}
    for enemy_shoots in (False, True):
        played = gpu_envs.evaluate(shoot, SMAX, 16, env_kwargs={"scenario": "3m", "enemy_shoots": enemy_shoots})
        # All the enemies' health pays 1, and so does the win.
        assert torch.equal(played.scores["success"] == 1, played.returns[:, 0] > 1.99)
        assert enemy_shoots or played.scores["success"].any()


@pytest.mark.parametrize("name", ["overcooked", "overcooked_v2"])
def test_a_kitchen_is_truncated_and_gives_its_shaped_reward_only_when_asked(name):
    env = gpu_envs.make(f"jaxmarl:{name}", 64, layout="cramped_room", max_steps=60)
    assert env.reset(seed=0)[1].keys() == {"final_obs"}
    env.reset(seed=0, options={"training_rewards": True})
    steps = [env.step(torch.randint(6, (64, 2))) for _ in range(60)]
    assert [bool(x[3].all()) for x in steps] == [False] * 59 + [True] and not any(x[2].any() for x in steps)
    assert sum((x[4]["shaped_reward"] - x[1]).sum() for x in steps) > 0
    env.reset(seed=0, options={"stagger": True})
    cuts = torch.stack([env.step(torch.zeros(64, 2, dtype=torch.int64))[3] for _ in range(60)])
    assert (cuts.sum(0) == 1).all() and cuts.any(1).sum() > 20


def test_both_sides_of_an_uneven_battle_are_padded():
    env = gpu_envs.make("jaxmarl:SMAX", 2, num_allies=1, num_enemies=2)
    _, info = env.reset(seed=0)
    assert env.agents.teams == ("ally", "enemy", "enemy") and env.agents.action_sizes == (7, 6, 6)
    assert not info["action_mask"][:, 1:, 6].any() and {"score_ally_wins", "score_enemy_wins"} <= info.keys()


def test_a_resumed_run_has_the_same_bits(without_export, capsys):
    flags = f"--env-id {SMAX} --env-kwargs scenario=3m max_steps=14 --eval-episodes 8 --execution capture"
    assert resumes_with_the_same_bits("mappo_rnn_gpu", 200, flags)
    assert "eval_success" in read_json("whole/result.json") and "slower" not in capsys.readouterr().err


def test_importing_it_prints_nothing_and_leaves_the_gpus_memory_to_torch():
    code = (
        "import os, gpu_envs; gpu_envs.make('jaxmarl:overcooked'); print(os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'])"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("XLA")}
    assert shell([sys.executable, "-c", code], env=env).stdout == "false\n"


def test_refusals(monkeypatch):
    for env_id, kwargs, cause in [
        ("jaxmarl:smax", {}, "Did you mean SMAX"),
        (SMAX, {"scenario": "2s3"}, "Did you mean 2s3z"),
        (SMAX, {"map_name": "3m"}, "has no argument 'map_name'"),
        ("jaxmarl:overcooked", {"layout": "cramped"}, "cramped_room"),
        ("jaxmarl:overcooked", {"info_scores": "soups"}, "takes no privileged_keys or info_scores"),
    ]:
        with pytest.raises(gpu_envs.EnvError, match=cause):
            gpu_envs.make(env_id, **kwargs)
    monkeypatch.setitem(sys.modules, "jaxmarl.environments", None)
    with pytest.raises(gpu_envs.EnvError, match="pip install jaxmarl"):
        gpu_envs.make(SMAX)
