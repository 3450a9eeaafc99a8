"""`gatherrl check` must catch each kind of edit that capture would break."""

import re
from pathlib import Path

import pytest
from support import ROOT, quick_flags

from gpu_benchmark.cli import main

UPDATE = "        batch = replay.sample(batch_size)\n"
COLLECT = "    def collect() -> dict[str, Tensor]:\n"


def check_edited(edits):
    source = (ROOT / "algos" / "maddpg_gpu.py").read_text()
    for old, new in edits.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    Path("mine.py").write_text(source)
    main(["check", "mine.py", *quick_flags("maddpg_gpu")])


@pytest.mark.parametrize(
    "line",
    [
        "batch['reward'].mean().item()",
        "scale = 2 if batch['terminated'].any() else 1",
        "batch['reward'][batch['terminated']]",
        "torch.distributions.Normal(batch['reward'], batch['reward'].exp())",
        "batch['reward'].tolist()",
    ],
)
def test_host_reads_are_named_with_their_line(line):
    with pytest.raises(SystemExit, match=r"update\(\) (reads|makes a tensor whose shape)") as stop:
        check_edited({UPDATE: f"{UPDATE}        {line}\n"})
    assert "mine.py:" in str(stop.value) and line in str(stop.value)


@pytest.mark.parametrize("line", ["batch['reward'] + torch.zeros(3)", "torch.zeros(()).add_(batch['reward'].sum())"])
def test_a_cpu_tensor_that_would_fail_on_a_gpu_is_named(line):
    with pytest.raises(SystemExit, match=rf"(?s)update\(\) would fail on a GPU.*mine.py:\d+: {re.escape(line)}"):
        check_edited({UPDATE: f"{UPDATE}        {line}\n"})


def test_constants_draws_and_torchs_fused_adam_pass(capsys):
    lines = [
        "x = batch['reward'].clone()",
        "x[batch['terminated']] = 0",
        "x[x.argmax(0)] = 0.0",
        "x[:, [0, 2]] + x.new_tensor([1.0, 2.0]) + torch.tensor([1.0, 2.0], device=x.device) + torch.zeros(())",
        "torch.distributions.Normal(x, x.exp(), validate_args=False).sample()",
        "own.zero_grad(), (extra * x).sum().backward(), own.step()",
    ]
    set_up = "    extra = nn.Parameter(signalling.new_ones(3))\n    own = torch.optim.Adam([extra], fused=True)\n\n"
    first = "    @torch.no_grad()\n" + COLLECT
    check_edited({UPDATE: UPDATE + "".join(f"        {line}\n" for line in lines), first: set_up + first})
    assert "No host reads" in (output := capsys.readouterr().out) and "exactly the eager results" in output


def test_a_script_that_is_edited_again_is_quoted_as_it_is_now():
    for line in ("batch['reward'].mean().item()", "batch['reward'].tolist()"):
        with pytest.raises(SystemExit, match=re.escape(line)):
            check_edited({UPDATE: f"{UPDATE}        {line}\n"})


@pytest.mark.parametrize(
    "edits",
    [
        {UPDATE: f"{UPDATE}        args.tau *= 0.9\n"},
        {UPDATE: f"{UPDATE}        batch['reward'] += __import__('random').random()\n"},
        {COLLECT: f"{COLLECT}        nonlocal signalling\n        signalling = signalling + 1\n"},
        {"            run.step += args.num_envs\n": "            run.step += 8; args.exploration_noise *= 0.99\n"},
    ],
    ids=["python-counter", "python-random", "rebinding", "schedule-in-the-driver"],
)
def test_frozen_values_are_found(edits):
    with pytest.raises(SystemExit, match=r"(?s)\(\) (changes|draws|reads) .* Python.*mine\.py:\d+"):
        check_edited(edits)


def test_a_read_in_the_driver_is_allowed_and_nothing_is_written(capsys):
    check_edited({"            run.end_iteration(": "            signalling.item()\n            run.end_iteration("})
    assert "exactly the eager results" in capsys.readouterr().out
    assert [path.name for path in Path().iterdir()] == ["mine.py"]


def test_operations_left_to_torch_are_listed_with_their_line_and_cost(capsys):
    check_edited({UPDATE: f"{UPDATE}        batch['reward'] = batch['reward'].sort(1).values\n"})
    line = 1 + Path("mine.py").read_text().splitlines().index(UPDATE.rstrip()) + 1
    output = capsys.readouterr().out
    assert re.search(r"collect\(\) has .* None is left to torch", output)
    assert re.search(rf"update\(\) has .* Left to torch:\n +\d+% +[\d,]+ µs  1 × sort at mine.py:{line}\n$", output)


def test_the_work_around_an_outside_simulator_is_checked(capsys):
    main(["check", "ppo_gpu", *quick_flags("ppo_gpu", "--env-id gym:CartPole-v1 --total-timesteps 1e6")])
    output = capsys.readouterr().out
    assert "Replaying collect(), prepare(), update() gives exactly" in output and "without its simulator" in output


def test_a_run_too_short_to_judge_does_not_pass():
    with pytest.raises(SystemExit, match="raise --total-timesteps"):
        main(["check", "maddpg_gpu", *quick_flags("maddpg_gpu", "--learning-starts 1e6")])
