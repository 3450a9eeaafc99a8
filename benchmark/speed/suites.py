"""What is measured: each suite's sizes, contenders and targets."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ..commands.scripts import self_contained_scripts
from . import peers
from .machine import usable_cores
from .workers.sampling import full_capacity

# These measure a CPU, whatever the device.
CPU_ONLY = ("compat", "ranks", "asynchrony", "cores")
# Scripts whose defaults take minutes. A shorter run only gives compiling a larger share.
SHORTENED = {
    "drqv2_gpu": "--total-timesteps 6000",
    "maddpg_swarm_gpu": "--total-timesteps 32000",
    "mappo_gpu": "--total-timesteps 500000",
    "mappo_rnn_gpu": "--total-timesteps 200000",
    "ppo_explore_gpu": "--total-timesteps 500000",
    "ppo_pixels_gpu": "--total-timesteps 40000",
    "qmix_gpu": "--total-timesteps 128000",
}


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

    def suites(self) -> list[str]:
        return [name for name in SUITES if not (self.cuda and name in CPU_ONLY)]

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


def _label(agents: int) -> str:
    return f"{agents} agent{'s' * (agents != 1)}"


def _by_agents(plan: Plan, default: tuple[int, ...], arguments: Callable[[int], dict[str, Any]]) -> list[Case]:
    return [Case(_label(n), {"agents": n, **arguments(n)}) for n in sorted(set(plan.agents or default))]


def _targets(ratio: float, *agents: int) -> dict[str, float]:
    return {_label(n): ratio for n in agents}


def _execution_modes(plan: Plan, worker: str) -> list[Contender]:
    """On a CPU the last has no flag, and is named for no mode."""
    modes = ("eager", "capture", "graph") if plan.cuda else ("eager", "auto")
    return [
        Contender(f"GatherRL {mode}".removesuffix(" auto"), worker, {"device": plan.device, "execution": mode})
        for mode in modes
    ]


def _against(ours: list[Contender], other: str, targets: dict[str, float]) -> list[Comparison]:
    """Targets are for the last of our modes, which is what a run with no flag gets."""
    return [Comparison(contender.name, other, targets if contender is ours[-1] else {}) for contender in ours]


def _over_eager(ours: list[Contender]) -> list[Comparison]:
    return _against(ours[1:], ours[0].name, {})


def training(plan: Plan) -> Suite:
    """MADDPG with `--preset original`."""
    ours = _execution_modes(plan, ".training:ours")

    def length(agents: int) -> dict[str, Any]:
        return {"rounds": max(5, 120 // agents) * (4 if plan.cuda else 1)}

    return Suite(
        "a round of MADDPG in float32: 100 environment steps and one update of every agent",
        _by_agents(plan, (3, 12, 48) if plan.cuda else (3, 6, 12), length),
        [*ours, Contender("BenchMARL", ".training:benchmarl", peer=peers.BENCHMARL)],
        [*_against(ours, "BenchMARL", _targets(5, 3) | _targets(4, 6, 12)), *_over_eager(ours)],
        plotted=True,
    )


def sampling(plan: Plan) -> Suite:
    """Uniform draws from a full replay buffer."""
    device = {"device": plan.device}
    fresh = Contender("GatherRL", ".sampling:ours", device | {"reuse_output": False})
    reused = Contender("GatherRL out=", ".sampling:ours", device | {"reuse_output": True})
    targets = {
        "cpprb": _targets(1, 3, 12, 48),
        "torchrl": _targets(2, 3, 12, 48),
        "Plain copy": {} if plan.cuda else _targets(1 / 1.5, 48),
    }
    return Suite(
        "sampling 1,024 joint transitions",
        _by_agents(plan, (3, 12, 48), lambda n: {"capacity": full_capacity(n)}),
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
    ours = _execution_modes(plan, ".stepping:ours")
    targets = _targets(3, 3, 12, 48)
    return Suite(
        "a step of 1,024 simple_spread environments (128 from 48 agents up), resets included",
        _by_agents(plan, (3, 12, 48), lambda n: {"num_envs": 1024 if n < 48 else 128}),
        [
            *ours,
            Contender("VMAS", ".stepping:vmas", peer=peers.VMAS),
            Contender("JaxMARL", ".stepping:jaxmarl", peer=peers.JAXMARL),
        ],
        [*_against(ours, "VMAS", targets), *_against(ours, "JaxMARL", targets), *_over_eager(ours)],
    )


def ppo(plan: Plan) -> Suite:
    """PPO on CartPole."""
    ours = _execution_modes(plan, ".ppo:ours")
    wide, narrow = "256 environments × 32 steps", "4 × 128"
    return Suite(
        "10,000 steps of PPO on CartPole in float32, updates included",
        [
            Case(wide, {"num_envs": 256, "num_steps": 32, "rollouts": 16}),
            Case(narrow, {"num_envs": 4, "num_steps": 128, "rollouts": 48}),
        ],
        [
            *ours,
            Contender("rejax", ".ppo:rejax", peer=peers.REJAX),
            Contender("Stable-Baselines3", ".ppo:stable_baselines3", peer=peers.SB3),
        ],
        [
            *_against(ours, "rejax", {wide: 1.3, narrow: 1.3}),
            *_against(ours, "Stable-Baselines3", {narrow: 8}),
            *_over_eager(ours),
        ],
    )


def cores(plan: Plan) -> Suite:
    """The same, with both sides on two cores."""
    suite = ppo(plan)
    ours, theirs = suite.contenders[-3:-1]
    comparisons = _against([ours], theirs.name, {case.label: 1 for case in suite.cases})
    return replace(suite, contenders=[ours, theirs], comparisons=comparisons, threads=2)


def defaults(plan: Plan) -> Suite:
    """Each script as it is shipped, from the start of its process, with every core."""
    ours = _execution_modes(plan, ".script:whole_run")
    ours = [ours[0], replace(ours[-1], name="GatherRL", arguments=ours[-1].arguments | {"execution": "auto"})]
    cases = [
        Case(
            f"{name} {SHORTENED.get(name, '')}".strip(),
            {"script": name, "flags": f"--no-progress {SHORTENED.get(name, '')}"},
        )
        for name in self_contained_scripts()
    ]
    comparisons = _against(ours[1:], ours[0].name, {case.label: 1 for case in cases} | {"maddpg_gpu": 2.5})
    unit = "a whole run, start-up with empty caches, evaluations and export included"
    return Suite(unit, cases, ours, comparisons, threads=usable_cores(), repeats=1)


def scaling(plan: Plan) -> Suite:
    """PPO with more and more environments, and minibatches of one size."""
    ours = _execution_modes(plan, ".ppo:ours")

    def size(count: int) -> dict[str, Any]:
        return {"num_envs": count, "num_minibatches": count // 250, "rollouts": max(1, 8000 // count)}

    fixed = {"num_steps": 8, "with_memory": True}
    return Suite(
        "10,000 steps of PPO on CartPole, with the process's peak memory",
        [Case(f"{count:,} environments", size(count) | fixed) for count in (1_000, 10_000, 100_000)],
        ours,
        _over_eager(ours),
    )


def ippo(plan: Plan) -> Suite:
    """JaxMARL's IPPO is not in its package. It runs at 0.28 times rejax's CartPole speed, so rejax stands in."""
    ours, label = _execution_modes(plan, ".teams:ippo"), "16 environments × 128 steps"
    yardstick = Contender("rejax on CartPole", ".ppo:rejax", {"num_envs": 256, "num_steps": 32}, peers.REJAX)
    return Suite(
        "10,000 environment steps in float32, updates included",
        [Case(label, {"rollouts": 16})],
        [*ours, yardstick],
        _against(ours, yardstick.name, {label: 1.3 * 0.28}),
    )


def swarm(plan: Plan) -> Suite:
    """How the swarm script's update grows with the agents."""
    many, few = (Contender(_label(n), ".teams:swarm_update", {"agents": n}) for n in (48, 12))
    case = Case("No flags", {"device": plan.device})
    return Suite("an update of the swarm script", [case], [many, few], _against([many], few.name, {case.label: 1 / 5}))


def compat(plan: Plan) -> Suite:
    """The NumPy buffer beside a list."""
    arrays = Contender("compat.ReplayBuffer", ".compat:sample", {"as_list": False})
    return Suite(
        "sampling 1,024 of one agent's million transitions",
        _by_agents(plan, (3,), lambda n: {"capacity": 10**6}),
        [arrays, Contender("A list", ".compat:sample", {"as_list": True})],
        _against([arrays], "A list", _targets(20, 3)),
    )


def population(plan: Plan) -> Suite:
    """Many small PPO runs in one process, beside one."""
    single, label = _execution_modes(plan, ".ppo:ours"), "4 environments × 128 steps"
    many = [
        replace(
            each,
            name=each.name.replace("GatherRL", "32 members"),
            arguments=each.arguments | {"members": 32, "rollouts": 8},
        )
        for each in single
    ]
    return Suite(
        "10,000 steps of PPO on CartPole in float32, summed over members, updates included",
        [Case(label, {"num_envs": 4, "num_steps": 128, "rollouts": 48})],
        [*many, *single],
        [*_against(many, single[0].name, {label: 10}), *_against(many, single[-1].name, {label: 2})],
    )


def _off_policy_cases(**arguments: Any) -> list[Case]:
    return [Case(name.upper(), {"algorithm": name, **arguments}) for name in ("dqn", "td3", "sac")]


def updates(plan: Plan) -> Suite:
    """DQN's, TD3's and SAC's update."""
    ours, cases = _execution_modes(plan, ".off_policy:our_update"), _off_policy_cases()
    theirs = Contender("Stable-Baselines3", ".off_policy:their_update", peer=peers.SB3)
    return Suite(
        "an update of 256×256 networks on 256 transitions, in float32",
        cases,
        [*ours, theirs],
        _against(ours, theirs.name, {case.label: 4 for case in cases}),
    )


def solving(plan: Plan) -> Suite:
    """From the first step to a good policy, each side with its own tuned settings."""
    cases = _off_policy_cases(repeats=plan.repeats)
    ours = Contender("GatherRL", ".off_policy:ours_to_score", {"device": plan.device})
    theirs = Contender("Stable-Baselines3", ".off_policy:theirs_to_score", peer=peers.SB3)
    return Suite(
        "training until the score is first reached, evaluation left out",
        cases,
        [ours, theirs],
        _against([ours], theirs.name, {case.label: 3 for case in cases}),
    )


def priorities(plan: Plan) -> Suite:
    """Prioritised replay at several capacities."""
    ours = _execution_modes(plan, ".priorities:ours")
    return Suite(
        "drawing 256 transitions by priority, and updating their priorities",
        [Case(f"{capacity:,} entries", {"capacity": capacity}) for capacity in (10**4, 10**6, 10**7)],
        [*ours, Contender("torchrl", ".priorities:torchrl", peer=peers.TORCHRL)],
        _against(ours, "torchrl", {"1,000,000 entries": 1}),
    )


def ranks(plan: Plan) -> Suite:
    """The same run on two single-thread CPU ranks and on one."""
    two = Contender("Two ranks", ".two_cores:train", {"ranks": 2, "cores": 2})
    one = Contender("One rank", ".two_cores:train", {"cores": 1})
    runs = {
        "PPO": ("ppo_gpu", "--num-envs 4096", 4 * 4096 * 32),
        "MAPPO": ("mappo_gpu", "--num-envs 2048", 4 * 2048 * 16),
        "MADDPG": (
            "maddpg_gpu",
            "--env-kwargs N=6 --batch-size 4096 --steps-per-update 256 --learning-starts 0",
            7_680,
        ),
    }
    return Suite(
        "10,000 environment steps, updates included, eager",
        [
            Case(label, {"script": script, "flags": flags, "interval": interval, "repeats": plan.repeats})
            for label, (script, flags, interval) in runs.items()
        ],
        [two, one],
        _against([two], one.name, dict.fromkeys(runs, 1.6)),
    )


def asynchrony(plan: Plan) -> Suite:
    """IMPALA on simulators that sleep, with and without lockstep."""
    flags = "--env-id gpu_benchmark.studies.slow_cartpole:SlowCartPole --num-envs 16"
    free = Contender("Asynchronous", ".two_cores:train", {"flags": flags, "interval": 8192})
    locked = Contender("Lockstep", ".two_cores:train", {"flags": f"{flags} --no-async", "interval": 2048})
    case = Case("16 workers", {"script": "impala_gpu", "cores": 2, "repeats": plan.repeats})
    comparisons = _against([free], locked.name, {case.label: 2.5})
    return Suite("10,000 steps of IMPALA on two cores, updates included", [case], [free, locked], comparisons)


def atari(plan: Plan) -> Suite:
    """PPO from Pong's pixels."""
    ours = Contender("GatherRL", ".atari:ours", {"device": plan.device})
    theirs = Contender("Stable-Baselines3", ".atari:stable_baselines3", peer=peers.SB3_ATARI)
    case = Case("8 environments × 128 steps", {})
    unit = "1,000 steps of PPO on Pong in float32, updates included"
    return Suite(unit, [case], [ours, theirs], _against([ours], theirs.name, {}))


# Suites run in this order, so under a time limit the last are the ones left out.
SUITES: dict[str, Callable[[Plan], Suite]] = {
    suite.__name__: suite
    for suite in (
        training,
        ppo,
        updates,
        sampling,
        stepping,
        population,
        priorities,
        ippo,
        swarm,
        scaling,
        compat,
        solving,
        ranks,
        asynchrony,
        atari,
        cores,
        defaults,
    )
}


def build(name: str, plan: Plan) -> Suite:
    """The suite as it will run: without the peers where they are unwanted, or cannot use the device."""
    suite = SUITES[name](plan)
    contenders = [each for each in suite.contenders if each.peer is None or (plan.peers and not plan.cuda)]
    names = {contender.name for contender in contenders}
    comparisons = [comparison for comparison in suite.comparisons if comparison.other in names]
    return replace(suite, contenders=contenders, comparisons=comparisons)
