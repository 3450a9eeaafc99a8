"""Whether two copies of a simulator leave each other alone when they share a process."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ...errors import EnvError
from ...interface.spaces.action_layout import random_action
from ...randomness import seed_globals, separate_randomness
from .generators import comparable_states, used_since
from .shared_values import values_in_reach

T = TypeVar("T")
MOST_STEPS, SECONDS = 24, 0.1  # of one trial
OWN_PROCESSES = "Give each copy a process: --env-kwargs worker_processes=N, where N is --num-envs."


class SharedState(EnvError):
    """Copies need a process each. They get one, unless the user has chosen the number of processes."""

    def __init__(self, finding: str) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return f"{self.finding} {OWN_PROCESSES}"


class Trial:
    """A `Copy` under random actions, which a seed repeats."""

    def __init__(self, copy: Any) -> None:
        self.copy, self.over = copy, True
        self.generators: set[str] = set()

    def start(self, seed: int) -> None:
        self.random, self.over = np.random.default_rng(seed), True

    def advance(self, watching: bool = False) -> bytes | None:
        """What the next reset or step gives, or None if it fails."""
        seed_globals(seed := int(self.random.integers(2**31)))  # copies may share these generators
        before = comparable_states() if watching else None
        try:
            if self.over:
                self.seen, reward, self.over = self.copy.reset(seed), None, False
            else:
                action = random_action(self.copy.description.action_space, self.seen.get("action_mask"), self.random)
                self.seen, _, reward, terminated, truncated = self.copy.step(action)
                self.over = terminated or truncated
        except Exception:  # a fault of its own will show in training, where a worker can be restarted
            self.over = True
            return None
        self.generators |= used_since(before) if before else set()
        return repr((reward, self.over)).encode() + self.seen["obs"].tobytes()

    def alone(self, steps: int, seconds: float = math.inf, watching: bool = False) -> list[bytes | None]:
        self.start(0)
        due, results = time.monotonic() + seconds, [self.advance(watching), self.advance(watching)]
        while len(results) < steps and time.monotonic() < due:
            results.append(self.advance(watching))
        return results

    def repeats_beside(self, other: "Trial", results: list[bytes | None]) -> bool:
        self.start(0)
        other.start(1)
        for step, result in enumerate(results):
            for _ in range(0 if not step else 1 + (step == 1)):  # a step ahead, so that the two never end together
                other.advance()
            if self.advance() != result:
                return False
        return True

    def value_changed_by(self, other: "Trial", steps: int) -> str | None:
        """For one that ignores its seed: the name of anything in its reach that the other's steps change."""
        before, due = values_in_reach(self.copy.env.unwrapped), time.monotonic() + 5 * SECONDS
        other.start(2)
        for step in range(steps):
            other.advance()
            now = values_in_reach(self.copy.env.unwrapped)
            if path := next((path for path in now if now[path] != before.get(path)), None):
                return path.rpartition(".module.")[2].rpartition(".class.")[2]
            if step and time.monotonic() > due:
                break
        return None

    def play_out(self, steps: int) -> None:
        """Some simulators count on from one episode to the next, so a short one is not left half played."""
        for _ in range(steps):
            if not self.over:
                self.advance()


def require_independent(copy: Any, other: Any) -> set[str]:
    """One plays alone, and then again while the other takes turns with it. Both need a seeded reset afterwards.

    Returns the global generators that they use.
    """
    name, ours, theirs = type(copy.env.unwrapped).__name__, Trial(copy), Trial(other)
    with separate_randomness():
        results = ours.alone(MOST_STEPS, SECONDS, watching=True)
        if not ours.repeats_beside(theirs, results):
            # Only a simulator that repeats itself alone shows, by failing to, that its neighbour disturbs it.
            # It must do so twice running, since a start may depend on where the copy's own last episode stopped.
            if all(
                ours.alone(len(results)) == results == ours.alone(len(results))
                and not ours.repeats_beside(theirs, results)
                for _ in range(3)
            ):
                raise SharedState(f"Copies of {name} share state: one's results change when another is stepped.")
            if changed := ours.value_changed_by(theirs, len(results)):
                raise SharedState(f"Copies of {name} share state: each changes {changed}, which all can reach.")
        ours.play_out(len(results) - 2)
        theirs.play_out(len(results) - 2)
    return ours.generators


def require_independent_processes(env_id: str, workers: Any, count: int) -> None:
    """Processes do not part copies that share a file or a server. All start alike, so their resets cannot conflict."""
    space = workers.description.action_space

    def first_rows_results(others_move: bool) -> list[bytes]:
        seen, results = workers.reset([0] * count), list[bytes]()
        random, nothing_cut = np.random.default_rng(0), np.zeros(count, bool)
        due = time.monotonic() + 20 * SECONDS
        while len(results) < MOST_STEPS and (len(results) < 2 or time.monotonic() < due):
            for row in (1, 0):
                masks = seen.get("action_mask", [None] * count)
                action = random_action(space, masks[row], np.random.default_rng(random.integers(2**31)))
                if others_move or not row:
                    seen = workers.step(np.array([action] * count), nothing_cut, np.arange(count) != row)
            results.append(seen["obs"][0].tobytes() + seen["reward"][0].tobytes())
        return results

    def agree(one: list[bytes], other: list[bytes]) -> bool:
        return all(a == b for a, b in zip(one, other, strict=False))

    if count > 1 and workers.description.can_wait:
        alone = first_rows_results(False)
        if all(
            not agree(alone, first_rows_results(True)) and agree(alone, first_rows_results(False)) for _ in range(2)
        ):
            raise EnvError(
                f"Copies of {env_id} disturb each other even in separate processes, as through a file or a server. "
                "Give each its own, such as a folder from tempfile.mkdtemp() in the constructor."
            )


def another(env_id: str, build: Callable[[], T]) -> T:
    """A further copy, where this process has made one already."""
    try:
        return build()
    except (MemoryError, EnvError):
        raise
    except Exception as error:
        raise SharedState(
            f"{env_id} was made once, but another copy in this process failed with {type(error).__name__}: {error}."
        ) from error
