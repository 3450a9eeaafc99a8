"""When a run ends, how far along its schedules are, and whether it gets to learn at all."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ..networks.adam import Adam
from ..startup.flag import Role, Roles, spell
from .curve import Curve

# A run that stops at a plateau looks for one at so many equal stretches of its cap, from the sixteenth on.
STRETCHES, FIRST_LOOK, HALVINGS = 256, 16, 6
COOL_DOWN = 0.25


class Budget:
    """Only `--max-minutes` reads the clock, and it changes no schedule. So a run repeats, and resumes, bit for bit."""

    def __init__(self, args: Any) -> None:
        self.args, self.curve, self.out_of_time = args, Curve(), False
        self.plateau_at, self.last_stretch = 0, -math.inf

    def stretch_of(self, step: int) -> int:
        """The first is halved again and again, so that the curve starts before an easy task has been learned."""
        place = step * STRETCHES / self.args.total_timesteps
        return math.floor(place if place >= 1 else math.log2(max(place, 2**-HALVINGS)))

    @property
    def at_plateau(self) -> bool:
        return bool(self.args.stop_at_plateau and self.plateau_at)

    @property
    def cools_from(self) -> float:
        if not self.args.stop_at_plateau:
            return 0
        return self.plateau_at or self.args.total_timesteps / (1 + COOL_DOWN)

    @property
    def end(self) -> int:
        return math.ceil(self.plateau_at * (1 + COOL_DOWN)) if self.at_plateau else self.args.total_timesteps

    def stopped_by(self, step: int) -> str | None:
        if step >= self.end:
            return "plateau" if self.at_plateau else "total_timesteps"
        return "max_minutes" if self.out_of_time else None

    def cooled(self, step: int) -> float:
        return max(step - self.cools_from, 0) / (self.end - self.cools_from)

    def progress(self, step: int) -> float:
        """The share of the cap, until a cool-down takes it the rest of the way."""
        if not self.at_plateau:
            return step / self.args.total_timesteps
        return 1 - (1 - self.plateau_at / self.args.total_timesteps) * (1 - self.cooled(step))

    def looks(self, step: int) -> bool:
        return bool(self.args.stop_at_plateau and self.stretch_of(step) >= FIRST_LOOK and step < self.cools_from)

    def is_flat(self, step: int) -> bool:
        """A policy that has only learned to avoid a penalty may stay there for long, and then go on."""
        least = -math.inf if self.args.plateau_above is None else self.args.plateau_above
        return self.curve.is_flat(step) and self.curve.best(step) > least

    def note(self, began: int, step: int, mean: float, episodes: float) -> None:
        """The episodes of a row, whose iteration `began` at that step. A stretch is one point, whatever its rows."""
        stretch, points = self.stretch_of(began), self.curve.points
        # The first episodes to end are the luckiest or the unluckiest, so the first point waits for one for each copy.
        is_biased = len(points) == 1 and points[0].episodes < self.args.num_envs
        self.curve.add(step, mean, episodes, joins_last=is_biased or stretch == self.last_stretch)
        self.last_stretch = stretch

    def state_dict(self) -> dict[str, Any]:
        points = [tuple(point) for point in self.curve.points]
        return {"curve": points, "plateau_at": self.plateau_at, "last_stretch": self.last_stretch}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.curve, self.plateau_at = Curve(state.get("curve", ())), state.get("plateau_at", 0)
        self.last_stretch = state.get("last_stretch", -math.inf)


def budget_warning(roles: Roles) -> str | None:
    """For a script with a `WarmUp`, which from then on updates at each multiple of its `UpdatePeriod`."""
    args, starts = roles.args, roles.value(Role.WARM_UP)
    if starts is None:
        return None

    def iteration_reaching(step: float) -> int:
        """The step at which it ends."""
        return max(math.ceil(step / args.num_envs), 1) * args.num_envs

    first, last = iteration_reaching(starts), iteration_reaching(args.total_timesteps)
    flags = f"{spell(roles.names(Role.WARM_UP)[0])} {starts}"
    if period := roles.value(Role.UPDATE_PERIOD):
        flags += f" or {spell(roles.names(Role.UPDATE_PERIOD)[0])} {period:g}" * (first <= last)
        period *= roles.value(Role.UPDATE_DELAY, 1)
        first = iteration_reaching((math.floor((first - args.num_envs) / period) + 1) * period)
    if first <= last:
        return None
    return (
        f"This run makes no update, so it scores an untrained policy: the first would come at step {first:,}. "
        f"Raise --total-timesteps {args.total_timesteps}, or lower {flags}."
    )


def count_updates(parts: Mapping[str, Any]) -> int | None:
    """The steps of the optimiser that has taken most. None if no part is one that counts them."""
    counts = [int(part.state_dict()["steps"]) for part in parts.values() if isinstance(part, Adam)]
    for part in parts.values():
        if isinstance(part, torch.optim.Optimizer):
            counts += [int(state["step"]) for state in part.state.values() if "step" in state]
    return max(counts, default=None)
