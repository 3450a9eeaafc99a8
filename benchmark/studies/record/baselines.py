"""What a mean return hides in the multi-agent tasks: each team's own progress, and where the listener ends up."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

import gpu_envs
from gpu_envs.builtin.particle.world import pick

from ...commands.evaluate.intervals import interval, mean_with_interval
from ...commands.report import tables
from .epidemic_rules import best_rules
from .scripted import nearest_landmark_return

EPISODES = 2000
Policy = Callable[[Tensor], Tensor]


def against_baselines(
    policy: Policy, env_id: str, kwargs: Mapping[str, Any], seed: int, episodes: int
) -> dict[str, Any]:
    """The scripted return, or each team's when trained and when random while all others draw uniform actions."""
    if env_id == "simple_spread":
        return {"scripted": nearest_landmark_return(dict(kwargs), episodes)}
    if env_id.startswith("miniwob:") and kwargs.get("actions") != "all":
        return {"random_success": random_success(env_id, episodes, **kwargs)}
    if env_id == "epidemic_economy":
        rules = best_rules(kwargs, episodes)
        return {"scripted": max(score for score, _ in rules.values()), "rules": rules}
    with_opponents = ("simple_tag", "simple_adversary", "simple_speaker_listener", "tag_continuous")
    if env_id not in with_opponents or kwargs.get("continuous_actions") is False:
        return {}
    agents = gpu_envs.make(env_id, **kwargs).agents
    assert agents is not None

    def score(team: str, trained: bool) -> float:
        members = torch.tensor([name == team for name in agents.teams])

        def act(obs: Tensor) -> Tensor:
            action = policy(obs)
            return torch.where(members[:, None] & trained, action, torch.rand_like(action))

        return gpu_envs.evaluate(act, env_id, episodes, "cpu", kwargs, 1000 + seed).returns[:, members].mean().item()

    scores = {
        f"return of team `{team}`": [score(team, True), score(team, False)] for team in dict.fromkeys(agents.teams)
    }
    if env_id == "simple_speaker_listener":
        policies: list[Policy] = [policy, lambda obs: torch.rand_like(policy(obs))]
        scores["last distance to the landmark"] = [last_distance(each, kwargs, 1000 + seed) for each in policies]
    return {"trained_and_random": scores}


class RandomClicks:
    extra_inputs: ClassVar = {"action_mask": None}

    def __call__(self, obs: Tensor, action_mask: Tensor) -> Tensor:
        return (torch.rand(action_mask.shape) + action_mask).argmax(1)


@functools.cache
def random_success(env_id: str, episodes: int, **kwargs: Any) -> float:
    return gpu_envs.evaluate(RandomClicks(), env_id, episodes, "cpu", kwargs).summary()["success"]


def last_distance(policy: Policy, kwargs: Mapping[str, Any], seed: int) -> float:
    env = gpu_envs.make("simple_speaker_listener", EPISODES, **{**kwargs, "max_cycles": kwargs["max_cycles"] + 1})
    assert isinstance(env, gpu_envs.BatchedEnv)
    obs, _ = env.reset(seed=seed)
    for _ in range(kwargs["max_cycles"]):
        obs = env.step(policy(obs))[0]
    return (
        (pick(env.state["landmarks"], env.state["goal"])[:, 0] - env.state["position"][:, 1]).norm(dim=1).mean().item()
    )


def rules_table(runs_by_task: Mapping[str, list[dict[str, Any]]]) -> str:
    rows = []
    for runs in runs_by_task.values():
        for name, (score, (threshold, above, below, subsidy)) in runs[0].get("rules", {}).items():
            switch = f" while over {threshold:.2%} are infected, else {below + 1}" * (name == "threshold")
            rows.append((f"Stringency {above + 1}{switch}; subsidy {subsidy + 1}", f"{score:.1f}"))
    return tables.table(["The best constant and the best threshold rule", "Return"], rows) if rows else ""


def table(runs_by_task: Mapping[str, list[dict[str, Any]]]) -> str:
    rows = []
    for task, runs in runs_by_task.items():
        for measure in runs[0].get("trained_and_random", ()):
            trained, random = zip(*(run["trained_and_random"][measure] for run in runs), strict=True)
            (low, high), (their_low, their_high) = interval(trained), interval(random)
            apart = "no" if low <= their_high and their_low <= high else "yes"
            rows.append((f"{task}: {measure}", mean_with_interval(trained), mean_with_interval(random), apart))
    return tables.table(["Against random opponents", "Trained", "Random", "Intervals apart"], rows) if rows else ""
