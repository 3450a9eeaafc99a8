"""Version 0.1's checkpoints, for scripts whose policy now holds a `gpu_envs.ActionMap`."""

from typing import Any

from torch import nn

# These follow from the action space, so they are no longer stored.
OF_THE_SPACE = ("low", "high", "centre", "reach", "padding", "start", "one_hot")


def migrated(saved: Any, part: Any) -> Any:
    """A part's saved state under the keys that the part has today."""
    if not isinstance(part, nn.Module) or saved.keys() <= (own := part.state_dict().keys()):
        return saved
    renamed = {key if key in own else key.removeprefix("distribution."): value for key, value in saved.items()}
    return {key: value for key, value in renamed.items() if key in own or key not in OF_THE_SPACE}
