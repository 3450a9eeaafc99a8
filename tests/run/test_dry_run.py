"""A command's observer, on today's scripts and on unchanged copies of released ones."""

import runpy
import zipfile
from pathlib import Path

import pytest
import torch
from support import ROOT, quick_flags

from gpu_algos.ppo_gpu import SUPPORTS, Args
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.capture import identical
from gpu_benchmark.commands.observing import Counting, run_under
from gpu_buffers.run import Run, parse_args
from gpu_buffers.run.dry_run import DryRun, Enough


class Whole(Counting, DryRun):
    iterations = 0

    def end_iteration(self):
        self.iterations += 1


@pytest.fixture(params=["today", "0.2"])
def ppo(request):
    if request.param == "today":
        return ROOT / "algos" / "ppo_gpu.py"
    Path("mine.py").write_bytes(zipfile.ZipFile(ROOT / "tests/stored_runs/0_2_ppo_gpu.zip").read("script.py"))
    return Path("mine.py")


def test_a_dry_run_trains_as_a_real_one_and_writes_nothing(ppo, without_export):
    before = set(Path().iterdir())
    dry = run_under(Whole(), ppo, quick_flags("ppo_gpu", "--run-dir run --eval-interval 100"))
    assert set(Path().iterdir()) == before
    assert dry.iterations == 16 and dry.calls == {"collect()": 16, "prepare()": 16, "update()": 32}
    assert "losses/entropy" in (logged := dry.pop_logged()) and "eval/episodic_return" not in logged
    script = runpy.run_path(str(ppo))  # the observer has gone, so this one is real
    script["main"](parse_args(script["Args"], argv=quick_flags("ppo_gpu", "--run-dir run")))
    assert identical(dry.state()["policy"], torch.load("run/checkpoint.pt")["state"]["policy"])


def test_an_observer_can_end_a_script_early_through_its_budget(ppo):
    class Halved(Whole):
        def restored(self):
            self.set_flags(total_timesteps=320)

    assert run_under(Halved(), ppo, quick_flags("ppo_gpu")).run.step == 320


def test_the_commands_take_the_script(ppo, capsys):
    gatherrl(["check", str(ppo), *quick_flags("ppo_gpu", "--total-timesteps 1e5")])
    assert "No host reads" in (output := capsys.readouterr().out) and "exactly the eager results" in output
    Path("sweep.toml").write_text(f"scripts = '{ppo}'\nflags.init-from = 'nowhere'")
    with pytest.raises(SystemExit, match=r"would fail.*nowhere"):
        gatherrl(["sweep", "sweep.toml", "--dry-run"])
    assert not Path("runs").exists()


def test_a_subclass_of_run_is_followed_and_its_environment_closed():
    class Own(Run):
        pass

    class SetUp(DryRun):
        def restored(self):
            raise Enough

    closed = []
    with (observer := SetUp()).observing():
        stream = (run := Own(Args(device="cpu", total_timesteps=100), __file__)).open(SUPPORTS)
        stream.env.close = lambda: closed.append(True)
        run.restore(stream, policy=torch.nn.Linear(4, run.args.hidden_size))
        pytest.fail("the script went on")
    assert observer.run is run and closed == [True] and not list(Path().iterdir())
