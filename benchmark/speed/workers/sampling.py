"""Workers that draw a batch of simple_spread's joint transitions from a full replay buffer."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from .timing import Trial, repeated, torch_wait

BATCH_SIZE = 1024
BUFFER_BYTES = 2**30


def fields(agents: int) -> dict[str, tuple[tuple[int, ...], str]]:
    """The shape and dtype of each field of one joint transition."""
    observation = (agents, 6 * agents), "float32"
    return {
        "obs": observation,
        "action": ((agents, 5), "float32"),
        "reward": ((agents,), "float32"),
        "next_obs": observation,
        "terminated": ((), "bool"),
    }


def transition_bytes(agents: int) -> int:
    """The size of one joint transition."""
    return sum(math.prod(shape) * (1 if dtype == "bool" else 4) for shape, dtype in fields(agents).values())


def full_capacity(agents: int) -> int:
    """Larger than a processor's caches."""
    return min(10**6, BUFFER_BYTES // transition_bytes(agents) + BATCH_SIZE)


def _chunks(agents: int, capacity: int) -> Iterator[dict[str, Any]]:
    """Enough batches of random NumPy transitions to fill a buffer."""
    import numpy as np

    random = np.random.default_rng(1)
    chunk = {name: random.random((BATCH_SIZE, *shape)).astype(dtype) for name, (shape, dtype) in fields(agents).items()}
    return itertools.repeat(chunk, math.ceil(capacity / BATCH_SIZE))


def _tensor_chunks(agents: int, capacity: int, device: str) -> Iterator[dict[str, Any]]:
    import torch

    for chunk in _chunks(agents, capacity):
        yield {name: torch.as_tensor(array, device=device) for name, array in chunk.items()}


def ours(agents: int, capacity: int, device: str, reuse_output: bool) -> Trial:
    """`gpu_buffers.ReplayBuffer`, into fresh tensors or into the previous batch."""
    from gpu_buffers import ReplayBuffer

    replay = ReplayBuffer(capacity, next(_tensor_chunks(agents, capacity, device)), device)
    for chunk in _tensor_chunks(agents, capacity, device):
        replay.add(**chunk)
    out = replay.sample(BATCH_SIZE) if reuse_output else None
    return repeated(lambda: replay.sample(BATCH_SIZE, out=out), torch_wait(device))


def plain_copy(agents: int, capacity: int, device: str) -> Trial:
    """A batch's worth of contiguous bytes into a reused output, from a source as large as the buffers."""
    import numpy as np
    import torch

    shape = math.ceil(capacity / BATCH_SIZE), BATCH_SIZE * transition_bytes(agents)
    source = torch.ones(shape, dtype=torch.uint8, device=device)
    out = source[0].clone()
    if source.is_cuda:
        blocks = itertools.cycle(source.unbind())
        return repeated(lambda: out.copy_(next(blocks)), torch_wait(device))
    # NumPy calls memcpy, which on large blocks can be twice as fast as torch's copy, and so is the truer floor.
    arrays, out_array = itertools.cycle(source.numpy()), out.numpy()
    return repeated(lambda: np.copyto(out_array, next(arrays)))


def cpprb(agents: int, capacity: int) -> Trial:
    """cpprb's uniform buffer."""
    from cpprb import ReplayBuffer

    layout = {name: {"shape": shape or 1, "dtype": dtype} for name, (shape, dtype) in fields(agents).items()}
    replay = ReplayBuffer(capacity, layout)
    for chunk in _chunks(agents, capacity):
        replay.add(**chunk)
    return repeated(lambda: replay.sample(BATCH_SIZE))


def torchrl(agents: int, capacity: int) -> Trial:
    """torchrl's plain buffer on contiguous tensors; `TensorDictReplayBuffer` would add an index to every batch."""
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    replay = ReplayBuffer(storage=LazyTensorStorage(capacity), batch_size=BATCH_SIZE)
    for chunk in _tensor_chunks(agents, capacity, "cpu"):
        replay.extend(TensorDict(chunk, batch_size=[BATCH_SIZE]))
    return repeated(replay.sample)
