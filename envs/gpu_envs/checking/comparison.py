"""Step a batched port beside the simulator that it was ported from."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ..adapters.host.env import HostEnv
from ..errors import EnvError
from ..interface import BatchedEnv
from .checks import COPIES, Fault, Make, opened, random_actions

STARTS = 512
# Two samples of that size from one distribution differ by this much with a probability of about 1e-7.
LARGEST_GAP = 0.18


def compare(make_port: Make, make_original: Make, steps: int, tolerance: float) -> str:
    """Raises a `Fault` at the first difference. With `state_from`, each step starts from the original's state."""
    with opened(make_port) as port, opened(make_original) as original:
        if not isinstance(port, BatchedEnv) or not isinstance(original, HostEnv):
            raise EnvError("--against compares a BatchedEnv, given first, with a Gymnasium or PettingZoo simulator.")
        require_same_spaces(port, original)
        obs, latest = original.reset(seed=1)
        actions = random_actions(original, 0, latest)
        port.reset(seed=1)
        episodes = 0
        for step in range(steps):
            copied = port._copy_from(list(original.simulators.originals()))
            if where := difference(port._see(port.state)["obs"], obs, tolerance):
                remedy = "Correct observe() or state_from()." if copied else ADD_HOOK
                raise Fault(f"Before step {step + 1}, the observation{where}. {remedy}")
            before, action = obs, next(actions)
            obs, *theirs, their_info = original.step(action)
            latest |= their_info
            _, *ours, our_info = port.step(action)
            if port._original_terminates_at_limit:
                ours[1:] = ours[1] | ours[2], torch.zeros_like(ours[2])
            names = ("the next observation", "the reward", "terminated", "truncated")
            results = zip(names, (our_info["final_obs"], *ours), (their_info["final_obs"], *theirs), strict=True)
            for name, our_value, their_value in results:
                if where := difference(our_value, their_value, tolerance):
                    raise Fault(
                        f"At step {step + 1}, {name}{where}.\n  From the observation {before[where.row].numpy()} "
                        f"and the action {action[where.row].numpy()}.\n  "
                        + ("Correct max_episode_steps." if name == "truncated" else CORRECT_TRANSITION)
                    )
            episodes += int((theirs[1] | theirs[2]).sum())
    require_same_starts(make_port, make_original, tolerance)
    return (
        f"{steps * COPIES:,} steps and {episodes:,} episode ends agree within {tolerance:g}, and episodes start alike"
    )


ADD_HOOK = "If episodes start at random, give the port a state_from(original), so that both start from one state."
CORRECT_TRANSITION = "Correct transition(). If steps are random, compare with the noise turned off by --env-kwargs."


class Difference:
    def __init__(self, index: list[int], ours: Any, theirs: Any) -> None:
        self.row, self.entry, self.ours, self.theirs = index[0], index[1:], ours, theirs

    def __str__(self) -> str:
        entry = f" at {self.entry}" if self.entry else ""
        return f"{entry} is {self.ours} in the port and {self.theirs} in the original"


def difference(ours: Tensor, theirs: Tensor, tolerance: float) -> Difference | None:
    apart = ~torch.isclose(ours.double(), theirs.double(), rtol=tolerance, atol=tolerance)
    if not apart.any():
        return None
    index = apart.nonzero()[0].tolist()
    return Difference(index, ours.numpy()[tuple(index)], theirs.numpy()[tuple(index)])


def require_same_spaces(port: BatchedEnv, original: HostEnv) -> None:
    if original.max_episode_steps not in (None, port.max_episode_steps):
        limits = f"{port.max_episode_steps} steps in the port and {original.max_episode_steps} in the original"
        raise Fault(f"The time limit is {limits}. Correct max_episode_steps.")
    ours, theirs = port.single_observation_space, original.single_observation_space
    if ours.shape != theirs.shape:
        raise Fault(f"Observations have the shape {ours.shape} in the port and {theirs.shape} in the original.")
    ours, theirs = port.single_action_space, original.single_action_space
    if isinstance(ours, spaces.Box) and isinstance(theirs, spaces.Box) and ours.shape == theirs.shape:
        real = theirs.low != theirs.high  # padding has no bounds to match
        alike = np.allclose(ours.low[real], theirs.low[real]) and np.allclose(ours.high[real], theirs.high[real])
    else:
        alike = ours == theirs
    if not alike:
        raise Fault(f"The action space is {ours} in the port and {theirs} in the original.")


def require_same_starts(make_port: Make, make_original: Make, tolerance: float) -> None:
    """A Kolmogorov-Smirnov test of each entry of the first observation, which copied states would hide."""
    with opened(make_port, STARTS) as port, opened(make_original, 1) as original:
        ours = port.reset(seed=1)[0].reshape(STARTS, -1).double().T.sort().values.contiguous()
        samples = [original.reset(seed=seed)[0].flatten() for seed in range(STARTS)]
    theirs = torch.stack(samples, dim=1).double().sort().values
    for a, b in ((ours, theirs), (theirs, ours)):
        below = torch.searchsorted(b, a + tolerance * (1 + a.abs()), right=True)
        gaps = (torch.arange(1, STARTS + 1) - below).amax(1) / STARTS
        if gaps[entry := int(gaps.argmax())] > LARGEST_GAP:
            port_has, original_has = (f"{x[entry].mean():.3g} ± {x[entry].std():.3g}" for x in (ours, theirs))
            raise Fault(
                f"Entry {entry} of the first observation is {port_has} in the port and {original_has} in the original "
                "(mean ± deviation), and not from one distribution. Correct initial_state()."
            )
