"""What comes before a stream's environments are made: the flags that follow from the task get their values."""

import statistics
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from gpu_envs.adapters.host.copies import copies_in
from gpu_envs.cores import own_cores

from .messages.errors import RunError, notify
from .opponents.sides import Sides
from .startup import hardware
from .startup.args import RunArgs
from .startup.flag import Role, open_flags, spell
from .startup.randomness import keeping_random_state
from .startup.supports import Supports
from .store import upgrade
from .stream import PoolStream, Stream, with_known
from .tasks.settling import TEAMS, settled

if TYPE_CHECKING:
    from .run import Run

S = TypeVar("S", bound=Stream)
# Of one step of all copies. Workers add about half a millisecond to it.
SECONDS_WORTH_WORKERS = 2e-3


def make_stream(run: "Run", kind: type[S], supports: Supports, defaults: Mapping[str, Any], **limits: Any) -> S:
    """It has no environment yet."""
    args = run._args
    absent = run._group.on_first_rank(lambda: upgrade.not_stored(run.folder) if run.began_in_release else set())
    earlier = run._group.on_first_rank(run._record.stored_flags) if supports.agents == "teams" else None
    if earlier and earlier["env_id"] == args.env_id and TEAMS in earlier["env_kwargs"]:  # as random play found them
        args.env_kwargs = {TEAMS: earlier["env_kwargs"][TEAMS], **args.env_kwargs}
    stream = kind(args.env_id, with_known(defaults, args.env_id, args.env_kwargs), run.device, absent, limits)
    stream._sides = Sides(args, supports, stream._make_on_cpu)
    settle_flags(run, stream, supports)
    stream._env_kwargs = with_known(defaults, args.env_id, args.env_kwargs)  # with the discount of any chunks
    stream._device = run.device  # an observer may have chosen another
    stream._sides.loaded.clear()
    if not (run._product_size or run._members or supports.images or supports.agents != "one agent"):
        run._product_size = hardware.update_size(run._roles)
        hardware.choose_products(run.device, run._product_size)
    return stream


def settle_flags(run: "Run", stream: Stream, supports: Supports) -> None:
    """Give the flags that were left to the task their values."""
    args, by_task = run._args, list(open_flags(run._args))
    if run.device.type == "meta" or not run._roles.name(Role.DISCOUNT):
        args.reward_offset = args.reward_offset or 0.0
    run._record.by_task = by_task + [name for name in ("reward_offset", "plateau_above") if getattr(args, name) is None]
    seconds_each = list[float]()

    def note_step(env: Any, seconds: float) -> None:
        if copies_in(env) and not env.goals:  # workers cannot judge goals
            seconds_each.append(seconds / env.num_envs)

    with keeping_random_state(run.device):
        values = run._group.on_first_rank(
            lambda: settled(run._roles, run._record.own_flags(), stream._make, supports.agents == "teams", note_step)
        )
    vars(args).update(values)
    if seconds_each and "worker_processes" not in args.env_kwargs and not isinstance(stream, PoolStream):
        suggest_workers(statistics.median(seconds_each), args.num_envs // run.ranks.count)
    if by_task:
        args.__post_init__()
        run._configure()
    stream._shift_rewards(args.reward_offset, run._roles.value(Role.DISCOUNT, 1))


def suggest_workers(seconds_each: float, copies: int) -> None:
    """They do not start unasked, as they would miss what a script changes in its simulator's module."""
    if seconds_each * copies >= SECONDS_WORTH_WORKERS and (workers := min(own_cores(), copies)) > 1:
        notify(
            f"A step of the {copies:,} copies takes {1000 * seconds_each * copies:,.0f} ms on one core. "
            f"To share them among cores, add worker_processes={workers} to --env-kwargs."
        )


def refuse_stream_flags(args: Any) -> None:
    """For a script with no stream. It may have a flag of its own by one of these names."""
    own = {name for base in type(args).__mro__ if base is not RunArgs for name in vars(base).get("__annotations__", ())}
    for name in ("reward_offset", "opponent", "team", "eval_opponent", "capture_video"):
        if getattr(args, name) and name not in own:
            raise RunError(f"This script has no stream, so it would ignore {spell(name)}. Leave that out.")
