"""Reward functions, for one completion or in TRL's form for a batch."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..errors import EnvError, require_number, suggest, warn
from .calls import Failure, Function

Calls = list[Callable[[], Any]]
VARIABLE = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Answer(NamedTuple):
    """A finished episode."""

    completion: str
    messages: list[dict[str, Any]]
    """All that followed the prompt."""
    columns: Mapping[str, Any]


class Reward:
    """It is given the columns that it names, or all of them if it takes any keyword."""

    def __init__(self, name: str, function: Function, weight: float, columns: Collection[str]) -> None:
        require_number("Each of reward_weights", weight)
        self.name, self.function, self.weight, self.told = name, function, weight, set[str]()
        everything = inspect.signature(function).parameters
        named = {name: each for name, each in everything.items() if each.kind not in VARIABLE}
        self.is_batched = "completions" in named
        if not (self.is_batched or named):
            raise EnvError(f"{name}() must take the completion, as in def {name}(completion, answer).")
        self.first = "completion" if "completion" in named else next(iter(named))
        self.by_position = named[self.first].kind == inspect.Parameter.POSITIONAL_ONLY
        if not self.is_batched and self.first != "completion" and self.first in columns:
            raise EnvError(f"{name}() must take the completion first, as in def {name}(completion, {self.first}).")
        own = {"completions", "prompts"} if self.is_batched else {self.first}
        self.own = own | ({"conversation"} & named.keys() - set(columns) if not self.is_batched else set())
        takes_any = any(each.kind == each.VAR_KEYWORD for each in everything.values())
        self.columns = [column for column in columns if column not in self.own and (takes_any or column in named)]
        self.takes_prompts = takes_any or "prompts" in named
        self.defaults = {key: each.default for key, each in named.items() if each.default is not each.empty}
        if missing := [key for key in named if key not in (*self.own, *columns, *self.defaults)]:
            raise EnvError(
                f"{name}() takes {missing[0]}, which is no column of the file. {suggest(missing[0], columns)}"
            )

    def calls(self, answers: Sequence[Answer]) -> Calls:
        if self.is_batched:
            given = {name: [each.columns.get(name) for each in answers] for name in self.columns}
            given |= {"prompts": [each.columns["prompt"] for each in answers]} if self.takes_prompts else {}
            replies = [x.completion if isinstance(x.columns["prompt"], str) else x.messages for x in answers]
            return [partial(self.function, completions=replies, **given)]
        return [self.call_for(answer) for answer in answers]

    def call_for(self, answer: Answer) -> Callable[[], Any]:
        given = {name: answer.columns.get(name, self.defaults.get(name)) for name in self.columns}
        given |= {"conversation": answer.messages} if "conversation" in self.own else {}
        if self.by_position:
            return partial(self.function, answer.completion, **given)
        return partial(self.function, **{self.first: answer.completion}, **given)

    def values(self, results: Sequence[Any], count: int) -> list[float | Failure | None]:
        """From the results of its calls. None stands where it does not apply."""
        if self.is_batched:
            (results,) = results
            if isinstance(results, Failure):
                results = [results] * count
            elif not hasattr(results, "__len__") or isinstance(results, str | dict) or len(results) != count:
                raise EnvError(
                    f"{self.name}() must give a number for each of {count} completions, not {results!r:.60}."
                )
        values = [self.number(result) for result in results]
        for failure in (each for each in values if isinstance(each, Failure) and each.place not in self.told):
            self.told.add(failure.place)
            place = f" at {failure.place}" * bool(failure.place)
            who = "each episode of that batch" if self.is_batched else "that episode"
            warn("%s() failed%s, so %s gets its lowest reward. %.300s", self.name, place, who, failure.cause)
        return values

    def number(self, result: Any) -> float | Failure | None:
        if result is None or isinstance(result, Failure):
            return result
        try:
            value = math.nan if isinstance(result, str | bytes) else float(result)
        except (TypeError, ValueError, OverflowError):
            value = math.nan
        if not math.isfinite(value):
            raise EnvError(
                f"{self.name}() gave {result!r:.60}. A reward is a finite number, or None if it does not apply."
            )
        return value
