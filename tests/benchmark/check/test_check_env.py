"""`gatherrl check-env` on the template, with one fault put in at a time, and the docs page that leads to it."""

import os
import re
import sys
from pathlib import Path

import pytest
from support import ROOT, shell

from gpu_benchmark.cli import main as gatherrl

PAGE = ROOT / "docs" / "your-simulator.md"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE.read_text(), re.DOTALL)


def write_the_pages_files():
    for code in blocks("python"):
        if name := re.match(r"# (\w+\.py)\n", code):
            Path(name[1]).write_text(code)


def edit(file, *pairs):
    text = Path(file).read_text()
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path(file).write_text(text)


def finding(*argv):
    with pytest.raises(SystemExit) as stopped:
        gatherrl(["check-env", *argv, "--steps", "40"])
    return str(stopped.value)


@pytest.mark.parametrize("env_id", ["my_sim.py:MySim", "simple_tag", "gym:FrozenLake-v1", "envpool:Pendulum-v1"])
def test_sound_environments_pass(env_id, capsys):
    gatherrl(["copy", "env"])
    gatherrl(["check-env", env_id, "--steps", "60"])
    output = capsys.readouterr().out
    assert "Found no fault" in output and "not checked" not in output


REWARD, OBSERVE = "reward = -position.abs()", 'return torch.stack([state["position"], state["velocity"]], dim=1)'
START, SET_UP = "torch.rand(self.num_envs, device=self.device)", "self.damping = damping"


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (
            (REWARD, "reward = -position.abs()[:, None]"),
            r"shapes: .*reward of shape \(7,\), not float32 of shape \(7, 1\)",
        ),
        (
            (
                'return {"position": position, "velocity": velocity}, reward, terminated',
                'return {"position": position, "velocity": velocity}, reward, 1.0 * terminated',
            ),
            "shapes: .*as bool",
        ),
        (("torch.zeros_like(position)", "torch.zeros_like(position).long()"), r"shapes: .*state\['velocity'\] float32"),
        (("torch.zeros_like(position)", "torch.zeros(3)"), "shapes: .*a row for each"),
        ((OBSERVE, OBSERVE + ".double()"), "shapes: .*obs is float64"),
        ((OBSERVE, OBSERVE + ".squeeze()"), r"shapes: .*shape \(2,\).*\(1, 2\)"),
        (("-math.inf, math.inf", "-1, 1"), r"bounds: .*obs\[0\] is .*-1 to 1"),
        ((REWARD, "reward = position.log()"), "bounds: .*reward is not finite"),
        ((".clamp(-1, 1)", ".mul_(0.5)"), "changed the action"),
        (
            (SET_UP, SET_UP + "; self.out = torch.zeros(num_envs)", REWARD, "reward = self.out.copy_(position)"),
            "aliasing: .*overwrote reward",
        ),
        ((OBSERVE, OBSERVE.replace('"position"]', '"position"].mul_(0.5)')), r"aliasing: .*observe\(\) changed"),
        ((START, "torch.tensor(__import__('numpy').random.rand(self.num_envs)).float()"), "seeding: .*torch's default"),
        ((START, "torch.rand(1).repeat(self.num_envs)"), "seeding: .*same random draw"),
        ((REWARD, "reward = torch.randn(()) - position"), "seeding: .*One random draw for the reward"),
        (
            (SET_UP, SET_UP + "; self.time = 0", REWARD, "self.time += 1; reward = self.time * position"),
            "seeding: .*second reset",
        ),
        ((REWARD, "reward = position - position.mean()"), "isolation: .*reward"),
        ((OBSERVE, OBSERVE + " + torch.rand(self.num_envs, 2)"), "final observations: .*noise"),
        ((REWARD, "reward = position + 0 * position[position > 0].sum()"), r"(?s)capture: .*my_sim.py:\d+: reward"),
        ((START, "torch.rand(self.num_envs)"), "capture: .*CPU"),
        (
            (REWARD, "reward = position if position.max() < 99 else -position"),
            "capture: .*reads a tensor's value in Python",
        ),
    ],
)
def test_each_fault_is_named(edits, message):
    gatherrl(["copy", "env"])
    edit("my_sim.py", *edits)
    assert re.search(message, finding("my_sim.py:MySim"))


def test_a_step_that_loses_the_final_observation():
    gatherrl(["copy", "env"])
    with Path("my_sim.py").open("a") as file:
        file.write("\n    def step(self, action):\n        *rest, _ = super().step(action)\n")
        file.write("        return *rest, {'final_obs': rest[0]}\n")
    assert "keep the one from before the reset" in finding("my_sim.py:MySim")


def test_gymnasium_instances_that_share_their_state():
    write_the_pages_files()
    edit("tank.py", "self.level =", "Tank.level =", "self.level +=", "Tank.level +=")
    assert "Copies of Tank share state" in finding("tank.py:Tank", "--env-kwargs", "worker_processes=0")


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (
            ("0.1 * (inflow", "0.11 * (inflow"),
            r"(?s)At step 1, the next observation at \[0\] is .* in the port.*action",
        ),
        (("-(level - 1).abs()", "-(level - 1).square()"), "At step 1, the reward is"),
        (("reward, overflows\n", "reward, level > 1.5\n"), "terminated is True in the port and False in the original"),
        (("max_episode_steps=50", "max_episode_steps=30"), "truncated is True.*"),
        (("0.2 + 1.4 *", "0.2 + 0.7 *"), "Correct initial_state"),
        (("def state_from", "def unused"), "give the port a state_from"),
        (("Box(0, 1, (1,))", "Box(0, 0.9, (1,))"), "The action space is"),
    ],
)
def test_the_first_difference_from_the_original_is_reported(edits, message):
    write_the_pages_files()
    edit("tanks.py", *edits)
    assert re.search(message, finding("tanks.py:Tanks", "--against", "tank.py:Tank"))


@pytest.mark.slow
def test_the_page_leads_from_a_simulator_to_a_trained_policy():
    write_the_pages_files()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for commands in blocks("bash"):
        done = shell(["bash", "-e", "-c", commands], env={**os.environ, "PATH": path})
        assert done.returncode == 0, done.stderr
    (use,) = [code for code in blocks("python") if not code.startswith("#")]
    done = shell([sys.executable, "-c", use])
    assert float(done.stdout.strip("[]\n")) == pytest.approx(1, abs=0.05)
