"""The plot of time against agent count."""

from pathlib import Path
from statistics import median

from .measure import Measurements
from .suites.description import Suite


def plot(suite: Suite, measurements: Measurements, hardware: str, path: Path) -> bool:
    """Draw a line for each contender, with bars over its repeats. False if nothing was measured."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    agents = {case.label: case.arguments["agents"] for case in suite.cases}
    for contender in suite.contenders:
        repeats = {n: measurements[label][contender.name].seconds for label, n in agents.items()}
        points = [(n, 1000 * median(s), 1000 * min(s), 1000 * max(s)) for n, s in repeats.items() if s]
        if points:
            counts, middle, low, high = zip(*points, strict=True)
            (line,) = axes.plot(counts, middle, "s--" if contender.peer else "o-", label=contender.name)
            axes.vlines(counts, low, high, color=line.get_color())
    if not axes.lines:
        return False

    axes.set(xscale="log", yscale="log", xlabel="Agents", ylabel="Milliseconds (lower is faster)")
    axes.set_title(f"Time for {suite.unit}\n{hardware}", fontsize="medium", wrap=True)
    axes.set_xticks(list(agents.values()))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)
    return True
