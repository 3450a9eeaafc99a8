"""Run a script under a subclass of `Run`, to look inside it or to stop it early."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import gpu_buffers.run
from gpu_buffers.run import Run, RunError
from gpu_buffers.run.execution import name_of
from gpu_buffers.run.startup.sizes import Sizes, explaining_sizes

from .scripts import import_script, parse_flags

RunT = TypeVar("RunT", bound=Run)
Closure = Callable[[], Any]


class Enough(Exception):
    """Raised by such a subclass, to end the script."""


def run_under(
    kind: type[RunT], script: Path, flags: Sequence[str], adjust: Callable[[Any], None] | None = None, **attributes: Any
) -> RunT:
    """Returns the script's run, which is a `kind` with these `attributes`. `adjust` may change the parsed `Args`."""
    runs: list[Any] = []

    class Substitute(kind):  # type: ignore[valid-type, misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            self.__dict__.update(attributes)
            super().__init__(*args, **kwargs)
            runs.append(self)

    with contextlib.ExitStack() as stack, contextlib.suppress(Enough):
        stack.callback(setattr, gpu_buffers.run, "Run", gpu_buffers.run.Run)
        vars(gpu_buffers.run)["Run"] = Substitute
        module = import_script(script)
        args = parse_flags(module, flags)
        if adjust:
            adjust(args)
        with explaining_sizes(Sizes.of(args)):
            module.main(args)
    if not runs:
        raise RunError(f"{script} never made a Run.")
    return runs[0]


class CountedRun(Run):
    """Counts the calls of each closure of training, by name."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.calls: Counter[str] = Counter()

    def accelerate(self, function: Closure, capturable: bool = True, calls: int = 1) -> Closure:
        if self._accelerator.evaluating:
            return super().accelerate(function, capturable, calls)
        name = name_of(function) + "'" * sum(each.startswith(name_of(function)) for each in self.calls)
        self.calls[name], wrapped = 0, self.wrap(name, function, capturable, calls)

        def call() -> Any:
            self.calls[name] += 1
            return self.call_closure(name, wrapped, capturable)

        return call

    def wrap(self, name: str, function: Closure, capturable: bool, calls: int) -> Closure:
        return super().accelerate(function, capturable, calls)

    def call_closure(self, name: str, wrapped: Closure, capturable: bool) -> Any:
        return wrapped()

    def all_called(self, times: int) -> bool:
        return min(self.calls.values(), default=times) >= times


class DryRun(CountedRun):
    """Writes nothing, and evaluates nothing."""

    iterations = 0

    def restore(self, env: Any, obs: Any, info: Any = None, episode: Any = None, **parts: Any) -> None:
        self._checkpointer.register(env, obs, info, episode, parts)
        self._cleanup.callback(env.close)
        self._sizes.finish(env, obs)

    def __enter__(self) -> Self:
        return self

    def end_iteration(self, evaluate: Closure) -> None:
        self._iteration_began, self.iterations = self.step, self.iterations + 1
