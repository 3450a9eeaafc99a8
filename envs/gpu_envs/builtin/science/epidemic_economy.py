"""epidemic_economy: regions weigh lockdowns against lives, and a planner subsidises their jobs."""

import math
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...errors import EnvError, require_count, require_number
from ...interface import Agents, BatchedEnv, State
from ..drawing import BLUE, DARK, GREEN, GREY, RED, Canvas
from .regions import illustrative_regions, read_regions

DAYS, STRINGENCY_DAYS, SUBSIDY_DAYS, LEVELS = 540, 28, 90, 10
COMPARTMENTS = ("susceptible", "infected", "recovered", "vaccinated", "dead")
RECOVERY = 1 / 10  # of the infected, each day
LOCKDOWN_EFFECT = 0.8  # the share of transmission that the highest stringency stops
HOSPITALS_FULL = 0.03  # the infected share above which fatality rises; at three times that, it has doubled
JOB_DAYS = 30  # the time constant of unemployment
JOBS_KEPT, SUBSIDY_COST = 0.5, 0.04  # at the highest subsidy: the share of job losses averted, and of output spent
SICK_LEAVE = 0.5
OBS_SIZE = 16


class EpidemicEconomy(BatchedEnv):
    """The planner is the last agent. docs/science.md has the equations. People are shares of their region."""

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str = "cpu",
        regions: str | Path | None = None,
        days_per_step: int = 1,
        delay: int = 14,
        travel: float = 0.02,
        vaccine_day: int = 270,
        max_days: int = DAYS,
    ) -> None:
        require_count("days_per_step", days_per_step)
        require_count("max_days", max_days)
        if SUBSIDY_DAYS % days_per_step or max_days % days_per_step:
            raise EnvError(f"days_per_step={days_per_step} must divide max_days and the planner's {SUBSIDY_DAYS} days.")
        require_count("delay", delay, minimum=0)
        require_number("delay", delay, 0, STRINGENCY_DAYS)
        require_number("travel", travel, 0, 1)
        require_count("vaccine_day", vaccine_day, minimum=0)
        self.regions = illustrative_regions() if regions is None else read_regions(regions)
        self.count = count = len(self.regions.names)
        names, teams = (*(f"region_{i}" for i in range(count)), "planner_0"), ("region",) * count + ("planner",)
        agents = Agents(names, teams, (OBS_SIZE,) * (count + 1), (LEVELS,) * (count + 1))
        observations = spaces.Box(-np.inf, np.inf, (count + 1, OBS_SIZE))
        actions = spaces.MultiDiscrete(list(agents.action_sizes))
        super().__init__(num_envs, device, observations, actions, max_days // days_per_step, agents)
        self.source_file = None if regions is None else str(Path(regions).expanduser())
        self.days_per_step, self.delay, self.travel, self.vaccine_day = days_per_step, delay, travel, vaccine_day
        self.max_days, self.render_fps = max_days, max(30 // days_per_step, 2)
        self.given = {
            name: torch.tensor(value, dtype=torch.float32, device=self.device)
            for name, value in self.regions.values.items()
        }
        self.weight = self.given["population"] / self.given["population"].sum()

    def national(self, x: Tensor) -> Tensor:
        """The mean over all people, [environments, regions] to [environments, 1]."""
        return (x * self.weight).sum(1, keepdim=True)

    def initial_state(self) -> State:
        """Each region's first infections are from half to twice its given share."""
        zeros = torch.zeros(self.num_envs, self.count, device=self.device)
        infected = self.given["infected"] * 2 ** (2 * torch.rand_like(zeros) - 1)
        state = dict.fromkeys((*COMPARTMENTS, "unemployed"), zeros)
        state |= {"susceptible": 1 - infected, "infected": infected}
        state |= dict.fromkeys(("level", "earlier_level"), zeros.long()) | {"held": zeros.long() + STRINGENCY_DAYS}
        return state | dict.fromkeys(("subsidy", "day"), zeros[:, :1].long())

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        """A masked action changes nothing."""
        wanted, subsidy = action.long().clamp(0, LEVELS - 1).split([self.count, 1], dim=1)
        changes = (state["held"] >= STRINGENCY_DAYS) & (wanted != state["level"])
        state = state | {
            "level": torch.where(changes, wanted, state["level"]),
            "earlier_level": torch.where(changes, state["level"], state["earlier_level"]),
            "held": state["held"].masked_fill(changes, 0),
            "subsidy": torch.where(state["day"] % SUBSIDY_DAYS == 0, subsidy, state["subsidy"]),
        }
        reward = torch.zeros_like(state["dead"])
        for _ in range(self.days_per_step):
            state, loss = self.one_day(state)
            reward = reward - loss
        return state, torch.cat([reward, self.national(reward)], dim=1), state["day"][:, 0] >= self.max_days

    def felt_stringency(self, state: State) -> Tensor:
        """That of `delay` days ago, from 0 to 1. No level lasts less than the delay, so two levels tell it."""
        return torch.where(state["held"] >= self.delay, state["level"], state["earlier_level"]) / (LEVELS - 1)

    def one_day(self, state: State) -> tuple[State, Tensor]:
        """The next day's state, and each region's loss in days of its normal output."""
        given, susceptible, infected = self.given, state["susceptible"], state["infected"]
        contacts = RECOVERY * given["r0"] * (1 - LOCKDOWN_EFFECT * self.felt_stringency(state))
        met = (1 - self.travel) * infected + self.travel * self.national(infected)
        infections = -susceptible * (-contacts * met).expm1()
        shots = torch.minimum(susceptible - infections, given["vaccination"] * (state["day"] >= self.vaccine_day))
        overload = ((infected / HOSPITALS_FULL - 1) / 2).clamp(0, 1)
        resolved = RECOVERY * infected
        deaths = resolved * given["fatality"] * (1 + overload)

        stringency, subsidy = state["level"] / (LEVELS - 1), state["subsidy"] / (LEVELS - 1)
        target = given["job_loss"] * stringency.square() * (1 - JOBS_KEPT * subsidy)
        unemployed = state["unemployed"] + (target - state["unemployed"]) / JOB_DAYS
        output = (1 - unemployed) * (1 - SICK_LEAVE * infected - state["dead"]) - SUBSIDY_COST * subsidy.square()
        return state | {
            "susceptible": susceptible - infections - shots,
            "infected": infected + infections - resolved,
            "recovered": state["recovered"] + (resolved - deaths),
            "vaccinated": state["vaccinated"] + shots,
            "dead": state["dead"] + deaths,
            "unemployed": unemployed,
            "held": (state["held"] + 1).clamp(max=STRINGENCY_DAYS),
            "day": state["day"] + 1,
        }, 365 * given["life_years"] * deaths + 1 - output

    def observe(self, state: State) -> Tensor:
        """Each entry is about −1 to 1. The planner sees the national mean of what the regions see."""
        given, infected = self.given, state["infected"]
        entries = [
            2 * state["susceptible"] - 1,
            (infected + 1e-6).log10() / 2 + 1.5,
            (10 * infected).tanh(),
            state["vaccinated"],
            10 * state["unemployed"] - 1,
            2 * state["level"] / (LEVELS - 1) - 1,
            2 * self.felt_stringency(state) - 1,
            state["held"] / STRINGENCY_DAYS,
            state["subsidy"] / (LEVELS - 1),
            4 * state["day"] / self.max_days - 2,
            (self.national(infected) + 1e-6).log10() / 2 + 1.5,
            given["r0"] - 2.5,
            given["r0"] * state["susceptible"] - 1,
            (5 * given["fatality"] * given["life_years"] + 0.01).log(),
            10 * given["job_loss"] - 3,
            200 * given["vaccination"] - 1,
        ]
        obs = torch.stack(torch.broadcast_tensors(*entries), dim=2)
        return torch.cat([obs, (obs * self.weight[:, None]).sum(1, keepdim=True)], dim=1)

    def info(self, state: State) -> dict[str, Tensor]:
        free = torch.cat([state["held"] >= STRINGENCY_DAYS, state["day"] % SUBSIDY_DAYS == 0], dim=1)
        now = torch.cat([state["level"], state["subsidy"]], dim=1)
        mask = free[..., None] | (now[..., None] == torch.arange(LEVELS, device=self.device))
        return {"action_mask": mask, "state": self.observe(state)[:, -1]}

    def scores(self, state: State) -> dict[str, Tensor]:
        return {"dead": self.national(state["dead"])[:, 0]}

    def render(self) -> np.ndarray:
        """For each region, a red disc with the area of the infected and a green one of the vaccinated, and a bar of
        its stringency. Along the top run the days, over the subsidy."""
        side, state = math.ceil(self.count**0.5), {name: value[0].tolist() for name, value in self.state.items()}
        canvas = Canvas(side / 2 + 0.3, centre=(side / 2, side / 2))
        for region in range(self.count):
            x, y = region % side + 0.5, side - region // side - 0.6
            canvas.disc((x, y), 0.36, GREY)
            canvas.disc((x, y), 0.36 * state["vaccinated"][region] ** 0.5, GREEN)
            canvas.disc((x, y), 0.36 * min(10 * state["infected"][region], 1) ** 0.5, RED)
            canvas.line([(x - 0.4, y - 0.45), (x - 0.32 + 0.08 * state["level"][region], y - 0.45)], 0.08, DARK)
        canvas.line([(0, side + 0.2), (side * state["day"][0] / self.max_days, side + 0.2)], 0.08, GREY)
        canvas.line([(0, side + 0.05), (side * state["subsidy"][0] / (LEVELS - 1), side + 0.05)], 0.08, BLUE)
        return canvas.frame()
