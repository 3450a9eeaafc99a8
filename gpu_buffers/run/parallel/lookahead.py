"""Rollouts that a thread collects while the script's loop learns from earlier ones."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, Self, TypeVar

from torch import Tensor, nn

T = TypeVar("T")


class Lookahead(Generic[T]):
    """`collect(number)` acts with `behaviour`, which has the weights that `policy` had `staleness` rollouts earlier.

    The lag is fixed, and not a matter of timing, so a run repeats if `collect` draws only from generators of its own.
    With no staleness there is no thread, and `behaviour` may be the policy itself.
    """

    def __init__(self, collect: Callable[[int], T], policy: nn.Module, behaviour: nn.Module, staleness: int) -> None:
        self._collect, self._policy, self._behaviour, self._staleness = collect, policy, behaviour, staleness
        self._ordered: deque[tuple[int, Future[T]]] = deque()
        self._thread, self._acting = ThreadPoolExecutor(1), threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown(cancel_futures=True)

    def take(self, number: int) -> tuple[T, int]:
        """That rollout, and how many have been taken since its weights were current. Numbers must follow each other."""
        if not self._staleness:
            return self._collect(number), 0
        weights = {name: value.clone() for name, value in self._policy.state_dict().items()}
        for later in range(number + len(self._ordered), number + self._staleness + 1):
            self._ordered.append((number, self._thread.submit(self._act, later, weights)))
        ordered_at, rollout = self._ordered.popleft()
        return rollout.result(), number - ordered_at

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Nothing is collected inside it."""
        with self._acting:
            yield

    def _act(self, number: int, weights: dict[str, Tensor]) -> T:
        with self._acting:
            self._behaviour.load_state_dict(weights)
            return self._collect(number)
