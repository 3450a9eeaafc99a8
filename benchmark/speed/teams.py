"""Workers that train the scripts for many agents on simple_spread."""

from .ppo import UNIT_STEPS
from .script import mode_flags, time_script
from .timing import Trial

QUIET = "--eval-interval 0 --eval-episodes 2 --precision fp32"


def ippo(rollouts: int, device: str, execution: str) -> Trial:
    """With the sizes of JaxMARL's feed-forward IPPO."""
    interval = 16 * 128 * rollouts
    flags = (
        "--no-central-critic --num-envs 16 --num-steps 128 --update-epochs 4 --num-minibatches 4 --hidden-size 64 "
        f"--log-interval {interval} {QUIET} "
        f"{mode_flags(execution)} --device {device}"
    )
    return time_script("mappo_gpu", flags.split(), UNIT_STEPS, device, execution)


def swarm_update(agents: int, device: str) -> Trial:
    """Each step of 64 environments is followed by 64 updates, so that its own time is a few percent at most."""
    flags = (
        f"--env-kwargs N={agents} --num-envs 64 --steps-per-update 1 --learning-starts 0 "
        f"--log-interval 128 {QUIET} --device {device}"
    )
    return time_script("maddpg_swarm_gpu", flags.split(), 1, device, "auto")
