from pathlib import Path

import pytest
import torch
from support import closed_over, read_json, rows, set_up, stop_at, train

from gpu_algos import ppo_gpu as single
from gpu_algos import ppo_population_gpu as population
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.capture import identical
from gpu_buffers import RolloutBuffer
from gpu_buffers.run import RunError

SCRIPT = "ppo_population_gpu"


def weights(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)["state"]["policy"]


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_nothing_that_happens_to_other_members_reaches_one(env_id):
    """Their huge steps change their observations, rewards, advantages and gradient norms."""
    for name, rates in (("calm", "1e-3 1e-3 0"), ("wild", "0.5 1e-3 0.5")):
        train(SCRIPT, f"--env-id {env_id} --max-grad-norm 0.01 --learning-rates {rates} --run-dir {name}")
    assert identical(weights("calm/members/1"), weights("wild/members/1"))
    assert rows("calm/members/1", timeless=True) == rows("wild/members/1", timeless=True)
    assert not identical(weights("calm/members/0")["obs_moments.mean"], weights("wild/members/0")["obs_moments.mean"])
    assert not weights("calm/members/2")["actor.4.bias"].any() and weights("calm/members/1")["actor.4.bias"].all()


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_a_members_update_is_ppo_gpus_on_its_own_rollout(env_id):
    flags = f"--env-id {env_id} --num-minibatches 1 --learning-rate 0.01 --ent-coef 0.1 --max-grad-norm 0.05"
    many, one = set_up(SCRIPT, f"{flags} --num-envs 4"), set_up("ppo_gpu", f"{flags} --num-envs 4")
    for _ in range(5):
        many["collect"]()

    def paired():
        for name in ("policy", "critic"):
            stacked = dict(many[name].named_parameters())
            for key, own in one[name].named_parameters():
                yield own.data, stacked[key].data[1].view_as(own)

    for own, members in paired():
        own.copy_(members)
    one["return_moments"].variance.copy_(many["return_moments"].variance[1, 0, 0])
    theirs, ours = (closed_over(found["update"])["rollout"] for found in (many, one))
    for name in ("obs", "action", "log_prob", "reward", "next_obs", "terminated", "done"):
        ours[name].copy_(theirs[name][:, 4:8])
    for found in (many, one):
        found["prepare"]()
        found["logged"] = [found["update"]() for _ in range(3)][-1]
    for name, value in many["logged"].items():
        assert value[1].item() == pytest.approx(one["logged"][name].item(), abs=1e-4)
    for own, members in paired():
        torch.testing.assert_close(own, members, atol=1e-4, rtol=0)


def test_losses_clipping_and_moments_by_hand():
    ratio, advantage = torch.tensor([[1.5, 1.5], [1.0, 0.5]]), torch.tensor([[3.0, 1.0], [500.0, 100.0]])
    assert population.policy_losses(ratio, advantage, 0.2).tolist() == pytest.approx([-2.4, -275])
    clipped, norms = population.clip_per_member([torch.tensor([3.0, 0.3]).view(2, 1, 1), torch.tensor([4.0, 0.4])], 1)
    assert torch.cat([x.flatten() for x in clipped]).tolist() == pytest.approx([0.6, 0.3, 0.8, 0.4])
    assert norms.tolist() == pytest.approx([5, 0.5])
    many, one, x = population.StackedMoments(2, 3), single.RunningMoments(3), torch.randn(4, 2, 3, 5)
    for batch in x:
        many.update(batch)
        one.update(batch[1].T)
    torch.testing.assert_close((many.mean[1, :, 0], many.variance[1, :, 0]), (one.mean, one.variance))


def test_each_group_of_a_rollout_is_dealt_whole_and_in_its_own_order():
    rollout = RolloutBuffer(5, {"number": torch.arange(6)}, num_minibatches=2, groups=3)
    for step in range(5):
        rollout.add(number=100 * (torch.arange(6) // 2) + 2 * step + torch.arange(6) % 2)
    rollout.shuffle()
    dealt = torch.cat([rollout.minibatch()["number"] for _ in range(2)], dim=1) - 100 * torch.arange(3)[:, None]
    assert dealt.sort().values.tolist() == [list(range(10))] * 3 and len(dealt.unique(dim=0)) == 3


@pytest.mark.slow
def test_members_are_runs_that_eval_export_and_report_read(capsys):
    stop_at(SCRIPT, 320, flags := "--num-seeds 4 --learning-rates 1e-2 1e-3 --eval-interval 300 --run-dir run")
    with pytest.raises(SystemExit, match="unfinished"):
        gatherrl(["report", "run"])
    whole = train(SCRIPT, flags)
    members = [f"run/members/{number}" for number in range(4)]
    scores = [read_json(f"{member}/result.json")["eval_return"] for member in members]
    assert whole["eval_return"] == pytest.approx(sum(scores) / 4) and len(set(scores)) > 1
    last = [rows(member)[-1] for member in members]
    assert rows("run")[-1]["losses/values"] == pytest.approx(sum(row["losses/values"] for row in last) / 4, abs=1e-5)
    assert len({row["charts/episodic_return"] for row in last if "charts/episodic_return" in row}) > 1
    for member, score in zip(members, scores, strict=True):
        gatherrl(["eval", member])
        assert f"return: {score:.2f} " in capsys.readouterr().out
    gatherrl(["export", members[2], "--onnx", "policy.onnx"])
    gatherrl(["eval", members[2]])
    assert f"return: {scores[2]:.2f} " in capsys.readouterr().out
    gatherrl(["report", "run"])
    report = capsys.readouterr().out
    assert "Runs used: 4. Left out: 0." in report and f"| {SCRIPT} learning_rate=0.001 | 2 |" in report
    for command in ("eval", "export"):
        with pytest.raises(SystemExit, match="name a member: run/members/0"):
            gatherrl([command, "run"])


def test_bad_rates_are_refused():
    for rates in ("1e-3 1e-2", "nan"):
        with pytest.raises(RunError, match="--learning-rates"):
            train(SCRIPT, f"--learning-rates {rates}")


def test_every_member_learns():
    flags = "--num-seeds 3 --num-envs 32 --num-steps 32 --total-timesteps 30_720 --env-kwargs max_episode_steps=200"
    train(SCRIPT, f"{flags} --eval-episodes 10 --run-dir run", quick=False)
    assert min(read_json(path)["eval_return"] for path in Path("run").glob("members/*/result.json")) > 120
