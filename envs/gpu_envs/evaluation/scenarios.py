"""Whether a simulator moves on to another scenario at each reset, so that new copies would all play its first."""

import copy
from collections import deque
from collections.abc import Iterator

import numpy as np
import torch

from ..adapters.host.copies import copies_in
from ..adapters.host.env import HostEnv
from ..adapters.workers.simulators import WorkerSimulators
from ..interface import Env
from ..interface.own_state import OwnState, packed

TRIAL_STEPS = 8


def moves_on(env: Env, seed: int) -> bool:
    """Two resets with one seed leave any other simulator in one state."""
    inner = getattr(env, "env", env)  # behind action chunks
    if isinstance(inner, HostEnv) and copies_in(inner):
        return state_after_reset(inner, seed) != state_after_reset(inner, seed)
    if isinstance(inner, HostEnv) and isinstance(inner.simulators, WorkerSimulators):
        return not all(map(np.array_equal, first_steps(inner, seed), first_steps(inner, seed)))
    return False


def state_after_reset(env: HostEnv, seed: int) -> list[object]:
    """Plain values and iterators. A generator or a file may have moved unseen, so it never counts as the same."""
    env.reset(seed=seed)
    values = [leaf.value for leaf in OwnState(env.simulators.originals()[0], ()).leaves(learn=True).values()]
    plain = (int, float, str, list, tuple, dict, np.ndarray, np.generic, Iterator, deque)
    return [packed(x) or (object() if isinstance(x, Iterator) else None) for x in values if isinstance(x, plain)]


def first_steps(env: Env, seed: int) -> list[np.ndarray]:
    """All that can be seen of a simulator in another process."""
    space, seen = copy.deepcopy(env.single_action_space), [env.reset(seed=seed)[0]]
    space.seed(seed)
    for _ in range(TRIAL_STEPS):
        actions = torch.as_tensor(np.stack([space.sample() for _ in range(env.num_envs)]), device=env.device)
        seen += env.step(actions)[:2]
    return [each.nan_to_num().cpu().numpy() for each in seen]
