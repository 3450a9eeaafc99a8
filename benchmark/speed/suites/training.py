"""The suites that time a script as it trains."""

from dataclasses import replace
from typing import Any

from gpu_algos import task_presets
from gpu_envs.cores import usable_cores

from ...commands.scripts import self_contained_scripts
from .. import peers
from .description import (
    Case,
    Contender,
    Plan,
    Suite,
    against,
    by_agents,
    execution_modes,
    label_of,
    over_eager,
    targets_for,
)

# Scripts whose short runs take minutes. A shorter run only gives compiling a larger share.
SHORTENED = {
    "drqv2_gpu": "--total-timesteps 6000",
    "maddpg_swarm_gpu": "--total-timesteps 32000",
    "mappo_gpu": "--total-timesteps 500000",
    "mappo_rnn_gpu": "--total-timesteps 200000",
    "ppo_explore_gpu": "--total-timesteps 500000",
    "ppo_pixels_gpu": "--total-timesteps 40000",
    "qmix_gpu": "--total-timesteps 128000",
}


def training(plan: Plan) -> Suite:
    """MADDPG with `--preset original`."""
    ours = execution_modes(plan, ".training:ours")

    def length(agents: int) -> dict[str, Any]:
        return {"rounds": max(5, 120 // agents) * (4 if plan.cuda else 1)}

    return Suite(
        "a round of MADDPG in float32: 100 environment steps and one update of every agent",
        by_agents(plan, (3, 12, 48) if plan.cuda else (3, 6, 12), length),
        [*ours, Contender("BenchMARL", ".training:benchmarl", peer=peers.BENCHMARL)],
        [*against(ours, "BenchMARL", targets_for(5, 3) | targets_for(4, 6, 12)), *over_eager(ours)],
        plotted=True,
    )


def pendulum(plan: Plan) -> Suite:
    """SAC, TD3 and PPO on Pendulum, beside the fastest peers on a CPU."""
    ours = execution_modes(plan, ".pendulum:ours")[-1]
    rounded = replace(ours, name=f"{ours.name} bf16", arguments=ours.arguments | {"precision": "bf16"})
    cases = [
        Case("SAC, 64 wide", {"algorithm": "sac", "width": 64, "batch_size": 128, "steps": 3000}),
        Case("TD3, 64 wide", {"algorithm": "td3", "width": 64, "batch_size": 128, "steps": 3000}),
        Case("SAC, 256 wide", {"algorithm": "sac", "width": 256, "batch_size": 256, "steps": 200}),
        Case("PPO, 4 × 128", {"algorithm": "ppo", "num_envs": 4, "num_steps": 128, "steps": 204_800}),
        Case("PPO, 256 × 32", {"algorithm": "ppo", "num_envs": 256, "num_steps": 32, "steps": 204_800}),
    ]
    labels = [case.label for case in cases]
    theirs = [
        Contender("RLtools", ".pendulum:rltools", peer=peers.RLTOOLS),
        Contender("SBX", ".pendulum:sbx", peer=peers.SBX),
    ]
    comparisons = against([ours], "RLtools", dict(zip(labels, (1.2, 1.2, 1.24, 1.0, 1.3), strict=True)))
    comparisons += against([rounded], "RLtools", dict.fromkeys(labels, 1.6)) + against([ours], "SBX", {})
    return Suite("1,000 steps on Pendulum, updates included", cases, [ours, rounded, *theirs], comparisons)


def ppo(plan: Plan) -> Suite:
    """PPO on CartPole."""
    ours = execution_modes(plan, ".ppo:ours")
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
            *against(ours, "rejax", {wide: 1.3, narrow: 1.3}),
            *against(ours, "Stable-Baselines3", {narrow: 8}),
            *over_eager(ours),
        ],
    )


def cores(plan: Plan) -> Suite:
    """The same, with both sides on two cores."""
    suite = ppo(plan)
    ours, theirs = suite.contenders[-3:-1]
    comparisons = against([ours], theirs.name, {case.label: 1 for case in suite.cases})
    return replace(suite, contenders=[ours, theirs], comparisons=comparisons, threads=2)


def short_preset(script: str) -> str:
    return "--preset short" * ("short" in task_presets(script))


def defaults(plan: Plan) -> Suite:
    """A short run of each script, from the start of its process, with every core."""
    ours = execution_modes(plan, ".script:whole_run")
    ours = [ours[0], replace(ours[-1], name="GatherRL", arguments=ours[-1].arguments | {"execution": "auto"})]
    cases = [
        Case(
            f"{name} {SHORTENED.get(name, '')}".strip(),
            {"script": name, "flags": f"--no-progress {short_preset(name)} {SHORTENED.get(name, '')}"},
        )
        for name in self_contained_scripts()
    ]
    comparisons = against(ours[1:], ours[0].name, {case.label: 1 for case in cases} | {"maddpg_gpu": 2.5})
    unit = "a whole run, start-up with empty caches, evaluations and export included"
    return Suite(unit, cases, ours, comparisons, threads=usable_cores(), repeats=1)


def scaling(plan: Plan) -> Suite:
    """PPO with more and more environments, and minibatches of one size."""
    ours = execution_modes(plan, ".ppo:ours")

    def size(count: int) -> dict[str, Any]:
        return {"num_envs": count, "num_minibatches": count // 250, "rollouts": max(1, 8000 // count)}

    fixed = {"num_steps": 8, "with_memory": True}
    return Suite(
        "10,000 steps of PPO on CartPole, with the process's peak memory",
        [Case(f"{count:,} environments", size(count) | fixed) for count in (1_000, 10_000, 100_000)],
        ours,
        over_eager(ours),
    )


def ippo(plan: Plan) -> Suite:
    """JaxMARL's IPPO is not in its package. It runs at 0.28 times rejax's CartPole speed, so rejax stands in."""
    ours, label = execution_modes(plan, ".teams:ippo"), "16 environments × 128 steps"
    yardstick = Contender("rejax on CartPole", ".ppo:rejax", {"num_envs": 256, "num_steps": 32}, peers.REJAX)
    return Suite(
        "10,000 environment steps in float32, updates included",
        [Case(label, {"rollouts": 16})],
        [*ours, yardstick],
        against(ours, yardstick.name, {label: 1.3 * 0.28}),
    )


def swarm(plan: Plan) -> Suite:
    """How the swarm script's update grows with the agents."""
    many, few = (Contender(label_of(n), ".teams:swarm_update", {"agents": n}) for n in (48, 12))
    case = Case("No flags", {"device": plan.device})
    return Suite("an update of the swarm script", [case], [many, few], against([many], few.name, {case.label: 1 / 5}))


def population(plan: Plan) -> Suite:
    """Many small PPO runs in one process, beside one."""
    single, label = execution_modes(plan, ".ppo:ours"), "4 environments × 128 steps"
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
        [*against(many, single[0].name, {label: 10}), *against(many, single[-1].name, {label: 2})],
    )


def off_policy_cases(**arguments: Any) -> list[Case]:
    return [Case(name.upper(), {"algorithm": name, **arguments}) for name in ("dqn", "td3", "sac")]


def updates(plan: Plan) -> Suite:
    """DQN's, TD3's and SAC's update."""
    ours, cases = execution_modes(plan, ".off_policy:our_update"), off_policy_cases()
    theirs = Contender("Stable-Baselines3", ".off_policy:their_update", peer=peers.SB3)
    return Suite(
        "an update of 256×256 networks on 256 transitions, in float32",
        cases,
        [*ours, theirs],
        against(ours, theirs.name, {case.label: 4 for case in cases}),
    )


def solving(plan: Plan) -> Suite:
    """From the first step to a good policy, each side with its own tuned settings."""
    cases = off_policy_cases(repeats=plan.repeats)
    ours = Contender("GatherRL", ".off_policy:ours_to_score", {"device": plan.device})
    theirs = Contender("Stable-Baselines3", ".off_policy:theirs_to_score", peer=peers.SB3)
    return Suite(
        "training until the score is first reached, evaluation left out",
        cases,
        [ours, theirs],
        against([ours], theirs.name, {case.label: 3 for case in cases}),
    )


def ranks(plan: Plan) -> Suite:
    """The same run on two single-thread CPU ranks and on one."""
    two = Contender("Two ranks", ".script:on_cores", {"ranks": 2, "cores": 2})
    one = Contender("One rank", ".script:on_cores", {"cores": 1})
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
        against([two], one.name, dict.fromkeys(runs, 1.6)),
    )


def asynchrony(plan: Plan) -> Suite:
    """IMPALA on simulators that sleep, with and without lockstep."""
    flags = "--env-id gpu_benchmark.studies.slow_cartpole:SlowCartPole --num-envs 16"
    free = Contender("Asynchronous", ".script:on_cores", {"flags": flags, "interval": 8192})
    locked = Contender("Lockstep", ".script:on_cores", {"flags": f"{flags} --no-async", "interval": 2048})
    case = Case("16 workers", {"script": "impala_gpu", "cores": 2, "repeats": plan.repeats})
    comparisons = against([free], locked.name, {case.label: 2.5})
    return Suite("10,000 steps of IMPALA on two cores, updates included", [case], [free, locked], comparisons)


def atari(plan: Plan) -> Suite:
    """PPO from Pong's pixels."""
    ours = Contender("GatherRL", ".atari:ours", {"device": plan.device})
    theirs = Contender("Stable-Baselines3", ".atari:stable_baselines3", peer=peers.SB3_ATARI)
    case = Case("8 environments × 128 steps", {})
    unit = "1,000 steps of PPO on Pong in float32, updates included"
    return Suite(unit, [case], [ours, theirs], against([ours], theirs.name, {}))
