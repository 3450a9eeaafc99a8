"""Starting from another run, the policies that a run keeps, and resuming after an edit."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, SCRIPTS, quick_flags, read_json, rows, stop_at, train

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.capture import identical
from gpu_benchmark.commands.scripts import import_script
from gpu_benchmark.loading import load_policy, load_runs
from gpu_buffers.run import Run, RunError, parse_args
from gpu_buffers.run.unsaved import UnsavedWatch

pytestmark = pytest.mark.usefixtures("without_export")

RECORDED = ("ppo_gpu", "mappo_gpu", "pqn_gpu", "sac_gpu")


def state_of(run, file="checkpoint.pt"):
    return torch.load(Path(run, file), weights_only=True)["state"]


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_script_starts_with_its_parents_weights_and_names_nothing_as_unsaved(script, capsys, monkeypatch):
    short = "--total-timesteps 80"
    train(script, f"--run-dir parent --execution {'capture' if script in RECORDED else 'eager'} {short}")
    assert "no checkpoint holds" not in capsys.readouterr().err
    found = {}

    def note(run):
        found.update({name: part.state_dict() for name, part in run._checkpointer.modules.items()})
        run._cleanup.close()
        raise KeyboardInterrupt

    monkeypatch.setattr(Run, "__enter__", note)
    with pytest.raises(KeyboardInterrupt):
        train(script, f"--run-dir child --init-from parent --seed 2 {short}")
    assert all(
        identical(dict(state), dict(state_of("parent")[name])) for name, state in found.items() if name != "bonus"
    )
    assert re.search(r"Loaded from step \d+ of parent: policy.*Fresh: .*optimizer", capsys.readouterr().err)


def test_a_child_needs_its_parent_no_more_and_children_of_one_method_are_one_method():
    for seed in (1, 2, 3):
        train("ppo_gpu", f"--run-dir base/{seed} --seed {seed} --total-timesteps 80 --gamma {0.9 if seed < 3 else 0.5}")
        flags = f"--run-dir runs/{seed} --seed {seed} --init-from base/{{seed}} --env-kwargs sutton_barto_reward=True"
        train("ppo_gpu", flags)
    assert read_json("runs/3/config.json")["origin"]["run_id"] == read_json("base/3/config.json")["run_id"]
    first, second, third = (run["method"] for run in load_runs("runs").runs)
    assert first == second != third and first.startswith("ppo_gpu from ppo_gpu ")
    shutil.rmtree("base")
    before = rows("runs/3", timeless=True)
    for name in ("checkpoint.pt", "result.json"):  # as if killed before its first checkpoint
        Path("runs/3", name).unlink()
    train("ppo_gpu", flags)
    assert rows("runs/3", timeless=True) == before
    train("ppo_gpu", f"{flags} --total-timesteps 800")
    assert read_json("runs/3/config.json")["origin"]["folder"] == "base/3"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id Acrobot-v1", r"observations of shape \(4,\), and Acrobot-v1 has shape \(6,\)"),
        ("--hidden-size 8", r"is \(16, 4\) there and \(8, 4\) here"),
        ("--init-from nowhere", "nowhere is no run folder"),
        ("--run-dir parent --total-timesteps 160", "--init-from: None then, parent now"),
    ],
)
def test_a_parent_that_does_not_fit_is_refused(flags, message):
    train("ppo_gpu", "--run-dir parent --total-timesteps 80")
    with pytest.raises(RunError, match=message):
        train("ppo_gpu", f"--run-dir child --init-from parent {flags}")
    assert not Path("child/config.json").exists()


@pytest.mark.slow
def test_sac_fine_tuned_to_other_gravity_is_good_where_a_fresh_run_is_not():
    train("sac_gpu", "--run-dir earth", quick=False)
    short = "--env-kwargs g=11 --total-timesteps 2000"
    tuned, fresh = (train("sac_gpu", flags, quick=False) for flags in (f"{short} --init-from earth", short))
    assert tuned["eval_return"] > -260 > fresh["eval_return"]


def test_the_best_policy_outlives_a_resume_and_is_scored_on_fresh_episodes(capsys):
    flags = "--run-dir run --eval-interval 80 --keep-checkpoints --learning-rate 0.1"
    stop_at("ppo_gpu", 320, flags)
    train("ppo_gpu", flags)
    scores = {row["step"]: row["eval/episodic_return"] for row in rows("run") if "eval/episodic_return" in row}
    best = max(reversed(scores), key=scores.get)
    assert best != 640 and {int(path.stem) for path in Path("run/policies").iterdir()} == set(scores)
    assert identical(dict(state_of("run", "best.pt")["policy"]), dict(state_of("run", f"policies/{best}.pt")["policy"]))
    policy = load_policy("run", "best")
    assert gpu_envs.evaluate(policy, "CartPole-v1", 4).summary()["episodic_return"] == scores[best]
    fresh = gpu_envs.evaluate(policy, "CartPole-v1", 4, seed=2**31).returns.mean()
    for checkpoint, expected in (("best", fresh), (best, scores[best])):
        capsys.readouterr()
        gatherrl(["eval", "run", "--checkpoint", str(checkpoint)])
        assert fresh != scores[best] and f"return: {expected:.2f}" in capsys.readouterr().out
    gatherrl(["export", "run", "--checkpoint", "best"])
    assert f"policy-best.pt2, from step {best}" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"no policy of step 7\. It has 80, 160"):
        gatherrl(["eval", "run", "--checkpoint", "7"])


def test_each_member_of_a_population_has_its_own_best():
    train("ppo_population_gpu", "--run-dir run --eval-interval 160")
    for member in Path("run/members").iterdir():
        highest = max(row.get("eval/episodic_return", 0) for row in rows(member))
        assert torch.load(member / "best.pt", weights_only=True)["eval_return"] == highest


def edited(named):
    """PPO, with a network that learns beside it, a running average, and a tensor that is only scratch."""
    setting_up = """    extra = nn.Linear(1, 1).to(run.device)
    average, scratch = returns.new_zeros(1), returns.new_zeros(1)
    extra_optimizer = Adam(extra.parameters(), 0.1)

    def learn_more():
        scratch.copy_(torch.rand_like(scratch))
        extra_optimizer.step(extra_optimizer.gradients(extra(scratch).square().sum()))
        average.copy_(0.9 * average + 0.1 * scratch)

"""
    source = (ROOT / "algos" / "ppo_gpu.py").read_text().replace("    run.restore(", f"{setting_up}    run.restore(")
    source = source.replace("    with run:\n", "    more = run.accelerate(learn_more)\n    with run:\n")
    source = source.replace("run.end_iteration(", "more()\n            run.end_iteration(")
    Path("mine.py").write_text(source.replace("policy=policy, ", f"policy=policy, {named}"))
    return import_script(Path("mine.py"))


@pytest.mark.parametrize("execution", ["eager", "capture"])
def test_what_no_checkpoint_holds_is_named_and_can_be_added_later(execution, capsys):
    def run(module, flags):
        module.main(
            parse_args(module.Args, None, quick_flags("ppo_gpu", f"--run-dir run --execution {execution} {flags}"))
        )
        return capsys.readouterr().err

    said = run(edited(""), "--total-timesteps 160")
    assert set(re.findall(r"learn_more.. changes (\w+), which", said)) == {"extra", "extra_optimizer", "average"}
    mended = edited("extra=extra, extra_optimizer=extra_optimizer, average=average, ")
    said = run(mended, "--total-timesteps 320 --allow-changed-code")
    assert "has no extra, extra_optimizer, average: that starts fresh" in said and "changes" not in said
    assert state_of("run")["average"] > 0


@pytest.mark.slow
def test_watching_disturbs_no_closure_of_unusual_operations():
    with torch.inference_mode():
        constant = torch.ones(2)
    sparse, total, traces, said = torch.eye(2).to_sparse(), torch.zeros(2), [], []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, inputs: lambda *x: traces.append(1) or graph(*x))

    def closure():
        chosen = torch.cond(total.sum() > 9, torch.sin, torch.cos, (torch.zeros(2),))
        total.add_(compiled(torch.vmap(torch.neg)(sparse @ chosen)) + constant)

    watched = UnsavedWatch(lambda: [torch.zeros(1)], said.append).wrap(closure, closure)
    for _ in range(3):
        watched()
    assert total.tolist() == [3, 3] and len(traces) >= 2 and len(said) == 1 and "changes total" in said[0]


@pytest.mark.slow
def test_the_check_names_it_too(capsys):
    edited("extra=extra, extra_optimizer=extra_optimizer, ")
    gatherrl(["check", "mine.py", *quick_flags("ppo_gpu")])
    assert re.findall(r"changes (\w+), which no checkpoint", capsys.readouterr().err) == ["average"]
