"""Types for a script's flags. Each has a range, which is checked before any work, and some tell `Run` what it needs."""

import contextlib
import dataclasses
import enum
import functools
import inspect
import math
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

from ..messages.errors import RunError

T = TypeVar("T")
RULE, USUAL = "rule", "usual"


class Range(NamedTuple):
    words: str
    holds: Callable[[float], bool]


ABOVE_ZERO = Range("above 0", lambda value: value > 0)
ZERO_OR_MORE = Range("0 or more", lambda value: value >= 0)
ZERO_TO_ONE = Range("from 0 to 1", lambda value: 0 <= value <= 1)


class Role(enum.Enum):
    DISCOUNT = enum.auto()
    WIDTH = enum.auto()
    BATCH_SIZE = enum.auto()
    ROLLOUT_STEPS = enum.auto()
    MINIBATCHES = enum.auto()
    WARM_UP = enum.auto()
    UPDATE_PERIOD = enum.auto()
    UPDATE_DELAY = enum.auto()
    BATCH_STATISTICS = enum.auto()
    HALF_STORAGE = enum.auto()
    PART = enum.auto()
    FREE = enum.auto()
    STRUCTURAL = enum.auto()


Count = Annotated[int, ABOVE_ZERO]
"""1 or more."""
Whole = Annotated[int, ZERO_OR_MORE]
"""0 or more."""
Positive = Annotated[float, ABOVE_ZERO]
"""Above 0, and finite."""
NonNegative = Annotated[float, ZERO_OR_MORE]
"""0 or more, and finite."""
Fraction = Annotated[float, ZERO_TO_ONE]
"""From 0 to 1."""
Finite = Annotated[float, Range("finite", math.isfinite)]
"""Of either sign."""
LogStd = Annotated[float, Range("from -87 to 87", lambda value: abs(value) <= 87)]
"""The logarithm of a deviation that float32 can hold."""

Discount = Annotated[Fraction, Role.DISCOUNT]
"""For one step. Where an action is a chunk of K steps, `run.args` has its K-th power."""
Width = Annotated[Count, Role.WIDTH]
"""Of the hidden layers. With the next three, it tells how large an update is."""
BatchSize = Annotated[Count, Role.BATCH_SIZE]
"""Transitions in an update, or trajectories if the script has `RolloutSteps`."""
RolloutSteps = Annotated[Count, Role.ROLLOUT_STEPS]
"""Steps of each environment in a rollout."""
Minibatches = Annotated[Count, Role.MINIBATCHES]
"""Into which a rollout is split."""
BatchStatistics = Annotated[bool, Role.BATCH_STATISTICS]
"""It takes a deviation over each minibatch of a rollout, which must then hold 2 or more."""
WarmUp = Annotated[Whole, Role.WARM_UP]
"""Environment steps before the first update. With the next two, it tells whether a budget reaches an update."""
UpdatePeriod = Annotated[Positive, Role.UPDATE_PERIOD]
"""Environment steps for each update."""
UpdateDelay = Annotated[Count, Role.UPDATE_DELAY]
"""Updates that are made together, as TD3's are for each one of its actor."""
HalfStorage = Annotated[bool, Role.HALF_STORAGE]
"""Whether replay rounds what it stores. A run may go on with it turned off."""
Part = Annotated[str, Role.PART]
"""It may be my_file.py:MyPart, which the run then keeps and watches as it does its script."""
Free = Annotated[T, Role.FREE]
"""As in `Free[bool]`. It sets where or how fast a run goes but not what it computes, so a resume may change it."""
Structural = Annotated[T, Role.STRUCTURAL]
"""It changes what weights mean but not their shapes, so it must be the same as that of `--init-from`."""


class Roles(NamedTuple):
    """The flags of `args` that have each role."""

    args: Any
    table: Mapping[Role, Sequence[str]]

    def names(self, role: Role) -> list[str]:
        return [name for name in self.table.get(role, ()) if hasattr(self.args, name)]

    def name(self, role: Role) -> str | None:
        return next(iter(self.names(role)), None)

    def value(self, role: Role, otherwise: Any = None) -> Any:
        return getattr(self.args, name) if (name := self.name(role)) else otherwise


def marks_in(hint: Any) -> Iterator[Range | Role]:
    for each in typing.get_args(hint):
        yield from [each] if isinstance(each, Range | Role) else marks_in(each)


@functools.lru_cache(256)
def marks_of(args_class: type) -> dict[str, list[Range | Role]]:
    """By flag. One that a subclass repeats with a plain type keeps its marks."""
    marks: dict[str, list[Range | Role]] = {}
    for base in reversed(args_class.__mro__):
        with contextlib.suppress(NameError):  # in quotes, a type may be one that only a type checker imports
            hints = inspect.get_annotations(base, eval_str=True)
            marks |= {name: found for name, hint in hints.items() if (found := list(marks_in(hint)))}
    return marks


def declared_roles(args: Any) -> dict[Role, list[str]]:
    found = {role: [name for name, marks in marks_of(args.__class__).items() if role in marks] for role in Role}
    return {role: names for role, names in found.items() if names}


def rules_of(args: Any) -> dict[str, Callable[..., Any]]:
    """By flag, for those whose default follows from the task. `args` may be the class."""
    return {field.name: field.metadata[RULE] for field in dataclasses.fields(args) if RULE in field.metadata}


def open_flags(args: Any) -> dict[str, Callable[..., Any]]:
    """Those of them that have no value yet."""
    return {name: rule for name, rule in rules_of(args).items() if getattr(args, name) is None}


def spell(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_in_range(args: Any, name: str, allowed: Range) -> None:
    value = getattr(args, name)
    for each in value if (several := isinstance(value, tuple | list)) else [value]:
        if each is not None and not (allowed.holds(each) and each < math.inf):
            finite = " and finite" * allowed.holds(each)
            raise RunError(f"{spell(name)} must {'all ' * several}be {allowed.words}{finite}, not {value}.")


def check_ranges(args: Any) -> None:
    for name, marks in marks_of(args.__class__).items():
        for mark in marks:
            if isinstance(mark, Range):
                require_in_range(args, name, mark)
    roles = Roles(args, declared_roles(args))
    if roles.value(Role.BATCH_STATISTICS) and (count := roles.name(Role.MINIBATCHES)):
        switch = roles.names(Role.BATCH_STATISTICS)[0]
        envs, steps, minibatches = args.num_envs, roles.value(Role.ROLLOUT_STEPS, 1), getattr(args, count)
        if envs and steps and minibatches and envs * steps < 2 * minibatches:
            remedy = f"lower {spell(count)}, or add {spell(f'no_{switch}')}"
            raise RunError(f"{spell(switch)} needs minibatches of 2 or more: {remedy}.")


def check_flags(args: Any, positive: str = "", non_negative: str = "", fractions: str = "") -> None:
    """Refuse values out of range, other than None. Each keyword lists field names, separated by spaces."""
    for names, allowed in ((positive, ABOVE_ZERO), (non_negative, ZERO_OR_MORE), (fractions, ZERO_TO_ONE)):
        for name in names.split():
            require_in_range(args, name, allowed)
