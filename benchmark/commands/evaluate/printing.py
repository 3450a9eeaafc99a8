"""An evaluation, as `gatherrl eval` prints it."""

from collections.abc import Sequence

import gpu_envs
from gpu_buffers.run.messages.numbers import digits

from .intervals import mean_with_interval


def print_scores(scores: gpu_envs.Evaluation, env_id: str, repeated: bool, own: Sequence[bool] = ()) -> None:
    """In a match, `own` marks the seats of the policy."""

    def mean(values: list[float], is_share: bool = False) -> str:
        return digits(values[0]) if repeated else mean_with_interval(values, is_share)

    returns = scores.returns.reshape(episodes := len(scores.lengths), -1)
    print(f"{env_id}, {episodes:,} episodes of {scores.lengths.double().mean():.1f} steps on average")
    if repeated:
        print("They were all the same episode, so this is one result, with no interval.")
    print(f"return: {mean(returns[:, own or slice(None)].mean(1).tolist())}")
    if scores.cut_episodes:
        cut = f"{scores.cut_episodes:,} of them had not ended and were cut, so these are not whole episodes' figures"
        print(f"{cut}. Set max_episode_steps to the time limit that you mean.")
    for name, values in scores.defined_scores().items():
        if len(values):
            share = f", in the {len(values):,} episodes ({len(values) / episodes:.0%}) that have it"
            is_share = name.removeprefix("multiple_choice_").startswith("success") or name == "reward_failures"
            is_share |= name.startswith("reward/") and {*values.tolist()} <= {0, 1}
            print(f"{name}: {mean(values.tolist(), is_share)}{share * (len(values) < episodes)}")
        else:
            print(f"{name}: no episode has it")
    teams = scores.teams or ()
    for team in dict.fromkeys(teams) if len(set(teams)) > 1 else ():
        print(f"return of {team}: {mean(returns[:, [name == team for name in teams]].mean(1).tolist())}")
    if own and (counts := outcomes(scores, own)):
        for name, count in counts.items():
            print(f"{name}: {mean([1.0] * count + [0.0] * (episodes - count), is_share=True)}")


def outcomes(scores: gpu_envs.Evaluation, own: Sequence[bool]) -> dict[str, int]:
    """Wins, draws and losses, where in every episode one side gains what the other loses."""
    ours, theirs = (scores.returns[:, [mark == side for mark in own]].mean(1) for side in (True, False))
    if (ours + theirs).abs().max() > 1e-6 * ours.abs().max():
        return {}
    return {"wins": int((ours > 0).sum()), "draws": int((ours == 0).sum()), "losses": int((ours < 0).sum())}
