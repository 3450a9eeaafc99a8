"""A file of prompts, with reward functions and any tools, as a text environment."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..data.prompts import Row, Settings, read_rows, rows_in_split
from ..errors import EnvError
from .calls import Failure, call_all, functions_named
from .chat import Action, Message, as_message
from .env import TextEnv, Turn
from .rewards import Answer, Reward
from .tools import Tool, as_observation

USUAL_TURNS = 8
NO_CALL = 'A tool call is one JSON object, as in {"name": "tool", "arguments": {"parameter": "value"}}.'


@dataclass
class Attempt:
    row: Row
    columns: dict[str, Any]
    """A copy, which its tools may change and its rewards then see."""
    messages: list[Message] = field(default_factory=list)
    turns: int = 0
    calls: int = 0
    failed_calls: int = 0


class Dataset(TextEnv):
    """An episode ends with the first reply that calls no tool. A seed is the number of a row, modulo their count."""

    reply_tokens, takes_calls = 256, True

    def __init__(self, path: Path, num_envs: int, settings: Settings, max_episode_steps: int | None) -> None:
        super().__init__(num_envs, max_episode_steps or (USUAL_TURNS if settings.tools else 1))
        self.path, self.settings, everything = path, settings, read_rows(path)
        self.rows, self.rows_in_file = rows_in_split(everything, settings, path), len(everything)
        self.task_count, self.held_out_count = len(self.rows), len(everything) - len(self.rows) or len(everything)
        columns = list(dict.fromkeys(name for row in everything for name in row.columns))
        if not (functions := functions_named(settings.reward, "reward")):
            raise EnvError(f"Nothing scores the replies to {path}: add --reward my_file.py:name.")
        given: Any = settings.reward_weights
        weights = (list(given) if isinstance(given, list | tuple) else [given]) or [1.0] * len(functions)
        if len(weights) != len(functions):
            raise EnvError(f"reward_weights has {len(weights)} numbers, for {len(functions)} rewards.")
        self.rewards = [Reward(*each, x, columns) for each, x in zip(functions.items(), weights, strict=True)]
        self.tools = {name: Tool(name, x, columns) for name, x in functions_named(settings.tools, "tool").items()}
        if self.tools and self.max_episode_steps < 2:
            raise EnvError("With tools, max_episode_steps must be at least 2: a call, and then the answer.")
        self.call_all = partial(call_all, concurrency=settings.concurrency, seconds=settings.call_seconds)

    def draw_tasks(self, seed: int, rollout: int, count: int) -> list[int]:
        """Each pass over the rows has an order of its own."""
        size, places = len(self.rows), range(rollout * count, (rollout + 1) * count)
        orders = {n: np.random.default_rng([seed, n]).permutation(size) for n in {place // size for place in places}}
        return [int(orders[place // size][place % size]) for place in places]

    def solutions(self) -> list[Sequence[Action]]:
        return [self.solution_of(attempt.row) for attempt in self.attempts]

    def solution_of(self, row: Row) -> list[Action]:
        steps = row.columns.get("solution", [])
        return [self.action_from(step, row.line) for step in (steps if isinstance(steps, list) else [steps])]

    def action_from(self, step: Any, line: int) -> Action:
        if (
            isinstance(step, dict)
            and isinstance(step.get("arguments", {}), dict)
            and str(step.get("name")) in self.tools
        ):
            call = {"name": step["name"], "arguments": step.get("arguments", {})}
            return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
        if isinstance(step, str | int | float):
            return step if isinstance(step, str) else json.dumps(step)
        wanted = 'a text, or a call of one of the tools, such as {"name": "add", "arguments": {"a": 1}}'
        raise EnvError(f"{self.path}, line {line}: each step of a solution is {wanted}, not {json.dumps(step):.60}.")

    def _begin(self, seeds: Sequence[int]) -> list[Turn]:
        rows, tools = [self.rows[seed % len(self.rows)] for seed in seeds], tuple(x.schema for x in self.tools.values())
        self.attempts = [Attempt(row, copy.deepcopy(row.columns)) for row in rows]
        self.lowest = {reward.name: 0.0 for reward in self.rewards}
        return [Turn.showing(row.messages, tools=tools) for row in rows]

    def _act(self, actions: Mapping[int, Action]) -> list[Turn]:
        calls, ended = {}, {}
        for index, action in actions.items():
            attempt = self.attempts[index]
            attempt.messages.append(message := as_message(action))
            attempt.turns += 1
            if message.get("tool_calls") and attempt.turns < self.max_episode_steps:
                calls[index] = message["tool_calls"]
            else:
                ended[index] = attempt
        turns = self._use_tools(calls) | dict(zip(ended, self._judge([*ended.values()]), strict=True))
        return [turns[index] for index in actions]

    def _use_tools(self, calls: Mapping[int, Sequence[Any]]) -> dict[int, Turn]:
        """Episodes call at the same time. The calls of one reply keep their order."""
        shown: dict[int, list[Message]] = {index: [] for index in calls}
        for place in range(max(map(len, calls.values()), default=0)):
            due = {index: own[place] for index, own in calls.items() if place < len(own)}
            results = self.call_all([partial(self._call, self.attempts[i], **x["function"]) for i, x in due.items()])
            for (index, call), result in zip(due.items(), results, strict=True):
                text, attempt = as_observation(result, self.settings.max_result_characters), self.attempts[index]
                shown[index].append({"role": "tool", "name": call["function"]["name"], "content": text})
                attempt.messages.append(shown[index][-1])
                attempt.calls += 1
                attempt.failed_calls += isinstance(result, Failure)
        return {index: Turn.showing(messages) for index, messages in shown.items()}

    def _call(self, attempt: Attempt, name: str, arguments: Mapping[str, Any]) -> Any:
        if name not in self.tools:
            return Failure(f"There is no tool {name}. The tools are: {', '.join(self.tools)}." if name else NO_CALL)
        return self.tools[name].call(copy.deepcopy(arguments), attempt.columns)

    def _judge(self, attempts: Sequence[Attempt]) -> list[Turn]:
        if not attempts:
            return []
        answers = [Answer(x.messages[-1]["content"], copy.deepcopy(x.messages), x.columns) for x in attempts]
        calls = [reward.calls(answers) for reward in self.rewards]
        results, totals = iter(self.call_all([call for own in calls for call in own])), [0.0] * len(attempts)
        scores: list[dict[str, float]] = [{"reward_failures": 0.0} for _ in attempts]
        for reward, own in zip(self.rewards, calls, strict=True):
            values = reward.values([next(results) for _ in own], len(attempts))
            paid = [reward.weight * value for value in values if isinstance(value, float)]
            # A failure must never pay better than an answer that could be scored.
            self.lowest[reward.name] = lowest = min([self.lowest[reward.name], *paid])
            for number, value in enumerate(values):
                if isinstance(value, Failure):
                    value, scores[number]["reward_failures"] = lowest / (reward.weight or 1), 1.0
                totals[number] += reward.weight * (value or 0.0)
                if len(self.rewards) > 1:
                    scores[number][f"reward/{reward.name}"] = math.nan if value is None else value
        turns = []
        for attempt, total, own_scores in zip(attempts, totals, scores, strict=True):
            own_scores |= {"tool_calls": attempt.calls, "tool_failures": attempt.failed_calls} if self.tools else {}
            is_cut = bool(attempt.messages[-1].get("tool_calls"))
            turns.append(Turn("", reward=total, terminated=not is_cut, truncated=is_cut, scores=own_scores))
        return turns

    def close(self) -> None:
        """Its threads end with their calls."""
