"""Workers that train the scripts for many agents on simple_spread."""

from .ppo import UNIT_STEPS
from .script import time_script, timing_flags
from .timing import Trial


def ippo(rollouts: int, device: str, execution: str) -> Trial:
    """With the sizes of JaxMARL's feed-forward IPPO."""
    flags = (
        "--preset short --no-central-critic --num-envs 16 --num-steps 128 --update-epochs 4 --num-minibatches 4 "
        f"--hidden-size 64 {timing_flags(16 * 128 * rollouts, device, execution)}"
    )
    return time_script("mappo_gpu", flags.split(), UNIT_STEPS, device, execution)


def swarm_update(agents: int, device: str) -> Trial:
    """Each step of 64 environments is followed by 64 updates, so that its own time is a few percent at most."""
    flags = f"--env-kwargs N={agents} --num-envs 64 --steps-per-update 1 --learning-starts 0 "
    flags += timing_flags(128, device, "auto")
    return time_script("maddpg_swarm_gpu", flags.split(), 1, device, "auto")
