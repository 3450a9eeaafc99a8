"""Every part on the fast path and in every script that offers it, and the user's own."""

import shlex
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, SCRIPTS, has_flag, quick_flags, read_json, rows, shell, stop_at, those_it_has, train

from gpu_algos.parts import Inputs, find_part
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.capture import call_on_meta, identical
from gpu_benchmark.commands.part_source import PARTS
from gpu_benchmark.commands.sweep.plan import make_plan
from gpu_buffers.run import Adam, RunError, accelerate

PIXELS = "--env-id Pendulum-v1 --env-kwargs pixels=True image_size=16 max_episode_steps=9 --total-timesteps 80"
WITH_ENCODERS = [script for script in SCRIPTS if has_flag(script, "--encoder")]


def exercise(flag, kind, device="cpu"):
    """A closure that uses the part as a script does, on new inputs at each call."""
    torch.manual_seed(0)
    sizes = {"bonus": (Inputs(5), 3, 4, 8), "augmentation": (3,), "encoder": ((6, 16, 16), 2, 8)}
    part = kind(*sizes[flag]).to(device)
    trained = [weights for weights in part.parameters() if weights.requires_grad]
    optimizer = Adam(trained, 1e-3, eps=1e-3) if trained else None

    def use():
        if flag == "bonus":
            step = (
                torch.randn(4, 5, device=device),
                torch.randint(3, (4,), device=device),
                torch.randn(4, 5, device=device),
            )
            with torch.no_grad():
                result = part.reward(*step, torch.rand(4, device=device) < 0.1)
            loss = part.loss(*step)
        else:
            result = part(torch.rand(4, 6, 16, 16, device=device))
            loss = result.square().mean()
        if optimizer:
            optimizer.step(optimizer.gradients(loss))
        return result.detach()

    return use


def results(use):
    return torch.stack([use().clone() for _ in range(24)])


@pytest.mark.parametrize("name", PARTS)
def test_it_is_safe_to_capture(name):
    call_on_meta(exercise(*PARTS[name], "meta"), name)
    wanted = results(exercise(*PARTS[name]))
    assert wanted.abs().sum() > 0
    assert torch.equal(results(accelerate(exercise(*PARTS[name]), "capture", torch.device("cpu"))), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("name", PARTS)
def test_it_runs_as_c(name, capsys):
    wanted = results(exercise(*PARTS[name]))
    fast = results(accelerate(exercise(*PARTS[name]), "graph", torch.device("cpu")))
    torch.testing.assert_close(fast, wanted, rtol=1e-2, atol=1e-4)
    assert not capsys.readouterr().err


def copied(name, capsys):
    gatherrl(["copy", name])
    return shlex.split(capsys.readouterr().out.splitlines()[-1])[-1]


def test_the_copy_of_every_part_stands_alone_and_gives_the_same(capsys):
    for name, (flag, kind) in PARTS.items():
        own = find_part(flag, copied(name, capsys))
        assert not any(base.__module__.startswith("gpu_algos") for base in own.__mro__)
        assert identical(exercise(flag, own)(), exercise(flag, kind)()), name
    checked = shell([sys.executable, "-m", "ruff", "check", "--select", "F", "."])
    assert checked.returncode == 0, checked.stdout


@pytest.mark.slow
@pytest.mark.usefixtures("without_export")
@pytest.mark.parametrize("script", WITH_ENCODERS)
def test_every_script_with_images_uses_each_encoder_and_the_augmentation(script):
    augment = those_it_has(script, "--augment")
    choices = ["nature identity", "nature rotation", "impala identity", "drq identity"]
    for number, choice in enumerate(choices):
        flags = "--encoder {} --augmentation {}".format(*choice.split())
        train(script, f"{PIXELS} {flags} {augment} --run-dir {number}")
    weights = [torch.load(f"{number}/checkpoint.pt", weights_only=True)["state"]["policy"] for number in range(4)]
    assert not any(identical(weights[0], other) for other in weights[1:])
    assert len({len(each) for each in weights}) >= 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("script", ["daac_gpu", "ppg_gpu", "ppo_explore_gpu"])
def test_a_script_for_vectors_is_safe_to_capture_on_images_too(script, capsys):
    flags = f"{PIXELS} --encoder impala --augmentation rotation {those_it_has(script, '--bonus girm')}"
    gatherrl(["check", script, *quick_flags(script, f"{flags} --total-timesteps 1e6")])
    output = capsys.readouterr().out
    assert "No host reads" in output and "exactly the eager results" in output


def test_a_sweep_trains_again_after_a_part_is_edited(capsys):
    setting = f'[settings.mine]\nbonus = "{copied("rnd", capsys)}"'
    Path("sweep.toml").write_text(f'scripts = ["ppo_explore_gpu"]\nseeds = 1\n{setting}')
    folders = []
    for edit in ("", "", "EMBEDDING = 8\n"):
        Path("my_rnd.py").write_text(Path("my_rnd.py").read_text() + edit)
        folders += [job.folder for job in make_plan(Path("sweep.toml"), Path("out")).jobs]
    assert folders[0] == folders[1] != folders[2]


def test_a_users_parts_are_copied_and_watched_and_the_run_opens_without_them(capsys):
    own = " ".join(f"--{PARTS[name][0]} {copied(name, capsys)}" for name in ("ride", "cutout", "impala"))
    flags = f"{PIXELS} {own} --log-interval 40 --run-dir run"
    stop_at("ppo_explore_gpu", 40, flags)
    first = Path("my_ride.py").read_text()
    assert Path("run/bonus_part.py").read_text() == first
    Path("my_ride.py").write_text(first.replace("return (after - before)", "return 0 * (after - before)"))
    with pytest.raises(RunError, match=r"(?s)bonus.*--allow-changed-code"):
        train("ppo_explore_gpu", flags)
    train("ppo_explore_gpu", f"{flags} --allow-changed-code")
    assert rows("run")[-1]["charts/bonus"] == 0 < rows("run")[0]["charts/bonus"]
    assert [(event["changed"], event["step"]) for event in read_json("run/config.json")["history"]] == [("bonus", 40)]
    assert [path.read_text() for path in Path("run").glob("bonus_part.*.py")] == [first]

    obs = torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8)
    wanted = torch.export.load("run/policy.pt2").module()(obs)
    for path in [*Path().glob("my_*.py"), Path("run/policy.pt2")]:
        path.unlink()
    gatherrl(["export", "run"])
    torch.testing.assert_close(torch.export.load("run/policy.pt2").module()(obs), wanted)


WRONG = """
from torch import nn

class NoArguments(nn.Module):
    def forward(self, x):
        return x

class NoLoss(nn.Module):
    def __init__(self, *sizes):
        super().__init__()

    def reward(self, *step):
        return 0

class Halves(NoLoss):
    def forward(self, x):
        return x[..., :8]

class Scribbles(NoLoss):
    def forward(self, x):
        return x.zero_()

class OneForAll(NoLoss):
    def reward(self, obs, *step):
        return obs.mean()[None]

    def loss(self, obs, *step):
        return obs.new_zeros(())
"""


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--bonus rdn", "must be one of rnd, icm.*my_file.py:MyPart"),
        ("--bonus absent.py:Mine", "absent.py, and there is none"),
        ("--bonus wrong.py:NoLos", "no class 'NoLos'.*NoLoss"),
        ("--bonus wrong.py:NoLoss", r"needs a method loss\(\)"),
        ("--bonus wrong.py:OneForAll", r"'bonus'.*\(8,\)"),
        ("--augmentation wrong.py:NoArguments", r"NoArguments\(colours\)"),
        (f"{PIXELS} --encoder nature --augmentation wrong.py:Halves", "must keep the shape"),
        (f"{PIXELS} --encoder wrong.py:Halves", "needs an attribute size"),
        (f"{PIXELS} --encoder nature --augmentation greyscale", "needs colours"),
        ("--augmentation shift", "is for images"),
        ("--encoder impala", "needs an image"),
    ],
)
def test_a_part_that_does_not_fit_is_refused(flags, cause):
    Path("wrong.py").write_text(WRONG)
    with pytest.raises((RunError, ValueError), match=cause):
        train("ppo_explore_gpu", flags)


@pytest.mark.usefixtures("without_export")
def test_an_augmentation_that_writes_into_its_input_leaves_the_real_batch_alone():
    Path("wrong.py").write_text(WRONG)
    for number, part in enumerate(["identity", "wrong.py:Scribbles"]):
        train("ppo_pixels_gpu", f"{PIXELS} --augment --augment-coef 0 --augmentation {part} --run-dir {number}")
    assert rows("0")[-1]["losses/grad_norm"] == rows("1")[-1]["losses/grad_norm"]


def test_the_docs_name_every_part():
    page = (ROOT / "docs" / "parts.md").read_text()
    assert [name for name in PARTS if f"`{name}`" not in page] == []
