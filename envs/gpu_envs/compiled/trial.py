"""Play a simulator as plain Python. That shows which attributes are state, and what its kernel must compute."""

import copy
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import EnvError
from ..interface.spaces.action_layout import random_action
from . import draws, simulator
from .aliases import Aliases
from .fields import OBSERVATIONS, WHOLES, Field, Layout
from .simulator import RESET, STEP, CompiledEnv, work
from .source import Place, Program

CALLS, LONGEST_EPISODE = 64, 40
TOLERANCE = 1e-4
Values = dict[str, Any]


class Trial:
    """`fixed` are the attributes that `work` adds, with their first values. `action_space` is that of all agents."""

    def __init__(self, original: CompiledEnv, fixed: Values, action_space: Any) -> None:
        self.name, self.twin = type(original).__name__, copy.deepcopy(original)
        vars(self.twin).update(copy.deepcopy(fixed))
        self.program, self.named = Program(self.twin), {*original.settable, *original.scores}
        self.reward_shape = fixed["_gpu_reward"].shape
        whole = list(self.play(action_space))
        changed = {name for name, value in vars(self.twin).items() if has_changed(vars(original).get(name), value)}
        state = (self.program.assigned | changed) - {"np_random"} | self.named
        self.calls = [
            [{name: x for name, x in each.items() if name in state | fixed.keys()} for each in pair] for pair in whole
        ]
        """The attributes before and after each call of `work`."""
        self.fields = {name: self.field_of(name) for name in sorted(state - fixed.keys())}
        self.fields |= {name: field for name, value in fixed.items() if (field := Field.of(value))}
        self.fields["_gpu_obs"] = Field(OBSERVATIONS, fixed["_gpu_obs"].shape)
        self.first = {name: x for name, x in self.calls[0][0].items() if self.fits(name, x)}
        """What a new copy starts with."""
        self.calls[0][0] = self.first
        Aliases(self.program.users_functions(), self.fields).require_none()

    def play(self, action_space: Any) -> Iterator[tuple[Values, Values]]:
        twin: Any = self.twin
        function, random, steps = self.program.function(work), np.random.default_rng(0), LONGEST_EPISODE
        twin._gpu_stream[:] = random.integers(draws.WORD, size=draws.WORDS)
        longest = min(LONGEST_EPISODE, twin.max_episode_steps or LONGEST_EPISODE)
        for _ in range(CALLS):
            twin._gpu_task, steps = (RESET, 0) if twin._gpu_terminated or steps >= longest else (STEP, steps + 1)
            twin._gpu_terminated, action = (
                False,
                random_action(action_space, vars(twin).get("_gpu_action_mask"), random),
            )
            twin._gpu_action = action.astype(np.result_type(action, np.int64))[()]
            before = self.snapshot()
            try:
                function(twin)
            except (TypeError, ValueError) as error:
                if traceback.extract_tb(error.__traceback__)[-1].filename == simulator.__file__:
                    wanted = "reset(self), and step(self, action) that returns a reward and whether it has terminated"
                    raise EnvError(f"{self.name} needs {wanted}: {error}.") from None
                if (frames := traceback.extract_tb(error.__traceback__))[-1].filename == draws.__file__:
                    last = next(each for each in reversed(frames) if each.filename != draws.__file__)
                    cause = "A draw takes single numbers, and a choice a sequence or a constant count. Draw in a loop."
                    raise Place(last.filename, last.lineno or 0).error(cause) from None
                raise
            if np.shape(twin._gpu_reward) not in (wanted_shape := self.reward_shape, ()):
                raise EnvError(
                    f"The reward of {self.name} has the shape {np.shape(twin._gpu_reward)}, not {wanted_shape}."
                )
            yield before, self.snapshot()

    def snapshot(self) -> Values:
        """Large constants are not copied."""
        names = {*self.program.mentions, *self.named, "_gpu_line"}
        found = {name: getattr(self.twin, name) for name in names if hasattr(self.twin, name)}
        is_kept = lambda name, x: name in self.program.assigned or x.size < 100_000  # noqa: E731
        return {name: x.copy() if isinstance(x, np.ndarray) and is_kept(name, x) else x for name, x in found.items()}

    def field_of(self, name: str) -> Field:
        place = self.program.mentions.get(name)
        refusal = place.error if place else EnvError
        if not (values := [after[name] for _, after in self.calls if name in after]) or name not in self.calls[0][1]:
            raise refusal(f"{self.name} must give self.{name} a value in reset().")
        fields = [Field.of(value) for value in values]
        if None in fields:
            raise refusal(
                f"self.{name} changes, so it must be a number or a NumPy array of numbers, and not a "
                f"{type(values[fields.index(None)]).__name__}. For a queue, keep an array and an index into it."
            )
        if len(shapes := {field.shape for field in filter(None, fields)}) > 1:
            raise refusal(f"self.{name} has the shapes {' and '.join(map(str, sorted(shapes)))}: give it one.")
        return Field(min(field.block for field in filter(None, fields)), shapes.pop())

    def fits(self, name: str, value: Any) -> bool:
        return (field := Field.of(value)) is not None and field.shape == self.fields[name].shape

    def require_same(self, layout: Layout, results: Sequence[Tensor]) -> None:
        """`results` are the kernel's, from the attributes before each call."""
        wanted = layout.pack([after for _, after in self.calls])
        for name in (name for name in self.fields if name not in ("_gpu_task", "_gpu_line", "_gpu_action")):
            ours, theirs = (layout.view(blocks, name).double() for blocks in (results, wanted))
            size = 0 if self.fields[name].block == WHOLES else TOLERANCE * theirs.nan_to_num(0, 0, 0).abs().max().item()
            if (apart := ~torch.isclose(ours, theirs, 0, size, equal_nan=True)).any():
                place, what = (
                    self.program.mentions[name],
                    {"_gpu_stream": "the number of draws"}.get(name, name.removeprefix("_gpu_")),
                )
                cause = (
                    f"Compiled, {self.name} makes {what} {ours[apart][0]:g}, and Python makes it {theirs[apart][0]:g}. "
                    "Two attributes never share an array, as Python's may, and whole numbers have 64 bits."
                )
                raise EnvError(cause) if name.startswith("_gpu_") else place.error(cause)


def has_changed(before: Any, after: Any) -> bool:
    if isinstance(before, np.ndarray) and isinstance(after, np.ndarray):
        return before.dtype != object and before.tobytes() != after.tobytes()
    return isinstance(before, list | deque | dict | set) and repr(before) != repr(after)
