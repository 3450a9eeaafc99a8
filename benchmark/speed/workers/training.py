"""Workers that train MADDPG on simple_spread with the original's settings.

A round is one step of 100 environments, then one update of every agent. Each worker makes one run, and a repeat is
`rounds` of its rounds.
"""

import math
import os
import tempfile
import threading
from collections.abc import Callable

from .sampling import BATCH_SIZE, transition_bytes
from .script import time_script, timing_flags
from .stepping import EPISODE_STEPS
from .timing import Trial, seconds_of

ROUND_STEPS = 100
MOST_BUFFER_BYTES = 16 * 10**9
FILL_ROUNDS = math.ceil(BATCH_SIZE / ROUND_STEPS)
WARM_UP_ROUNDS = 10


def buffer_size(agents: int) -> int:
    """The script's default, up to 24 agents. A small buffer would hide any cost that grows with it."""
    return min(10**6, MOST_BUFFER_BYTES // transition_bytes(agents))


def script_flags(agents: int, rounds: int, device: str, execution: str) -> list[str]:
    """The flags of `maddpg_gpu.py` for one measurement."""
    return (
        f"--preset original --env-kwargs N={agents} "
        f"--learning-starts {FILL_ROUNDS * ROUND_STEPS} --buffer-size {buffer_size(agents)} "
        f"{timing_flags(rounds * ROUND_STEPS, device, execution)}"
    ).split()


def ours(agents: int, rounds: int, device: str, execution: str) -> Trial:
    flags = script_flags(agents, rounds, device, execution)
    return time_script("maddpg_gpu", flags, ROUND_STEPS, device, execution)


class _NoLogger:
    """Stands in for BenchMARL's logger, which computes statistics every round even with no destination."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


def benchmarl(agents: int, rounds: int) -> Trial:
    """BenchMARL's MADDPG on VMAS with no shared parameters, logging, evaluation or checkpoints."""
    os.environ["TQDM_DISABLE"] = "1"
    from benchmarl.algorithms import MaddpgConfig
    from benchmarl.environments import VmasTask
    from benchmarl.experiment import Callback, Experiment, ExperimentConfig
    from benchmarl.models import MlpConfig
    from torch import nn

    may_start, finished = threading.Semaphore(0), threading.Semaphore(0)

    class Turnstile(Callback):
        def on_train_end(self, training_td: object, group: str) -> None:
            finished.release()
            may_start.acquire()

    def play_round() -> None:
        may_start.release()
        while not finished.acquire(timeout=1):
            if not thread.is_alive():
                raise RuntimeError("BenchMARL's run ended")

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
        max_n_iters=10**6,
        max_n_frames=None,
        off_policy_collected_frames_per_batch=ROUND_STEPS,
        off_policy_n_envs_per_worker=ROUND_STEPS,
        off_policy_n_optimizer_steps=1,
        off_policy_train_batch_size=BATCH_SIZE,
        off_policy_memory_size=buffer_size(agents),
        evaluation=False,
        render=False,
        loggers=[],
        create_json=False,
    )
    config.save_folder = tempfile.mkdtemp()  # in the command's scratch folder
    experiment = Experiment(task, algorithm, network, seed=1, config=config)
    # The constructor pickles its callbacks, which a local class does not survive.
    experiment.callbacks.append(Turnstile())
    experiment.logger = _NoLogger()
    thread = threading.Thread(target=experiment.run, daemon=True)
    thread.start()
    finished.acquire()
    seconds_of(play_round, WARM_UP_ROUNDS)
    return Trial(lambda: seconds_of(play_round, math.ceil(rounds / 4)))  # about as long as one of ours
