"""What both MAPPO scripts take from the paper: value normalisation, agent ids, a shared reward, several choices."""

import pytest
import torch
from gymnasium import spaces
from support import closed_over, rows, set_up, train

import gpu_envs
from gpu_buffers.run import RunError

pytestmark = pytest.mark.usefixtures("without_export")
BOTH = pytest.mark.parametrize("script", ["mappo_gpu", "mappo_rnn_gpu"])


class Locks(gpu_envs.BatchedEnv):
    """Two agents that see the same. Each is paid `size` for each dial that it sets as its own code has it."""

    def __init__(self, num_envs, device, size=1.0, masks=False):
        agents = gpu_envs.Agents(("x", "y"), ("a", "a"), (1, 1), (4, 4))
        super().__init__(num_envs, device, spaces.Box(0, 1, (2, 1)), spaces.MultiDiscrete([[2, 4]] * 2), 1, agents)
        self.size, self.masks, self.code = size, masks, torch.tensor([[0, 3], [1, 2]])

    def initial_state(self):
        return {"nothing": torch.zeros(self.num_envs, 2, 1)}

    def transition(self, state, action):
        assert (action < torch.tensor([2, 3 if self.masks else 4])).all()
        return state, self.size * (action == self.code).sum(2), torch.ones(self.num_envs, dtype=torch.bool)

    def observe(self, state):
        return state["nothing"]

    def info(self, state):
        return {"action_mask": (torch.arange(4) < 3).expand(self.num_envs, 2, 2, 4)} if self.masks else {}


LOCKS = f"--env-id {__file__}:Locks --learning-rate 0.02 --total-timesteps 1600"


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize(
    ("flags", "score"), [("--agent-ids", 2), ("--no-agent-ids", 1), ("--agent-ids --env-kwargs masks=True", 1.5)]
)
def test_agents_learn_several_choices_and_differ_only_with_ids(script, flags, score):
    assert train(script, f"{LOCKS} {flags}")["eval_return"] == score


@pytest.mark.parametrize("script", ["maddpg_gpu", "maddpg_swarm_gpu", "qmix_gpu"])
def test_other_scripts_refuse_several_choices(script):
    with pytest.raises(RunError, match=r"several choices for each agent, .* use mappo_gpu"):
        train(script, LOCKS)


@BOTH
def test_value_normalisation_by_hand(script):
    """Returns of 1 and 5 have the mean 3 and the deviation 2. Then the critic's 1 is a return of 5."""
    parts = set_up(
        script, f"{LOCKS} --norm-value --gamma 0.5 --gae-lambda 0" + " --no-norm-reward" * (script == "mappo_gpu")
    )
    found = closed_over(parts["prepare"].__wrapped__)
    rollout = found["rollout"]
    rollout["reward"].copy_(torch.tensor([1.0, 5.0]))
    rollout["terminated"].fill_(True)
    parts["prepare"]()
    torch.testing.assert_close(found["values"] + found["advantages"], torch.tensor([-1.0, 1.0]).expand(5, 8, 2))
    rollout["terminated"].fill_(False)
    rollout["next_value"].fill_(1.0)
    rollout["reward"].copy_(torch.tensor([-1.5, 2.5]))  # with half of 5, the same returns again
    parts["prepare"]()
    torch.testing.assert_close(found["values"] + found["advantages"], torch.tensor([-1.0, 1.0]).expand(5, 8, 2))


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("size", [0.01, 1e4])
def test_normalised_values_learn_rewards_of_any_size(script, size):
    flags = f"{LOCKS} --agent-ids --norm-value --env-kwargs size={size}" + " --no-norm-reward" * (script == "mappo_gpu")
    assert train(script, flags)["eval_return"] == pytest.approx(2 * size)


@pytest.mark.parametrize(
    ("script", "env", "teams"),
    [("mappo_gpu", "simple_tag", [[0, 1, 2], [3]]), ("mappo_rnn_gpu", "simple_reference", [[0, 1]])],
)
def test_a_shared_reward_is_the_mean_of_each_team(script, env, teams):
    rewards = []
    for flag in ("--no-share-reward", "--share-reward"):
        parts = set_up(script, f"--env-id {env} --num-envs 64 {flag}")
        for _ in range(5):
            parts["collect"]()
        rewards.append(closed_over(parts["update"])["rollout"]["reward"])
    own, shared = rewards
    assert own.any()
    for team in teams:
        torch.testing.assert_close(shared[..., team], own[..., team].mean(2, keepdim=True).expand(-1, -1, len(team)))


def test_a_final_entropy_coefficient_below_zero_leaves_no_chance():
    for name, flag in (("plain", ""), ("falling", "--final-ent-coef -1")):
        train("mappo_gpu", f"{LOCKS} --no-agent-ids --ent-coef 0.5 {flag} --run-dir {name}")
    assert rows("falling")[-1]["losses/entropy"] < 0.2 < 1 < rows("plain")[-1]["losses/entropy"]
