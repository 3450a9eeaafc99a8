"""Notice readings that half precision, or a network with no normaliser, cannot take."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .messages.errors import RunError, notify
from .startup.flag import Role, Roles, spell

# A reading's range must span this many of the steps between the numbers that are stored.
FEWEST_STEPS = 16
# Until then, readings may not have left their starting values.
STEPS_BEFORE_JUDGING = 20


def size_of(low: Tensor, high: Tensor) -> Tensor:
    """Each reading's largest magnitude, or 0 if that is not finite: no rounding is to blame for it."""
    return torch.maximum(-low, high).nan_to_num(0, 0, 0)


def overflow(low: Tensor, high: Tensor, dtype: torch.dtype) -> str | None:
    largest, limit = float(size_of(low, high).max()), torch.finfo(dtype).max
    return f"a reading of {largest:.3g} is past its largest number, {limit:.5g}" if largest > limit else None


def lost_changes(low: Tensor, high: Tensor, dtype: torch.dtype) -> str | None:
    size, narrow = size_of(low, high), torch.finfo(dtype)
    varies = (size > 0) & (high - low > 2 * torch.finfo(low.dtype).eps * size)  # by more than its own rounding
    lost = varies & (high - low < FEWEST_STEPS * narrow.eps * size.clamp(min=narrow.smallest_normal))
    if not lost.any():
        return None
    return f"it cannot follow a reading that goes from {low[lost][0]:.7g} to {high[lost][0]:.7g}"


def half_if_it_fits(obs: Tensor, space: Any) -> dict[str, torch.dtype]:
    """A buffer's `storage_dtypes`: "obs" as float16, unless the first observations or their bounds tell against it."""
    if obs.is_meta:
        return {"obs": torch.float16}
    seen = obs.amin(0).cpu(), obs.amax(0).cpu()
    declared = [torch.tensor(bound).float() for bound in (space.low, space.high)]
    declared = [torch.where(size_of(*declared) < 1e9, bound, 0) for bound in declared]  # more stands for no bound
    causes = [find(low, high, torch.float16) for low, high in (seen, declared) for find in (overflow, lost_changes)]
    size = size_of(*seen)
    if (still := (seen[0] == seen[1]) & (size > 0)).any():
        causes.append(f"it would miss small changes to a reading of {seen[0][still][0]:.7g}")
    if cause := next(filter(None, causes), None):
        notify(f"Replay keeps observations as float32 rather than float16: {cause}.")
    return {} if cause else {"obs": torch.float16}


def warn_if_unscaled(readings: Mapping[str, Tensor], remedy: str) -> None:
    """For a script whose networks take these as they are."""
    for name, values in readings.items():
        largest = 1.0 if values.is_meta else float(values.float().abs().max())
        if 1e3 < largest < torch.inf or 0 < largest < 1e-4:
            notify(f"The largest number in the first {name} is {largest:.3g}, and networks need about 1: {remedy}.")


class StorageCheck:
    """Judges what the buffers among a run's parts have stored in a narrow float. It reads from the device."""

    def __init__(self, parts: Mapping[str, Any], roles: Roles, step: int) -> None:
        self.fields = [each for part in parts.values() for each in getattr(part, "rounded", {}).items()]
        self.judge_from = step + STEPS_BEFORE_JUDGING * roles.args.num_envs
        switch = roles.name(Role.HALF_STORAGE)
        self.remedy = f"add {spell(f'no_{switch}')}" if switch else "take it out of storage_dtypes"

    def __call__(self, step: int) -> None:
        """An overflow stops the run, and so does a reading whose changes are rounded away."""
        for name, (dtype, low, high) in self.fields:
            stored = f"Replay stores {name!r} as {str(dtype).removeprefix('torch.')}"
            # A network's own memory is no reading: a unit of it may well saturate.
            judged = step >= self.judge_from and name != "hidden"
            if cause := overflow(low, high, dtype) or (lost_changes(low, high, dtype) if judged else None):
                raise RunError(f"{stored}, and {cause}: {self.remedy}.") from None
