"""Workers that draw a batch by priority from a full buffer of CartPole's transitions, and give it new priorities."""

import os
import sys
from typing import Any

from .script import select_device
from .timing import Trial, repeated, torch_wait

BATCH_SIZE, CHUNK = 256, 10_000
ALPHA, BETA = 0.6, 0.4


def _chunk(device: str) -> dict[str, Any]:
    import torch

    obs, number = torch.randn(CHUNK, 4, device=device), torch.rand(CHUNK, device=device)
    return {"obs": obs, "action": number.long(), "reward": number, "next_obs": obs, "terminated": number > 0.9}


def ours(capacity: int, device: str, execution: str) -> Trial:
    import torch

    from gpu_buffers import PrioritizedReplayBuffer
    from gpu_buffers.run import accelerate

    select_device(device, execution)
    chunk = _chunk(device)
    replay = PrioritizedReplayBuffer(capacity, chunk, device, alpha=ALPHA, beta=BETA)
    for _ in range(capacity // CHUNK):
        replay.add(**chunk)

    def work() -> dict[str, Any]:
        batch = replay.sample(BATCH_SIZE)
        replay.update_priorities(batch["index"], torch.rand(BATCH_SIZE, device=device))
        return dict(batch)

    return repeated(accelerate(work, "graph" if execution == "auto" else execution, replay.device), torch_wait(device))


def torchrl(capacity: int) -> Trial:
    """Its trees are in C++."""
    import torch

    # Its extension may be built for another torch. Bound lazily, it needs only the symbols that the trees use.
    sys.setdlopenflags(os.RTLD_LAZY)
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer

    replay = PrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, storage=LazyTensorStorage(capacity), batch_size=BATCH_SIZE)
    chunk = TensorDict(_chunk("cpu"), batch_size=[CHUNK])
    for _ in range(capacity // CHUNK):
        replay.extend(chunk)

    def work() -> None:
        _, info = replay.sample(return_info=True)
        replay.update_priority(info["index"], torch.rand(BATCH_SIZE))

    return repeated(work)
