"""DQN, PQN and discrete SAC obey masks when they act, in their targets and in what they export."""

import math

import pytest
import torch
from gymnasium import spaces
from support import closed_over, set_up_unscaled, train

import gpu_envs

SCRIPTS = pytest.mark.parametrize("script", ["dqn_gpu", "pqn_gpu", "sac_discrete_gpu"])
LOCKS = f"--env-id {__file__}:Locks"


class Locks(gpu_envs.BatchedEnv):
    """Of the actions −1, 0 and 1, the first is masked in step one and the last in step two. Then time is up."""

    def __init__(self, num_envs, device, dead_end=False):
        super().__init__(num_envs, device, spaces.Box(0, 2, (1,)), spaces.Discrete(3, start=-1), 2)
        self.masks = torch.tensor([[0, 1, 1], [1, 1, 0], [0, 0, 0] if dead_end else [1, 0, 0]]).bool()

    def initial_state(self):
        return {"time": torch.zeros(self.num_envs, dtype=torch.int64)}

    def transition(self, state, action):
        allowed = self.masks[state["time"], action + 1]
        return {"time": state["time"] + 1}, torch.where(allowed, 1.0, -100.0), state["time"] < 0

    def observe(self, state):
        return state["time"][:, None].float()

    def info(self, state):
        return {"action_mask": self.masks[state["time"]]}


def always(network, *outputs):
    network[-1].weight.data.zero_()
    network[-1].bias.data = torch.tensor(outputs).view_as(network[-1].bias)


def stored(found, name):
    variables = closed_over(found["collect"].__wrapped__)
    if "rollout" in variables:
        return variables["rollout"][name].flatten()
    return found["replay"]._layout.unpack(found["replay"]._blocks)[name]


@pytest.mark.parametrize(
    ("script", "flags"), [("dqn_gpu", "--exploration-hold 1 --n-step 1"), ("pqn_gpu", ""), ("sac_discrete_gpu", "")]
)
def test_random_actions_are_uniform_over_the_allowed_ones(script, flags):
    found = set_up_unscaled(script, f"{LOCKS} --num-envs 2000 {flags} {'--buffer-size 4000' * (script != 'pqn_gpu')}")
    closed_over(found["collect"].__wrapped__).get("epsilon", torch.zeros(())).fill_(1)
    found["env"].reset()  # without staggering
    found["collect"](), found["collect"]()
    first, second = (each.bincount(minlength=3) / 2000 for each in stored(found, "action")[:4000].view(2, -1))
    assert first[0] == second[2] == 0 and [first[1], second[1]] == pytest.approx([0.5, 0.5], abs=0.04)


@pytest.mark.parametrize("flags", ["--no-dueling", "--no-dueling --no-double"])
@pytest.mark.parametrize(("dead_end", "best"), [(False, 1), (True, 9)])
def test_dqn_targets_take_the_best_action_that_the_final_mask_allows(flags, dead_end, best):
    found = set_up_unscaled(
        "dqn_gpu", f"{LOCKS} --env-kwargs dead_end={dead_end} --num-envs 1 --gamma 0.5 --n-step 2 {flags}"
    )
    for network in (found["policy"].network, found["target_network"]):
        always(network, 1.0, 4.0, 9.0)
    found["collect"](), found["collect"]()
    found["replay"]._draw = lambda count, end: torch.zeros(count, dtype=torch.int64)
    assert found["update"]()["losses/td_loss"] == pytest.approx((9 - (1.5 + 0.25 * best)) ** 2)


def test_a_masked_advantage_changes_no_duelling_value():
    policy, mask = set_up_unscaled("dqn_gpu", LOCKS)["policy"], torch.tensor([[True, True, False]])
    assert policy.action_values(torch.tensor([[10.0, 1, 3, 50]]), mask).tolist() == [[9, 11, -math.inf]]


@pytest.mark.parametrize(("dead_end", "best"), [(False, 1), (True, 9)])
def test_pqn_targets_take_the_best_action_that_the_final_mask_allows(dead_end, best):
    flags = "--num-envs 1 --num-steps 2 --gamma 0.5 --q-lambda 0"
    found = set_up_unscaled("pqn_gpu", f"{LOCKS} --env-kwargs dead_end={dead_end} {flags}")
    always(found["policy"].network, 1.0, 4.0, 9.0)
    found["env"].reset()  # without staggering
    found["collect"](), found["collect"](), found["prepare"]()
    assert closed_over(found["update"])["targets"].flatten().tolist() == [1 + 0.5 * 4, 1 + 0.5 * best]


def test_discrete_sac_counts_values_and_entropy_of_allowed_actions_only():
    found = set_up_unscaled("sac_discrete_gpu", f"{LOCKS} --alpha 2 --gamma 0.5 --target-entropy-scale 0.9")
    always(found["policy"].actor, 0.0, 0.0, 0.0)
    always(found["critics"], *[50.0, 3.0, 3.0] * 2)
    always(found["target_critics"], *[2.0, 4.0, 90.0] * 2)
    found["collect"]()
    logged, entropy = found["update"](), math.log(2)
    assert logged["losses/qf_loss"].tolist() == pytest.approx([(3 - (1 + 0.5 * (3 + 2 * entropy))) ** 2] * 2, abs=1e-5)
    assert logged["losses/actor_loss"] == pytest.approx(-3 - 2 * entropy)
    assert found["log_alpha"] < math.log(2)  # the entropy is over 0.9 log 2, though under 0.9 log 3


@pytest.mark.slow
@SCRIPTS
def test_the_exported_policy_takes_the_mask(script):
    assert train(script, f"{LOCKS} --env-kwargs dead_end=True --total-timesteps 80 --run-dir run")["eval_return"] == 2
    policy = torch.export.load("run/policy.pt2").module()
    assert policy(torch.zeros(3, 1), torch.eye(3).bool()).tolist() == [-1, 0, 1]
