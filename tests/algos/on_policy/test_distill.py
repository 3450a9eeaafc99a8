"""The student, its teachers, and the mixture of their tasks."""

import math
from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from support import read_json, train

import gpu_envs
from gpu_algos import distill_gpu as distill
from gpu_algos.parts import Teacher
from gpu_algos.stored.policy import stored_policy
from gpu_benchmark.cli import main as gatherrl
from gpu_buffers.run import RunError
from gpu_buffers.run.networks import Categorical, Normal


class Dials(gpu_envs.BatchedEnv):
    """One step, which succeeds if the choice is the hidden `target`. `seen` tells it, and `zone` the task."""

    def __init__(self, num_envs, device, zone=0, choices=2):
        box = spaces.Box(-1, 1, (1,))
        super().__init__(
            num_envs, device, spaces.Dict(a_zone=box, privileged=box, seen=box), spaces.Discrete(choices), 1
        )
        self.zone = zone

    def initial_state(self):
        return {"target": torch.randint(2, (self.num_envs,)), "won": torch.zeros(self.num_envs, dtype=torch.bool)}

    def transition(self, state, action):
        won = action == state["target"]
        return state | {"won": won}, won.float(), won | True

    def observe(self, state):
        target = state["target"][:, None].float()
        return {"a_zone": 0 * target + self.zone, "privileged": target, "seen": (target - self.zone).abs()}

    def scores(self, state):
        return {"success": state["won"]}


DIALS = f"{__file__}:Dials"
QUICK = "--learning-rate 0.02 --total-timesteps 2000 --eval-episodes 100"


def test_the_reverse_divergence_by_hand():
    student, teacher = (Categorical(torch.tensor([[each]]).log()) for each in ([0.5, 0.5], [0.9, 0.1]))
    assert distill.reverse_kl(student, distill.parameters(teacher)).item() == pytest.approx(math.log(5 / 3))
    student, teacher = Normal(torch.ones(1, 2), torch.ones(2)), Normal(torch.zeros(1, 2), torch.full((2,), 2.0))
    wanted = 2 * (math.log(2) + 2 / 8 - 0.5)
    assert distill.reverse_kl(student, distill.parameters(teacher)).item() == pytest.approx(wanted)


def test_one_student_learns_from_two_privileged_teachers_what_it_can_see(capsys):
    """The two tasks need opposite choices for the same reading."""
    for zone in (0, 1):
        train("ppo_gpu", f"--env-id {DIALS} --env-kwargs zone={zone} privileged_keys=None {QUICK} --run-dir t{zone}-1")
    result = train("distill_gpu", f"--teachers t0-{{seed}} t1-{{seed}} {QUICK} --run-dir student")
    assert (result["eval_success_task0"], result["eval_success_task1"], result["eval_success"]) == (1, 1, 1)
    policy = torch.export.load("student/policy.pt2").module()
    assert policy(torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])).tolist() == [0, 1, 1, 0]
    assert read_json("student/config.json")["env_kwargs"] == {"tasks": [[DIALS, {"zone": z}] for z in (0, 1)]}
    gatherrl(["eval", "student"])
    assert "success_task1: 1.00" in capsys.readouterr().out

    teacher, env = Teacher("t1-1"), gpu_envs.make(DIALS, 8, zone=1)
    obs, info = env.reset(seed=0)
    teacher.fit(env, DIALS)
    own, whole = stored_policy(Path("t1-1"))[0], gpu_envs.make(DIALS, 8, zone=1, privileged_keys=None).reset(seed=0)[0]
    torch.testing.assert_close(teacher(obs, info["state"]).logits, own.distribution(own.features(whole)).logits)


@pytest.mark.parametrize(("script", "env"), [("dqn_gpu", "CartPole-v1"), ("td3_gpu", "Pendulum-v1")])
def test_a_teacher_without_a_distribution_gets_one_around_its_best_action(script, env, capsys):
    train(script, f"--env-id {env} --env-kwargs max_episode_steps=9 --run-dir teacher")
    teacher, env = Teacher("teacher"), gpu_envs.make(env, 32)
    obs, _ = env.reset()
    teacher.fit(env, "")
    assert "gives only its best action" in capsys.readouterr().err
    torch.testing.assert_close(
        teacher.actions(teacher(obs).mode), torch.export.load("teacher/policy.pt2").module()(obs)
    )


def test_teachers_that_do_not_fit_are_refused_with_both_spaces(without_export):
    for name, flags in (("two", f"--env-id {DIALS}"), ("three", f"--env-id {DIALS} --env-kwargs choices=3")):
        train("ppo_gpu", f"{flags} --total-timesteps 40 --run-dir {name}")
    train("ppo_rnn_gpu", "--total-timesteps 40 --run-dir memory")
    with pytest.raises(gpu_envs.EnvError, match=r"same actions: .* 2 choices .* 3 choices"):
        train("distill_gpu", "--teachers two three")
    for flags, cause in [
        (
            "--teachers two --env-id CartPole-v1",
            r"trained for observations of shape \(2,\), and CartPole-v1 has shape \(4,\)",
        ),
        ("--teachers two --env-kwargs choices=3", r"2 choices .* 3 choices"),
        ("--teachers memory", "has a memory"),
        ("--teachers nowhere", "nowhere"),
    ]:
        with pytest.raises(RunError, match=cause):
            train("distill_gpu", flags)
    with pytest.raises(RunError, match="Give --teachers"):
        distill.main(distill.Args())
    assert not Path("runs").exists()


def test_a_mixture_gives_each_task_its_rows_and_can_be_saved():
    tasks = [("quadrotor", {"mass": 0.5, "max_episode_steps": 2}), ("quadrotor", {"mass": 1.5, "max_episode_steps": 3})]
    env, twin = (gpu_envs.make("mixture", 5, tasks=tasks) for _ in range(2))
    _, info = env.reset(seed=0)
    assert info["state"][:, 0].tolist() == [0.5] * 3 + [1.5] * 2 and env.max_episode_steps == 3
    env.step(torch.zeros(5, 4))
    twin.reset()
    twin.load_state_dict(env.state_dict())
    for each in (env, twin):
        _, _, _, truncated, info = each.step(torch.zeros(5, 4))
        assert truncated.tolist() == [True] * 3 + [False] * 2 and info["score_success_task1"][:3].isnan().all()
    assert env.pop_episode_statistics() == twin.pop_episode_statistics() != {}
    with pytest.raises(gpu_envs.EnvError, match="tasks must list ids"):
        gpu_envs.make("mixture", tasks=["quadrotor"])
