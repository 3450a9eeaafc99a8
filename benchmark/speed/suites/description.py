"""What a suite is made of, and the pieces that several suites share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .. import peers


@dataclass(frozen=True)
class Plan:
    """The choices of the command line that shape a suite."""

    device: str = "cpu"
    agents: tuple[int, ...] = ()
    repeats: int = 5
    peers: bool = True

    @property
    def cuda(self) -> bool:
        return self.device.startswith("cuda")

    def key(self, suite: str) -> str:
        """The name of a suite's results, so that a GPU run never replaces the CPU's tables."""
        return f"{suite}-cuda" if self.cuda else suite


@dataclass(frozen=True)
class Case:
    """One size of a suite's work, and one column of its tables. Every worker receives `arguments`."""

    label: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Contender:
    """One row of a suite's table. `worker` is ".module:function", and receives `arguments` after the case's."""

    name: str
    worker: str
    arguments: dict[str, Any] = field(default_factory=dict)
    peer: peers.Peer | None = None


@dataclass(frozen=True)
class Comparison:
    """How many times as fast `ours` is as `other`. `targets` holds the least wanted ratio by the case's label."""

    ours: str
    other: str
    targets: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Suite:
    """The same work, done by several contenders at several sizes."""

    unit: str
    """The work that a worker's seconds are for, to follow the words "Milliseconds for"."""
    cases: list[Case]
    contenders: list[Contender]
    comparisons: list[Comparison]
    plotted: bool = False
    """Whether to plot time against the cases' `agents`."""
    threads: int | None = None
    repeats: int | None = None
    """These two, if set, take the place of the command's flags."""


def label_of(agents: int) -> str:
    return f"{agents} agent{'s' * (agents != 1)}"


def by_agents(plan: Plan, default: tuple[int, ...], arguments: Callable[[int], dict[str, Any]]) -> list[Case]:
    return [Case(label_of(n), {"agents": n, **arguments(n)}) for n in sorted(set(plan.agents or default))]


def targets_for(ratio: float, *agents: int) -> dict[str, float]:
    return {label_of(n): ratio for n in agents}


def execution_modes(plan: Plan, worker: str) -> list[Contender]:
    """On a CPU the last has no flag, and is named for no mode."""
    modes = ("eager", "capture", "graph") if plan.cuda else ("eager", "auto")
    return [
        Contender(f"GatherRL {mode}".removesuffix(" auto"), worker, {"device": plan.device, "execution": mode})
        for mode in modes
    ]


def against(ours: list[Contender], other: str, targets: dict[str, float]) -> list[Comparison]:
    """Targets are for the last of our modes, which is what a run with no flag gets."""
    return [Comparison(contender.name, other, targets if contender is ours[-1] else {}) for contender in ours]


def over_eager(ours: list[Contender]) -> list[Comparison]:
    return against(ours[1:], ours[0].name, {})
