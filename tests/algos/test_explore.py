import math

import pytest
import torch
from support import ROOT, closed_over, rows, set_up, stop_at, train
from torch import nn

import gpu_envs
from gpu_algos.parts import BONUSES, E3B, ICM, RE3, RND
from gpu_algos.parts.bonuses import EMBEDDING, as_vector, inverse_loss
from gpu_buffers.run import Adam

pytestmark = pytest.mark.usefixtures("without_export")

LEFT, RIGHT, DOWN, UP = range(4)
NOBODY = torch.tensor([False, False])


def points(*rows):
    return nn.functional.pad(torch.tensor(rows, dtype=torch.float32), (0, EMBEDDING - len(rows[0])))


def plain(kind):
    bonus = kind(EMBEDDING, 2, 2, 8)
    bonus.encoder = bonus.target = nn.Identity()
    return bonus


def test_rnd_and_icm_are_squared_errors():
    obs, next_obs, action = points([0, 0], [0, 0]), points([4, 0], [2, 2]), torch.tensor([0, 1])
    rnd, icm = plain(RND), plain(ICM)
    for network in (rnd.predictor, icm.dynamics, icm.inverse):
        nn.init.zeros_(network[-1].weight)
    for bonus in (rnd, icm):
        assert bonus.reward(obs, action, next_obs, NOBODY).tolist() == [16 / 32, 8 / 32]
    assert rnd.loss(obs, action, next_obs).item() == 0.375
    assert icm.loss(obs, action, next_obs).item() == pytest.approx(0.375 + math.log(2))


def test_actions_of_several_entries_and_continuous_ones_by_hand():
    choices, numbers = torch.tensor([[2, 0]]), torch.tensor([[0.5, -3.0]])
    assert as_vector(choices, 6).tolist() == [[0, 0, 1, 1, 0, 0]] and as_vector(numbers, 2).tolist() == [[0.5, -1]]
    guess = torch.tensor([[1.0, 1, 2, 1, 3, 4]]).log()
    assert inverse_loss(guess, choices).item() == pytest.approx(math.log(2) + math.log(8))
    assert inverse_loss(torch.tensor([[1.0, 1.0]]), numbers).item() == 4.25


def test_re3_measures_to_the_third_neighbour():
    bonus = plain(RE3)
    bonus.memory.fill_(100)[-3:] = points([1, 0], [0, 2], [3, 4])
    reward = bonus.reward(None, None, points([0, 0], [3, 4]), NOBODY)
    assert reward.tolist() == pytest.approx([math.log(6), math.log(1 + 20**0.5)])
    assert torch.equal(bonus.memory[-5:-2], points([1, 0], [0, 2], [3, 4]))


def test_e3b_falls_with_each_visit_and_forgets_at_an_episodes_end():
    bonus, here = plain(E3B), points([1, 0], [1, 0])
    rewards = [bonus.reward(None, None, here, torch.tensor([False, step == 1])).tolist() for step in range(3)]
    torch.testing.assert_close(rewards, [[10.0, 10.0], [1 / 1.1, 1 / 1.1], [1 / 2.1, 10.0]], rtol=1e-4, atol=0)
    assert bonus.reward(None, None, points([0, 1], [0, 5]), NOBODY).tolist() == pytest.approx([10, 10])


@pytest.mark.parametrize(("env_id", "restarts"), [(f"{ROOT}/tests/simulators.py:Noise", True), ("key_maze", False)])
def test_e3b_forgets_at_a_resume_only_if_episodes_restart(env_id, restarts, monkeypatch):
    flags = f"--bonus e3b --env-id {env_id} --env-kwargs max_episode_steps=50 --total-timesteps 80 --run-dir run"
    stop_at("ppo_explore_gpu", 40, flags)
    saved = torch.load("run/checkpoint.pt", weights_only=True)["state"]["bonus"]
    empty, seen, reward = saved["empty"].expand_as(saved["precision"]), [], E3B.reward
    monkeypatch.setattr(E3B, "reward", lambda self, *step: seen.append(self.precision.clone()) or reward(self, *step))
    train("ppo_explore_gpu", flags)
    assert not torch.equal(saved["precision"], empty)
    assert torch.equal(seen[0], empty if restarts else saved["precision"])


@pytest.mark.parametrize("name", BONUSES)
@torch.no_grad()
def test_what_has_been_seen_is_worth_less(name):
    bonus, action = BONUSES[name](4, 2, 2, 32), torch.tensor([0, 0])
    seen, trained = torch.randn(2, 2, 4), [weight for weight in bonus.parameters() if weight.requires_grad]
    optimizer = trained and Adam(trained, 0.003)
    for _ in range(60):
        bonus.reward(seen[0], action, seen[1], NOBODY)
        with torch.enable_grad():
            optimizer and optimizer.step(optimizer.gradients(bonus.loss(seen[0], action, seen[1])))
    old, new = bonus.reward(seen[0], action, torch.stack([seen[1, 0], -seen[1, 1]]), NOBODY)
    assert new > 3 * old


def test_an_episodes_end_stops_the_rewards_return_but_not_the_bonuss():
    parts = set_up("ppo_explore_gpu", "--num-steps 2 --gamma 0.5 --bonus-gamma 0.5 --gae-lambda 1 --bonus-coef 2")
    own = closed_over(parts["prepare"].__wrapped__)
    nn.init.zeros_(parts["critic"][-1].weight)
    parts["critic"][-1].bias.data = torch.tensor([4.0, 8.0])
    for name, value in {"reward": 1, "bonus": 2, "terminated": True, "done": True}.items():
        own["rollout"][name].fill_(value)
    parts["prepare"]()
    torch.testing.assert_close(own["targets"][:, 0], torch.tensor([[1.0, 5], [1, 6]]))
    torch.testing.assert_close(own["advantages"][:, 0], torch.tensor([-3 + 2 * -3.0, -3 + 2 * -2]))


@pytest.mark.usefixtures("probe")
@pytest.mark.parametrize("actions", ["multi_discrete", "box"])
@pytest.mark.parametrize("name", ["icm", "e3b"])
def test_a_bonus_that_reads_actions_takes_every_kind(name, actions):
    train("ppo_explore_gpu", f"--bonus {name} --env-id probe --env-kwargs actions={actions} --run-dir run")
    assert rows("run")[-1]["losses/bonus_loss"] > 0


def test_the_door_needs_the_key():
    env = gpu_envs.make("key_maze")
    env.reset()

    def walk(cell, *moves):
        env.state["cell"][0] = torch.tensor(cell)
        return [env.step(torch.tensor([move])) for move in moves][-1]

    (door,), (key,), (goal,) = (mask.nonzero().tolist() for mask in (env.door, env.key, env.goal))
    outside = [door[0], door[1] + 1]
    assert walk(outside, LEFT)[1] == 0 and env.state["cell"].tolist() == [outside]
    assert walk([key[0] - 1, key[1]], DOWN)[0].view(2, -1).sum(1).tolist() == [0, 2]
    obs, reward, terminated, _, info = walk(outside, *[LEFT] * (outside[1] - goal[1]))
    assert reward == terminated == info["score_success"] == 1 and obs.view(2, -1).sum(1).tolist() == [2, 0]


def test_a_bonus_solves_the_maze():
    result = train("ppo_explore_gpu", "--preset maze --bonus re3 --total-timesteps 819200", quick=False)
    assert result["eval_success"] > 0.8
