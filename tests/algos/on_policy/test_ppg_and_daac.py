import copy
import math

import pytest
import torch
from support import closed_over, rows, set_up, train
from torch import nn

from gpu_algos import ppg_gpu
from gpu_benchmark.commands.capture import identical
from gpu_buffers.run.networks import Categorical

pytestmark = pytest.mark.usefixtures("without_export")
BOTH = pytest.mark.parametrize("script", ["ppg_gpu", "daac_gpu"])


def after_a_rollout(script, flags=""):
    parts = set_up(script, f"--num-minibatches 1 {flags}")
    for step in ["collect"] * 5 + ["prepare"]:
        parts[step]()
    return parts


def moved_by(parts, step):
    networks = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
    networks |= {"body": parts["policy"].body, "head": networks.pop("policy").head}
    before = {name: copy.deepcopy(network.state_dict()) for name, network in networks.items()}
    parts[step]()
    return {name for name, network in networks.items() if not identical(network.state_dict(), before[name])}


def test_ppgs_joint_loss_by_hand():
    old, new = (Categorical(torch.tensor([[[0.0, logit]]])) for logit in (0, math.log(3)))
    loss = ppg_gpu.joint_loss(torch.tensor([1.0]), torch.tensor([4.0]), old, new, clone_coef=2)
    assert loss.item() == pytest.approx(4.5 + 2 * (0.5 * math.log(2) + 0.5 * math.log(2 / 3)))


@pytest.mark.parametrize(("script", "extra"), [("ppg_gpu", set()), ("daac_gpu", {"advantage_head"})])
def test_the_actor_and_the_critic_learn_apart(script, extra):
    parts = after_a_rollout(script)
    assert moved_by(parts, "update") == {"body", "head", *extra}
    assert moved_by(parts, "update_critic") == {"critic"}


def test_ppgs_auxiliary_phase_teaches_the_actors_features_the_values():
    parts = after_a_rollout("ppg_gpu", "--policy-iterations 1 --clone-coef 0")
    assert moved_by(parts, "update_auxiliary") == {"body", "auxiliary_head", "critic"}


def test_ppgs_divergence_holds_the_policy_in_place():
    def drift(clone_coef):
        parts = after_a_rollout("ppg_gpu", f"--policy-iterations 1 --clone-coef {clone_coef} --learning-rate 0.01")
        policy, own = parts["policy"], closed_over(parts["update_auxiliary"])
        policy.head.weight.data.normal_()
        own["old_policy"].load_state_dict(policy.state_dict())
        for _ in range(60):
            parts["update_auxiliary"]()
        inputs = own["history"]["vector"][0]
        old, new = (each.distribution(each.body(inputs)) for each in (own["old_policy"], policy))
        return old.kl_divergence(new).mean().item()

    assert drift(0) > 10 * drift(10)


def test_ppg_has_a_phase_after_every_few_rollouts():
    train("ppg_gpu", "--policy-iterations 3 --total-timesteps 280 --log-interval 40 --run-dir run")
    assert [row["step"] for row in rows("run") if "losses/joint_loss" in row] == [120, 240]


def test_daacs_head_predicts_the_advantage_of_the_action_taken():
    parts = after_a_rollout("daac_gpu", "--no-norm-adv --advantage-coef 0.25 --max-grad-norm 0")
    own, head = closed_over(parts["update"]), parts["advantage_head"]
    nn.init.zeros_(head.weight).data[0, -2:] = torch.tensor([1.0, 3.0])
    own["advantages"].zero_()
    own["rollout"]["action"].fill_(1)
    features = parts["policy"].body(own["rollout"]["vector"].flatten(0, 1)).mean(0)
    logged = parts["update"]()
    assert logged["losses/advantage_loss"].item() == 9
    assert logged["losses/grad_norm"].item() == pytest.approx(
        0.25 * 2 * 3 * (features.square().sum().item() + 2) ** 0.5
    )


@BOTH
@pytest.mark.parametrize(("step", "network"), [("update", "policy"), ("update_critic", "critic")])
def test_an_augmentation_regularises_both_networks(script, step, network):
    def learnt(coefficient):
        parts = after_a_rollout(script, f"--augmentation amplitude --augment-coef {coefficient}")
        parts[step]()
        return parts[network].state_dict()

    assert identical(learnt(0), learnt(0)) and not identical(learnt(0), learnt(100))


@BOTH
def test_it_learns_cartpole(script):
    flags = "--total-timesteps 61440 --eval-episodes 10 --eval-interval 0"
    assert train(script, flags, quick=False)["eval_return"] > 200
