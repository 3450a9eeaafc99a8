"""Workers that train MADDPG on simple_spread with the original's settings.

A round is one step of 100 environments, then one update of every agent. Each worker makes one run, and its repeats
are that run's last intervals of `rounds` rounds.
"""

import math
import os
import tempfile
import time
from collections.abc import Callable

from .sampling import BATCH_SIZE
from .script import time_script
from .stepping import EPISODE_STEPS
from .timing import Trial, from_progress

ROUND_STEPS = 100
BUFFER_SIZE = 30_000
FILL_ROUNDS = math.ceil(BATCH_SIZE / ROUND_STEPS)
WARM_UP_ROUNDS = 10


def total_rounds(rounds: int, repeats: int) -> int:
    """The length of a run whose last `repeats` intervals come after the buffer holds a batch and the code is warm."""
    return rounds * (math.ceil((FILL_ROUNDS + WARM_UP_ROUNDS) / rounds) + repeats)


def script_flags(agents: int, rounds: int, repeats: int, device: str, execution: str) -> list[str]:
    """The flags of `maddpg_gpu.py` for one measurement."""
    return (
        f"--preset original --env-kwargs N={agents} --total-timesteps {total_rounds(rounds, repeats) * ROUND_STEPS} "
        f"--learning-starts {FILL_ROUNDS * ROUND_STEPS} --buffer-size {BUFFER_SIZE} "
        f"--log-interval {rounds * ROUND_STEPS} --eval-interval 0 --eval-episodes 2 --checkpoint-seconds 0 "
        f"--execution {execution} --precision fp32 --device {device}"
    ).split()


def ours(agents: int, rounds: int, repeats: int, device: str, execution: str) -> Trial:
    flags = script_flags(agents, rounds, repeats, device, execution)
    return time_script("maddpg_gpu", flags, ROUND_STEPS, repeats, device, execution)


class _NoLogger:
    """Stands in for BenchMARL's logger, which computes statistics every round even with no destination."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


def benchmarl(agents: int, rounds: int, repeats: int) -> Trial:
    """BenchMARL's MADDPG on VMAS with no shared parameters, logging, evaluation or checkpoints."""
    started = time.perf_counter()
    os.environ["TQDM_DISABLE"] = "1"
    from benchmarl.algorithms import MaddpgConfig
    from benchmarl.environments import VmasTask
    from benchmarl.experiment import Callback, Experiment, ExperimentConfig
    from benchmarl.models import MlpConfig
    from torch import nn

    clock: list[float] = []

    class Stopwatch(Callback):
        def on_train_end(self, training_td: object, group: str) -> None:
            clock.append(time.perf_counter())

    task = VmasTask.SIMPLE_SPREAD.get_from_yaml()
    task.config.update(n_agents=agents, max_steps=EPISODE_STEPS)
    algorithm = MaddpgConfig.get_from_yaml()
    algorithm.share_param_critic = False
    network = MlpConfig(num_cells=[64, 64], layer_class=nn.Linear, activation_class=nn.ReLU)
    config = ExperimentConfig.get_from_yaml()
    vars(config).update(
        share_policy_params=False,
        lr=0.01,
        adam_extra_kwargs={"fused": True},
        gamma=0.95,
        polyak_tau=0.01,
        clip_grad_val=0.5,
        # Unlike ours it updates from the first round, so it needs no rounds to fill the buffer.
        max_n_iters=WARM_UP_ROUNDS + rounds * repeats,
        max_n_frames=None,
        off_policy_collected_frames_per_batch=ROUND_STEPS,
        off_policy_n_envs_per_worker=ROUND_STEPS,
        off_policy_n_optimizer_steps=1,
        off_policy_train_batch_size=BATCH_SIZE,
        off_policy_memory_size=BUFFER_SIZE,
        evaluation=False,
        render=False,
        loggers=[],
        create_json=False,
    )
    with tempfile.TemporaryDirectory() as config.save_folder:
        experiment = Experiment(task, algorithm, network, seed=1, config=config)
        # The constructor pickles its callbacks, which a local class does not survive.
        experiment.callbacks.append(Stopwatch())
        experiment.logger = _NoLogger()
        experiment.run()
    return from_progress(list(enumerate(clock))[WARM_UP_ROUNDS - 1 :: rounds], repeats, clock[0] - started)
