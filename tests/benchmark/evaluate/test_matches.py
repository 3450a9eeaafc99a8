"""`gatherrl eval --against`, and policies in teams of another size."""

import json
from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from support import train

import gpu_envs
from gpu_benchmark.commands.evaluate import tasks
from gpu_benchmark.commands.evaluate.command import evaluate
from gpu_benchmark.commands.evaluate.repeats import Repeats
from gpu_benchmark.commands.evaluate.tasks import Policies, Task
from gpu_benchmark.commands.trained import load_program
from gpu_buffers.run import RunError
from gpu_envs.opponents.seats import Match


class Duel(gpu_envs.BatchedEnv):
    """Each agent is paid its own action."""

    def __init__(self, num_envs, device):
        agents = gpu_envs.Agents(("a", "b", "c"), ("red", "blue", "red"), (1,) * 3, (1,) * 3)
        super().__init__(num_envs, device, spaces.Box(0, 1, (3, 1)), spaces.Box(-9, 9, (3, 1)), 2, agents)

    def initial_state(self):
        return {"obs": torch.ones(self.num_envs, 3, 1)}

    def transition(self, state, action):
        return state, action[..., 0], torch.zeros(self.num_envs, dtype=torch.bool)

    def observe(self, state):
        return state["obs"]


DUEL = f"{__file__}:Duel"


def scores(capsys, *args, **kwargs):
    capsys.readouterr()
    evaluate(*args, json=True, **kwargs)
    return json.loads(capsys.readouterr().out)


def test_each_team_is_played_by_its_own_side(capsys):
    for name in ("a", "b"):
        train("maddpg_gpu", f"--env-id {DUEL} --seed {ord(name)} --total-timesteps 16 --run-dir {name}")
    a, b = (2 * load_program(Path(name)).module()(torch.ones(1, 3, 1))[0, :, 0] for name in "ab")
    red, blue = scores(capsys, "a", against="b")
    assert (red["team"], blue["team"], red["against"]) == ("red", "blue", "b") and not Path("a/evaluations").exists()
    for record, reds, blues in ((red, a, b), (blue, b, a)):
        returns = [record["scores"][f"episodic_return/{team}"] for team in ("red", "blue")]
        assert returns == pytest.approx([reds[::2].mean().item(), blues[1].item()], abs=1e-5)

    (record,) = scores(capsys, "a", against="random", team="blue", episodes=2000)
    assert record["scores"]["episodic_return/blue"] == pytest.approx(a[1].item(), abs=1e-5)
    assert abs(record["scores"]["episodic_return/red"]) < 0.5
    evaluate("a", against="random")
    assert "a as blue, against random" in capsys.readouterr().out

    train("mappo_gpu", "--env-id simple_tag --total-timesteps 40 --run-dir tag")
    for kwargs, cause in [
        ({"against": "tag"}, "was trained for observations of"),
        ({"against": "b", "team": "read"}, "Did you mean red"),
        ({"team": "red"}, "add that flag"),
        ({"against": "b", "video": Path("x.gif")}, "as one --team"),
    ]:
        with pytest.raises((RunError, gpu_envs.EnvError), match=cause):
            evaluate("a", **kwargs)
    with pytest.raises(RunError, match="needs opposing teams, and simple_spread has one team"):
        evaluate("random", env_id="simple_spread", against="random")


def test_each_side_keeps_its_own_memory():
    class Counter:
        def __init__(self, stride, size):
            self.stride, self.extra_inputs = stride, {"hidden": torch.zeros(3, size)}

        def __call__(self, obs, hidden):
            return hidden[..., :1] + self.stride, hidden + self.stride

    match = Match(Counter(1, 2), Counter(3, 5), game := gpu_envs.make(DUEL), game.agents.names[1:2])
    assert gpu_envs.evaluate(match, DUEL, 2).returns.tolist() == [[9, 3, 9]] * 2


@pytest.mark.slow
def test_a_swarm_plays_and_starts_a_team_of_another_size(capsys):
    train("maddpg_swarm_gpu", "--env-kwargs N=4 --run-dir small")
    small = load_program(Path("small")).module()

    def in_fours(obs):
        return small(obs.reshape(-1, 4, 34)).reshape(len(obs), 12, 5)

    kwargs = {"N": 12, "continuous_actions": True, "num_agent_neighbors": 5, "num_landmark_neighbors": 5}
    wanted = gpu_envs.evaluate(in_fours, "simple_spread", 4, env_kwargs=kwargs).summary()["episodic_return"]
    (record,) = scores(capsys, "small", env_kwargs=("N=12",))
    assert record["scores"]["episodic_return"] == pytest.approx(wanted, rel=0.02)

    flags = "--env-kwargs N=12 --init-from small --learning-rate 0 --total-timesteps 40 --run-dir large"
    train("maddpg_swarm_gpu", flags)
    assert "policy, critic, target_policy, target_critic" in capsys.readouterr().err
    old, new = (torch.load(f"{name}/checkpoint.pt")["state"]["critic"] for name in ("small", "large"))
    assert (
        torch.equal(old["of_own.weight"], new["of_own.weight"])
        and new["shares"].tolist() == [[pytest.approx(1 / 12)]] * 12
    )


def test_teams_that_swap_a_member_are_told_their_new_kinds():
    train("maddpg_swarm_gpu", "--env-id simple_tag --env-kwargs num_good=2 num_adversaries=2 --run-dir run")
    policies = Policies("run", False, "last")
    kwargs = policies.config["env_kwargs"] | {"num_good": 1, "num_adversaries": 3}
    obs = torch.randn(1, 1, policies.interface["agents"]["obs_sizes"][0]).expand(1, 4, -1)
    old, new = policies.exported(obs), policies.fitting(Task("simple_tag", kwargs, 1))(obs)
    torch.testing.assert_close(new, old[:, [0, 0, 0, 3]])
    assert not torch.allclose(new, old)


@pytest.mark.parametrize("script", ["maddpg_gpu", "qmix_gpu"])
def test_agents_with_weights_of_their_own_take_no_other_size(script):
    sight = "--env-kwargs num_agent_neighbors=2 num_landmark_neighbors=2"
    train(script, f"{sight} --total-timesteps 40 --run-dir run")
    with pytest.raises(RunError, match="takes another team size"):
        evaluate("run", env_kwargs=("N=5",))
    with pytest.raises(RunError, match="takes another team size"):
        train(script, f"{sight} N=5 --init-from run")


@pytest.mark.parametrize("against", ["b", "random"])
def test_a_long_evaluation_is_compiled_and_scores_the_same(against, monkeypatch, capsys):
    for name in ("a", "b"):
        train("maddpg_gpu", f"--env-id {DUEL} --seed {ord(name)} --total-timesteps 16 --run-dir {name}")
    (eager,), closures, compiled = scores(capsys, "a", against=against, team="red"), [], tasks.compiled
    monkeypatch.setattr(tasks, "STEPS_THAT_REPAY_COMPILING", 0)
    monkeypatch.setattr(tasks, "compiled", lambda step: closures.append(compiled(step)) or closures[-1])
    monkeypatch.setattr(Repeats, "has_enough", property(lambda self: True, lambda self, value: None))
    (fast,) = scores(capsys, "a", against=against, team="red")
    assert fast["scores"] == pytest.approx(eager["scores"], abs=1e-5) and bool(closures[0].guards) == (against == "b")
