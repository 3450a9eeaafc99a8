"""What is measured: each suite's sizes, contenders and targets."""

from collections.abc import Callable
from dataclasses import replace

from . import components, training
from .description import Plan, Suite

# These measure a CPU, whatever the device.
CPU_ONLY = ("pendulum", "compat", "ranks", "asynchrony", "cores")
# Suites run in this order, so under a time limit the last are the ones left out.
SUITES: dict[str, Callable[[Plan], Suite]] = {
    suite.__name__: suite
    for suite in (
        training.training,
        training.pendulum,
        training.ppo,
        training.updates,
        components.sampling,
        components.stepping,
        training.population,
        components.priorities,
        training.ippo,
        training.swarm,
        training.scaling,
        components.compat,
        training.solving,
        training.ranks,
        training.asynchrony,
        training.atari,
        training.cores,
        training.defaults,
    )
}


def names_for(plan: Plan) -> list[str]:
    return [name for name in SUITES if not (plan.cuda and name in CPU_ONLY)]


def build(name: str, plan: Plan) -> Suite:
    """The suite as it will run: without the peers where they are unwanted, or cannot use the device."""
    suite = SUITES[name](plan)
    contenders = [each for each in suite.contenders if each.peer is None or (plan.peers and not plan.cuda)]
    names = {contender.name for contender in contenders}
    comparisons = [comparison for comparison in suite.comparisons if comparison.other in names]
    return replace(suite, contenders=contenders, comparisons=comparisons)
