"""How a command follows a script's run, or has it train with no folder, logs or evaluation. The script is unchanged."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .logs.metrics import PendingMetrics
from .store.checkpoint import gather_state, scatter_state
from .store.init_from import INITIAL, read_parent

if TYPE_CHECKING:
    from .run import Run

Closure = Callable[[], Any]
Accelerate = Callable[[Closure, bool, int], Closure]
_waiting: list["Observer"] = []


class Enough(Exception):
    """An observer raises it to end the script."""


class Observer:
    """A run calls the hooks, which do nothing here. The other members are what an observer may ask of its run."""

    dry = False
    """The run writes and evaluates nothing. Its `finish` hook must then end the script."""
    run: "Run"

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """A `Run` that is made inside is this one's."""
        _waiting.append(self)
        try:
            with contextlib.suppress(Enough):
                yield
        finally:
            _waiting.pop()

    def begin(self) -> None:
        """Hook: the run has chosen its device and its mode, and the script has made nothing yet."""

    def restored(self) -> None:
        """Hook: the script has named its parts."""

    def accelerate(self, usual: Accelerate, function: Closure, capturable: bool, calls: int) -> Closure:
        """Hook: what the script gets for a closure of training."""
        return usual(function, capturable, calls)

    def driving(self) -> contextlib.AbstractContextManager[Any]:
        """Hook: it is entered with the run."""
        return contextlib.nullcontext()

    def evaluated(self, scores: Sequence[Mapping[str, float]]) -> None:
        """Hook: with a summary for each member."""

    def end_iteration(self) -> None:
        """Hook: after the run has done whatever was due."""

    def finish(self) -> None:
        """Hook: before the last checkpoint."""

    @property
    def args(self) -> Any:
        return self.run._args

    def set_flags(self, **values: Any) -> None:
        """For the run, and for the script, which may read another copy."""
        for args in (self.run._args, self.run._given):
            vars(args).update(values)

    @property
    def modules(self) -> Mapping[str, torch.nn.Module]:
        return self.run._checkpointer.modules

    @property
    def setbacks(self) -> Sequence[str]:
        """All that has made training slower than its mode should be."""
        return self.run._accelerator.setbacks

    @property
    def startup_seconds(self) -> float:
        return self.run._clock.spent["startup"]

    def state(self) -> dict[str, Any]:
        """What a checkpoint would hold of the script's parts. Nothing is copied."""
        return gather_state(self.run._checkpointer.parts)

    def load_state(self, state: Mapping[str, Any]) -> None:
        scatter_state(self.run._checkpointer.parts, state, self.run.folder)

    def save(self) -> None:
        self.run._save()

    def noting_unsaved(self, function: Closure, fast: Closure) -> Closure:
        """`fast`, which tells if its first call changes something that no checkpoint holds."""
        return self.run._unsaved.wrap(function, fast)


class DryRun(Observer):
    """Its run never opens a folder, so it starts afresh, and what it logs stays here."""

    dry = True

    def finish(self) -> None:
        raise Enough

    def pop_logged(self) -> dict[str, float]:
        """The means since the last call. It waits for the device."""
        return self.run._pending.pop_means()

    def divert_values(self, receive: Callable[[Mapping[str, Any]], None]) -> None:
        """Whatever the script logs or watches goes there as it is, and is never read from the device."""
        self.run._pending = Diverted(self.run.device, receive)

    def require_parent(self) -> None:
        """Refuse an `--init-from` that opening the folder would."""
        if self.args.init_from and not (self.run.folder / INITIAL).exists():
            read_parent(self.run._roles, self.run._env, self.run._checkpointer.parts)


class Diverted(PendingMetrics):
    def __init__(self, device: torch.device, receive: Callable[[Mapping[str, Any]], None]) -> None:
        super().__init__(device)
        self.receive = receive

    def add(self, values: Mapping[str, Tensor | float], step: int, logged: bool) -> None:
        self.receive(values)

    def add_rollout(self, values: Mapping[str, Tensor], steps: Sequence[int]) -> None:
        self.receive(values)

    def add_rows(self, names: tuple[str, ...], rows: Tensor, step: int) -> None:
        self.receive(dict(zip(names, rows.unbind(1), strict=True)))


def observer_of(run: "Run") -> Observer:
    """A run that no command follows gets one that does nothing."""
    observer = _waiting[-1] if _waiting else Observer()
    observer.run = run
    observer.begin()
    return observer
