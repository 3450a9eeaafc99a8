"""A population's members: their flags, and their own columns in its rows."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

PREFIX = "members/"


class Members:
    """`flags` has, for each member, the flags that a run of it alone would have otherwise."""

    def __init__(self, flags: Sequence[Mapping[str, Any]]) -> None:
        self.flags = flags
        self.names = [f"{PREFIX}{number}" for number in range(len(flags))]
        self.totals: dict[str, tuple[Tensor, int]] = {}

    def add(self, values: Mapping[str, Tensor | float]) -> None:
        """Keep the values that have one entry for each member."""
        for name, value in values.items():
            if isinstance(value, Tensor) and value.shape == (len(self.names),):
                total, count = self.totals.get(name, (None, 0))
                self.totals[name] = (
                    value.detach().clone() if total is None else value.detach() + total.to(value),
                    count + 1,
                )

    def pop_columns(
        self, episodes: Sequence[Mapping[str, float]], scores: Sequence[Mapping[str, float]]
    ) -> dict[str, float]:
        means = {name: (total / count).tolist() for name, (total, count) in self.totals.items()}
        self.totals = {}
        columns: dict[str, float] = {}
        for number, member in enumerate(self.names):
            columns |= {f"{member}/charts/{name}": value for name, value in episodes[number].items()}
            columns |= {f"{member}/{name}": values[number] for name, values in means.items()}
            for name, value in scores[number].items() if scores else ():
                columns |= {f"{member}/eval/{name}": value} if name != "episodes" else {}
        return columns

    def state_dict(self) -> dict[str, tuple[Tensor, int]]:
        return self.totals

    def load_state_dict(self, state: Mapping[str, tuple[Tensor, int]]) -> None:
        self.totals = {name: (total.clone(), count) for name, (total, count) in state.items()}


def own_columns(row: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    own = {name.removeprefix(prefix): value for name, value in row.items() if name.startswith(prefix)}
    return {**{name: row[name] for name in ("step", "wall_seconds", "charts/SPS")}, **own}
