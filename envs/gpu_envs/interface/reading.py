"""The names under which a simulator gives masks, privileged readings and figures of its own."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import EnvError, require_bool, suggest
from .spaces.parts import Part, Path, Space, lay_out, leaves

MASK_NAMES = ("action_mask", "action_masks", "legal_action_mask")
SUCCESS_NAMES = ("is_success", "success")
PRIVILEGED_NAMES = (
    *("privileged", "privileged_state", "privileged_obs", "privileged_observation", "privileged_observations"),
    *("critic", "critic_state", "critic_obs", "critic_observation", "world_state", "global_state"),
)
# A result has figures of its own under these names.
TAKEN_NAMES = ("return", "length", "episodes", "episodic_return", "episodic_length")
# Most simulators show only at an episode's end that they report success, too late for `info` to gain a key.
UNLISTED_SUCCESS = "unlisted_success"
READING_OPTIONS = ("privileged_keys", "info_scores", "action_masks")


@dataclass(frozen=True)
class Reading:
    """What the user has asked an adapter to read. A name such as `sensors/force` is of an entry inside another."""

    privileged_keys: tuple[str, ...] | None = ()
    """Besides the usual names. With None, nothing is privileged."""
    info_scores: tuple[str, ...] = ()
    action_masks: bool = True

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Reading":
        """From arguments of `make`."""
        if (masks := options.get("action_masks", True)) is not None:
            require_bool("action_masks", masks)
        keys = options.get("privileged_keys", ())
        privileged = None if keys is None else names_in("privileged_keys", keys)
        return cls(privileged, names_in("info_scores", options.get("info_scores") or ()), bool(masks))

    def split(self, space: Space) -> tuple[dict[Path, Space], tuple[Part, ...]]:
        """The entries of an observation that the actor sees, and the parts of the state that the others make."""
        entries = dict(leaves(space))
        if self.privileged_keys is None:
            return entries, ()
        named = {path for path in entries if any(leads_to(name, path) for name in self.privileged_keys)}
        usual = {path for path in entries if set(path) & set(PRIVILEGED_NAMES)}
        if named and len(named | usual) == len(entries):
            raise EnvError("privileged_keys leaves the actor nothing to observe: name fewer entries.")
        hidden = named | usual if len(usual) < len(entries) else set()
        shown = {path: space for path, space in entries.items() if path not in hidden}
        return shown, lay_out({path: space for path, space in entries.items() if path in hidden})

    @property
    def state_names(self) -> tuple[str, ...]:
        """The entries of `info` that are privileged."""
        return () if self.privileged_keys is None else unique("state", *PRIVILEGED_NAMES, *self.privileged_keys)

    @property
    def score_names(self) -> dict[str, str]:
        """For each entry of the simulator's `info` that is a score, its name in ours."""
        return {name: score_key(name) for name in self.info_scores} | dict.fromkeys(SUCCESS_NAMES, "score_success")

    def refuse_names(self, env_id: str) -> None:
        """For an environment that no adapter reads."""
        if self.privileged_keys or self.info_scores:
            raise EnvError(f"{env_id} makes its own observations and info: it takes no privileged_keys or info_scores.")

    def require_found(self, parts: Collection[Part], in_info: Collection[str], known: Collection[Any]) -> None:
        """A misspelt name would leave its entry to the actor."""
        for name in self.privileged_keys or ():
            if name not in in_info and not any(leads_to(name, part.path) for part in parts):
                raise EnvError(
                    f"privileged_keys names {name!r}, which is no entry of the simulator's observation, and no array "
                    f"of numbers in its info. {suggest(name, map(str, known))}"
                )


USUAL = Reading()


def unique(*names: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def names_in(option: str, value: Any) -> tuple[str, ...]:
    names = value.strip("[]()").split(",") if isinstance(value, str) else [value] if type(value) is int else value
    if not isinstance(names, list | tuple) or not all(type(name) in (str, int) for name in names):
        raise EnvError(f"{option} takes names, as in {option}=force,friction, not {value!r}.")
    return unique(*filter(None, (str(name).strip() for name in names)))


def leads_to(name: str, path: Path) -> bool:
    return f"{'/'.join(map(str, path))}/".startswith(f"{name}/")


def score_key(name: str) -> str:
    return f"score_{'simulator_' * (name in TAKEN_NAMES)}{name.replace('/', '_')}"


def look_up(info: Any, name: str) -> Any:
    """None if there is no such entry."""
    if not isinstance(info, Mapping):
        return None
    if name in info or "/" not in name:
        return info.get(name)
    outer, _, inner = name.partition("/")
    return look_up(info.get(outer), inner)


def mask_in(obs: Any, info: Any) -> Any:
    for source in (obs, info):
        if isinstance(source, Mapping):
            for name in MASK_NAMES:
                if source.get(name) is not None:
                    return source[name]
    return None
