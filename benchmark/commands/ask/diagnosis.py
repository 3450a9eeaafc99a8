"""What a run's own records show. Only its JSON files are read."""

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gpu_buffers.run import RunError
from gpu_buffers.run.store import folder

from ..files import whole_rows
from ..report.runs import LeftOut, read_run

Rows = Sequence[dict[str, Any]]
COLLAPSED_SHARE, LARGE_KL = 0.05, 0.1


def column(rows: Rows, name: str) -> list[float]:
    return [row[name] for row in rows if name in row]


def late_mean(values: Sequence[float]) -> float:
    """Of the last quarter."""
    return statistics.fmean(values[-math.ceil(len(values) / 4) :])


def findings(path: Path) -> list[str]:
    config = folder.read_config(path)
    try:
        state = read_run(path, "")
        rows = whole_rows(path / folder.METRICS)
        unfinished = [f"The run is {state.state}. {state.reason}"] if isinstance(state, LeftOut) else []
        result = {} if unfinished else folder.read_json(path / folder.RESULT, ())
        return [*unfinished, *of_result(result), *of_returns(rows, result), *of_updates(rows, config)]
    except (ValueError, LookupError, TypeError) as error:
        raise RunError(f"The records in {path} are damaged ({error!r}).") from None


def of_result(result: dict[str, Any]) -> Iterator[str]:
    if result.get("verdict", "converged") != "converged":
        scores = f"{result['eval_return']:.4g}, and a random policy {result['random_return']:.4g}"
        yield f"Its verdict is: {result['verdict']}. It scored {scores}. {result['next_step']}"
    if result.get("updates") == 0:
        yield "It made no update, so its score is that of an untrained policy. Raise --total-timesteps."
    if cut := result.get("eval_cut_episodes"):
        yield (
            f"The last evaluation cut {cut:g} of {result['eval_episodes']:g} episodes before their end, so its return "
            "is incomplete. Set a time limit with --env-kwargs max_episode_steps=N."
        )


def of_returns(rows: Rows, result: dict[str, Any]) -> Iterator[str]:
    returns, scores = column(rows, "charts/episodic_return"), column(rows, "eval/episodic_return")
    if rows and not returns and not column(rows, "losses/expectile_loss"):
        yield "No training episode has ended. If none can, set a time limit with --env-kwargs max_episode_steps=N."
    if len(returns) > 2 and min(returns) == max(returns):
        yield f"The training return was {returns[0]:g} in every row. The policy may never have found a reward."
    scores += [result["eval_return"]] if "eval_return" in result else []
    if returns and scores and (gain := max(scores) - returns[0]) > 0 and max(scores) - scores[-1] > gain / 2:
        yield (
            f"Evaluation peaked at {max(scores):.4g} and ended at {scores[-1]:.4g}, which loses over half of what was "
            "learned. The peak's policy is kept: gatherrl eval RUN --checkpoint best."
        )


def of_updates(rows: Rows, config: dict[str, Any]) -> Iterator[str]:
    entropy, actions = column(rows, "losses/entropy"), config["spaces"]["actions"]
    if entropy and has_collapsed(entropy, actions):
        remedies = [
            name for name in ("ent_coef", "alpha") if name in config["args"] and not config["args"].get("autotune")
        ]
        yield (
            f"The entropy has collapsed, from {entropy[0]:.3g} in the first row to {late_mean(entropy):.3g}: the "
            "policy hardly explores. That is harmless if its return is good. Otherwise lower --learning-rate"
            + "".join(f", or raise --{name.replace('_', '-')}" for name in remedies)
            + "."
        )
    if (moves := column(rows, "losses/approx_kl")) and statistics.median(moves) > LARGE_KL:
        yield f"Updates are very large: the median approx_kl is {statistics.median(moves):.2g}. Lower --learning-rate."
    if (cut := column(rows, "charts/cut_replies")) and late_mean(cut) > 0.1:
        yield f"{late_mean(cut):.0%} of the late replies were cut before their end. Raise --max-new-tokens."


def has_collapsed(entropy: Sequence[float], actions: str) -> bool:
    """To a twentieth: of a choice's entropy, or of the deviation of each continuous entry."""
    if (choices := re.search(r"(\d+) choices", actions)) or not (entries := re.search(r"(\d+),?\) from", actions)):
        return late_mean(entropy) < COLLAPSED_SHARE * (math.log(int(choices[1])) if choices else entropy[0])
    return late_mean(entropy) - entropy[0] < int(entries[1]) * math.log(COLLAPSED_SHARE)
