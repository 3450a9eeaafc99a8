"""Every script on a pretend GPU: each closure is one graph with eager's results, and a run resumes and exports."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from gymnasium import spaces
from pretend_gpu import accumulator, pretend_gpu
from probe import probe_flags
from support import ROOT, SCRIPTS, module_of, quick_flags, read_json, rows, single_run, stop_at, train

import gpu_envs
from gpu_benchmark.commands.capture import identical, replayed
from gpu_benchmark.commands.scripts import import_script
from gpu_buffers.jit import RecordedClosure
from gpu_buffers.run import Run, parse_args
from gpu_envs.checking.checks import random_actions

pytestmark = pytest.mark.usefixtures("probe")
FORMS = {"discrete": {"actions": "discrete"}, "continuous": {"actions": "box"}, "masks": {"masks": True}}


def takes(script, form):
    supports = module_of(script).SUPPORTS
    discrete = supports.actions != (spaces.Box,)
    return {"discrete": discrete, "continuous": spaces.Box in supports.actions, "masks": supports.masks}[form]


def state(folder):
    return torch.load(Path(folder, "checkpoint.pt"))["state"]


@pytest.fixture
def closures(monkeypatch):
    made, init = [], RecordedClosure.__init__
    monkeypatch.setattr(RecordedClosure, "__init__", lambda self, *a, **k: (init(self, *a, **k), made.append(self))[0])
    return made


@pytest.mark.parametrize(("script", "form"), [(x, form) for x in SCRIPTS for form in FORMS if takes(x, form)])
def test_graphs_give_eagers_results_also_after_a_resume(script, form, closures, without_export, capsys):
    flags = f"{probe_flags(script, **FORMS[form])} --total-timesteps 160 --device cuda"
    quick_flags(script, flags)  # which trains any teacher, on the CPU
    with pretend_gpu() as gpu:
        train(script, f"{flags} --run-dir eager")
        stop_at(script, 80, f"{flags} --execution auto --run-dir auto")
        closures.clear()
        train(script, f"{flags} --execution auto --run-dir auto")
    assert read_json("auto/config.json")["resolved"] == {
        "device": "cuda:0",
        "execution": "capture",
        "precision": "fp32",
    }
    assert identical(state("auto"), state("eager")) and rows("auto", True) == rows("eager", True)
    used = [each for each in closures if each.recordings]
    assert used and all(len(each.program.steps) == 1 for each in used)
    assert gpu.replays and not gpu.failures and "slower" not in capsys.readouterr().err


@pytest.mark.parametrize("script", SCRIPTS)
def test_its_default_task_trains_and_exports_a_policy_for_the_cpu(script, capsys):
    flags = "--total-timesteps 80 --device cuda --execution auto --run-dir run"
    quick_flags(script, flags)
    with pretend_gpu() as gpu:
        train(script, flags)
    assert gpu.replays and not gpu.failures and "slower" not in capsys.readouterr().err
    policy = torch.export.load(single_run("run") / "policy.pt2")
    saved = torch.load(single_run("run") / "checkpoint.pt")["state"]["policy"]
    assert all(torch.equal(policy.state_dict[name], value) for name, value in saved.items())
    assert policy.module()(*policy.example_inputs[0]) is not None


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("ppo_gpu", "--env-id gym:Pendulum-v1 --env-kwargs max_episode_steps=20"),
        ("ppo_pixels_gpu", "--env-id envpool:Pong-v5 --env-kwargs max_episode_steps=10"),
        ("maddpg_gpu", "--buffer-on-cpu"),
        ("ppo_gpu", "--precision tf32"),
        ("ppo_gpu", "--env-id leduc_poker --opponent pool"),
        ("dqn_gpu", "--env-id tic_tac_toe --opponent minimax"),
        ("mappo_gpu", "--env-id simple_tag --opponent pool"),
        ("maddpg_gpu", "--env-id simple_tag --opponent scripted --team adversary"),
    ],
)
def test_other_set_ups_give_eagers_results(script, flags, without_export, capsys):
    with pretend_gpu() as gpu:
        for execution in ("eager", "auto"):
            train(script, f"{flags} --total-timesteps 160 --device cuda --execution {execution} --run-dir {execution}")
    assert identical(state("auto"), state("eager"))
    assert gpu.replays and not gpu.failures and "slower" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("env_id", gpu_envs.registry.BUILT_IN)
def test_every_built_in_environments_step_is_one_graph(env_id):
    with pretend_gpu() as gpu:
        env = gpu_envs.make(env_id, 4, "cuda")
        env.reset(seed=1)
        action = next(random_actions(env, 0)).to(env.device)
        step = replayed(lambda: env.step(action), calls=3)
        step()
    assert len(step.program.steps) == 1 and step.recordings == 1 and not gpu.failures


def keeps_autograd_nodes(module, script, flags):
    """Whether anything of the set-up holds on to a weight's AccumulateGrad, which is tied to the default stream."""

    class Looked(Exception):
        pass

    class Looking(Run):
        def __enter__(self):
            networks = self._checkpointer.modules.values()
            weights = [each for network in networks for each in network.parameters() if each.requires_grad]
            [accumulator(each).metadata.update(is_old=True) for each in weights]
            raise Looked(any("is_old" in accumulator(each).metadata for each in weights))

    with mock.patch.object(module, "Run", Looking), pytest.raises(Looked) as looked:
        module.main(parse_args(module.Args, module.PRESETS, quick_flags(script, flags)))
    return looked.value.args[0]


@pytest.mark.parametrize("script", [script for script in SCRIPTS if takes(script, "continuous")])
def test_the_set_up_keeps_no_autograd_node(script):
    assert not keeps_autograd_nodes(module_of(script), script, probe_flags(script, actions="box"))


def test_a_copy_that_keeps_them_as_0_2_did_is_captured_all_the_same(without_export, capsys):
    Path("mine.py").write_text((ROOT / "algos" / "ppo_gpu.py").read_text().replace(".mode.detach()", ".mode"))
    module, flags = import_script(Path("mine.py")), "--env-id Pendulum-v1 --execution auto"
    assert keeps_autograd_nodes(module, "ppo_gpu", flags)
    with pretend_gpu() as gpu:
        module.main(parse_args(module.Args, module.PRESETS, quick_flags("ppo_gpu", f"{flags} --device cuda")))
    assert gpu.captures == 4 and not gpu.failures and "slower" not in capsys.readouterr().err
