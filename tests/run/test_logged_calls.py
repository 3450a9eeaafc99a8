"""`Run.accelerate_and_log`: every call's outputs reach the metrics, though no Python runs between the calls."""

import math
from dataclasses import dataclass, field

import pytest
import torch
from support import rows

import gpu_envs
from gpu_buffers.run import Run, RunArgs, RunError

pytestmark = pytest.mark.usefixtures("without_export")
MODES = ["eager", "capture", "graph"]


@dataclass
class Args(RunArgs):
    env_id: str = "CartPole-v1"
    env_kwargs: dict = field(default_factory=dict)
    seed: int = 1
    total_timesteps: int = 100
    num_envs: int = 2


def train(outputs, execution):
    """Three rows of two epochs, each of four calls. `outputs` is given the call's number, from 1."""
    run = Run(Args(device="cpu", execution=execution, run_dir="run", log_interval=2, progress=False), __file__)
    env, count = gpu_envs.make("CartPole-v1", 2, run.device), torch.zeros(())
    run.restore(env, env.reset(seed=1)[0], policy=torch.nn.Linear(4, 1))
    epoch = run.accelerate_and_log(lambda: outputs(count.add_(1)), calls=4)
    with run:
        for _ in range(3):
            run.step += 2
            epoch()
            epoch()
            run.end_iteration(None)


@pytest.mark.parametrize("execution", MODES)
def test_a_row_has_the_mean_over_every_call(execution):
    train(lambda n: {"n": n, "spread": n * torch.tensor([1, 5]).double(), "odd": n % 2 == 1, "fixed": 0.5}, execution)
    logged = [[row[name] for name in ("n", "spread", "odd", "fixed")] for row in rows("run")]
    assert logged == [[4.5, 13.5, 0.5, 0.5], [12.5, 37.5, 0.5, 0.5], [20.5, 61.5, 0.5, 0.5]]


@pytest.mark.parametrize("execution", MODES)
def test_the_value_that_diverged_in_the_earliest_call_is_named(execution):
    with pytest.raises(RunError, match=r"cause was the first to be non-finite \(inf\), near step 4"):
        train(lambda n: {"effect": n.where(n < 11, math.nan), "cause": n.where(n < 10, math.inf)}, execution)


def test_names_that_change_are_refused():
    with pytest.raises(RunError, match="the same 1 to 1,024 names"):
        train(lambda n: {"early" if n < 3 else "late": n}, "eager")
