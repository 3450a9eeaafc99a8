"""What comes before a stream's environments are made: the flags that follow from the task get their values."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from .messages.errors import RunError
from .opponents.sides import Sides
from .startup import hardware
from .startup.args import RunArgs
from .startup.flag import Role, open_flags, spell
from .startup.randomness import keeping_random_state
from .startup.supports import Supports
from .store import upgrade
from .stream import Stream, with_known
from .tasks.settling import TEAMS, settled

if TYPE_CHECKING:
    from .run import Run

S = TypeVar("S", bound=Stream)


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
    with keeping_random_state(run.device):
        values = run._group.on_first_rank(
            lambda: settled(run._roles, run._record.own_flags(), stream._make, supports.agents == "teams")
        )
    vars(args).update(values)
    if by_task:
        args.__post_init__()
        run._configure()
    stream._shift_rewards(args.reward_offset, run._roles.value(Role.DISCOUNT, 1))


def refuse_stream_flags(args: Any) -> None:
    """For a script with no stream. It may have a flag of its own by one of these names."""
    own = {name for base in type(args).__mro__ if base is not RunArgs for name in vars(base).get("__annotations__", ())}
    for name in ("reward_offset", "opponent", "team", "eval_opponent", "capture_video"):
        if getattr(args, name) and name not in own:
            raise RunError(f"This script has no stream, so it would ignore {spell(name)}. Leave that out.")
