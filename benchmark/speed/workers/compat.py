"""Workers that sample one agent's NumPy transitions, as a program written for openai/maddpg does."""

import random
from collections.abc import Iterable
from typing import Any

from .sampling import BATCH_SIZE
from .timing import Trial, repeated


class ListBuffer:
    """That project's design: a ring of tuples in a list, and a Python loop to gather a batch."""

    def __init__(self, size: int) -> None:
        self.size, self.added = size, 0
        self.rows: list[tuple[Any, ...]] = []

    def add(self, *row: Any) -> None:
        self.rows[self.added % self.size : self.added % self.size + 1] = [row]
        self.added += 1

    def sample_index(self, indices: Iterable[int]) -> tuple[Any, ...]:
        import numpy as np

        return tuple(np.array(column) for column in zip(*(self.rows[index] for index in indices), strict=True))

    def sample(self, batch_size: int) -> tuple[Any, ...]:
        return self.sample_index([random.randint(0, len(self.rows) - 1) for _ in range(batch_size)])


def sample(agents: int, capacity: int, as_list: bool) -> Trial:
    import numpy as np

    from gpu_buffers.compat import ReplayBuffer

    buffer = ListBuffer(capacity) if as_list else ReplayBuffer(capacity)
    obs = np.ones(6 * agents)
    for step in range(capacity):
        buffer.add(obs, np.ones(5, np.float32), float(step), obs := obs + 1, 0.0)
    return repeated(lambda: buffer.sample(BATCH_SIZE))
