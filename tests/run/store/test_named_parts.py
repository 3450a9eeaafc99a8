"""Whatever a script names in `run.restore` is saved, or refused before any training."""

from pathlib import Path

import pytest
import torch
from support import ROOT, quick_flags

from gpu_benchmark.commands.scripts import import_script
from gpu_buffers.run import RunError, parse_args

pytestmark = pytest.mark.usefixtures("without_export")
RESTORE = "    run.restore(stream, "


def run_with(set_up, named="", flags=""):
    source = (ROOT / "algos" / "ppo_gpu.py").read_text()
    loop = "            prepare_fast()\n"
    source = source.replace(RESTORE, f"    {set_up}\n{RESTORE}{named}")
    Path("mine.py").write_text(source.replace(loop, f"{loop}            globals().get('each_time', list)()\n"))
    module = import_script(Path("mine.py"))
    return module.main(parse_args(module.Args, module.PRESETS, quick_flags("ppo_gpu", f"--run-dir run {flags}")))


def test_lists_and_dicts_of_networks_and_optimisers_are_saved_and_loaded():
    set_up = (
        "heads = [nn.Linear(1, 1), nn.Linear(1, 1)]; own = {'sgd': (torch.optim.SGD(heads[1].parameters(), 1, 0.5),)}; "
        "nn.init.zeros_(heads[1].bias); sgd = own['sgd'][0]; "
        "globals()['each_time'] = lambda: (sgd.zero_grad(), heads[1].bias.sum().backward(), sgd.step())"
    )
    for total in (40, 80):
        run_with(set_up, "heads=heads, own=own, ", f"--total-timesteps {total}")
    assert torch.load("run/checkpoint.pt")["state"]["heads.1"]["bias"] == -1 - 1.5


@pytest.mark.parametrize(
    ("set_up", "message"),
    [
        ("extra = 3", "cannot save extra, which is a int"),
        ("extra = [nn.Tanh(), __import__('numpy').ones(2)]", "cannot save extra.1, which is a ndarray"),
        ("extra = torch.optim.SGD(critic.parameters(), __import__('numpy').float64(1))", "holds a numpy.float64"),
        ("extra = type('Own', (), {'state_dict': dict})()", "give its class load_state_dict"),
    ],
)
def test_what_cannot_be_saved_is_refused_at_the_start(set_up, message):
    with pytest.raises(RunError, match=message):
        run_with(set_up, "extra=extra, ")
    assert not Path("run").exists()


@pytest.mark.parametrize("named", ["", "own=own, schedule=schedule, "])
def test_an_optimiser_or_scheduler_of_torchs_that_is_left_out_is_named(named, capsys):
    set_up = "own = torch.optim.Adam(critic.parameters()); schedule = torch.optim.lr_scheduler.StepLR(own, 9)"
    run_with(set_up, named, "--total-timesteps 40")
    said = capsys.readouterr().err
    assert ("Add own=own to" in said, "Add schedule=schedule to" in said) == (not named, not named)
