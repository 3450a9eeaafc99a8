"""Run a script in this process under an observer, to look inside it or to stop it early."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from gpu_buffers.run import RunError
from gpu_buffers.run.dry_run import Accelerate, Closure, Observer
from gpu_buffers.run.execution import name_of
from gpu_buffers.run.startup.sizes import Sizes, explaining_sizes

from .scripts import import_script, parse_flags

ObserverT = TypeVar("ObserverT", bound=Observer)


def run_under(
    observer: ObserverT, script: Path, flags: Sequence[str], adjust: Callable[[Any], None] | None = None
) -> ObserverT:
    """Until the script ends or the observer has had enough. `adjust` may change the parsed `Args`."""
    with observer.observing():
        module = import_script(script)
        args = parse_flags(module, flags)
        if adjust:
            adjust(args)
        with explaining_sizes(Sizes.of(args)):
            module.main(args)
    if not hasattr(observer, "run"):
        raise RunError(f"{script} never made a Run.")
    return observer


class Counting(Observer):
    """Counts the calls of each closure of training, by name."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()

    def accelerate(self, usual: Accelerate, function: Closure, capturable: bool, calls: int) -> Closure:
        name = name_of(function) + "'" * sum(each.startswith(name_of(function)) for each in self.calls)
        self.calls[name] = 0
        wrapped = self.wrap(name, function, capturable, calls) or usual(function, capturable, calls)

        def call() -> Any:
            self.calls[name] += 1
            return self.call_closure(name, wrapped, capturable)

        return call

    def wrap(self, name: str, function: Closure, capturable: bool, calls: int) -> Closure | None:
        """None leaves it to the run."""
        return None

    def call_closure(self, name: str, wrapped: Closure, capturable: bool) -> Any:
        return wrapped()

    def all_called(self, times: int) -> bool:
        return min(self.calls.values(), default=times) >= times
