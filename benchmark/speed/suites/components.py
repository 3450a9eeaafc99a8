"""The suites that time a buffer or an environment alone."""

from .. import peers
from ..workers.sampling import full_capacity
from .description import (
    Case,
    Comparison,
    Contender,
    Plan,
    Suite,
    against,
    by_agents,
    execution_modes,
    over_eager,
    targets_for,
)


def sampling(plan: Plan) -> Suite:
    """Uniform draws from a full replay buffer."""
    device = {"device": plan.device}
    fresh = Contender("GatherRL", ".sampling:ours", device | {"reuse_output": False})
    reused = Contender("GatherRL out=", ".sampling:ours", device | {"reuse_output": True})
    targets = {
        "cpprb": targets_for(1, 3, 12, 48),
        "torchrl": targets_for(2, 3, 12, 48),
        "Plain copy": {} if plan.cuda else targets_for(1 / 1.5, 48),
    }
    return Suite(
        "sampling 1,024 joint transitions",
        by_agents(plan, (3, 12, 48), lambda n: {"capacity": full_capacity(n)}),
        [
            reused,
            fresh,
            Contender("cpprb", ".sampling:cpprb", peer=peers.CPPRB),
            Contender("torchrl", ".sampling:torchrl", peer=peers.TORCHRL),
            Contender("Plain copy", ".sampling:plain_copy", device),
        ],
        [Comparison(reused.name, other, wanted) for other, wanted in targets.items()]
        + [Comparison(fresh.name, other) for other in targets],
    )


def stepping(plan: Plan) -> Suite:
    """simple_spread's steps and resets."""
    ours = execution_modes(plan, ".stepping:ours")
    targets = targets_for(3, 3, 12, 48)
    return Suite(
        "a step of 1,024 simple_spread environments (128 from 48 agents up), resets included",
        by_agents(plan, (3, 12, 48), lambda n: {"num_envs": 1024 if n < 48 else 128}),
        [
            *ours,
            Contender("VMAS", ".stepping:vmas", peer=peers.VMAS),
            Contender("JaxMARL", ".stepping:jaxmarl", peer=peers.JAXMARL),
        ],
        [*against(ours, "VMAS", targets), *against(ours, "JaxMARL", targets), *over_eager(ours)],
    )


def priorities(plan: Plan) -> Suite:
    """Prioritised replay at several capacities."""
    ours = execution_modes(plan, ".priorities:ours")
    return Suite(
        "drawing 256 transitions by priority, and updating their priorities",
        [Case(f"{capacity:,} entries", {"capacity": capacity}) for capacity in (10**4, 10**6, 10**7)],
        [*ours, Contender("torchrl", ".priorities:torchrl", peer=peers.TORCHRL)],
        against(ours, "torchrl", {"1,000,000 entries": 1}),
    )


def compat(plan: Plan) -> Suite:
    """The NumPy buffer beside a list."""
    arrays = Contender("compat.ReplayBuffer", ".compat:sample", {"as_list": False})
    return Suite(
        "sampling 1,024 of one agent's million transitions",
        by_agents(plan, (3,), lambda n: {"capacity": 10**6}),
        [arrays, Contender("A list", ".compat:sample", {"as_list": True})],
        against([arrays], "A list", targets_for(20, 3)),
    )
