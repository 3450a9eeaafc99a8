import pytest
import torch
from support import ROOT, closed_over, set_up, stop_at, train
from torch import nn

import gpu_envs
from gpu_algos.parts import E3B

pytestmark = pytest.mark.usefixtures("without_export")

LEFT, RIGHT, DOWN, UP = range(4)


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


@pytest.mark.slow
def test_a_bonus_solves_the_maze():
    result = train("ppo_explore_gpu", "--preset maze --bonus re3 --total-timesteps 819200", quick=False)
    assert result["eval_success"] > 0.8
