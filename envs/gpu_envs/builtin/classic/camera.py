"""Grey pictures of all environments at once, for learning from pixels."""

import torch
from torch import Tensor

Number = Tensor | float


class Camera:
    """A square from −1 to 1, with y upwards. Edges are smoothed, so grey levels show moves of less than a pixel."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        centres = (2 * torch.arange(size, device=device) + 1) / size - 1
        self.x, self.y = centres[None, None, :], -centres[None, :, None]

    def rod(self, x: Number, y: Number, sin: Number, cos: Number, length: float, width: float) -> Tensor:
        """Each pixel's share under a rod that starts at (x, y) and leans right by the angle. [envs, size, size]."""
        x, y, sin, cos = (v.float()[:, None, None] if isinstance(v, Tensor) else v for v in (x, y, sin, cos))
        right, up = self.x - x, self.y - y
        along, across = right * sin + up * cos, right * cos - up * sin
        inside = torch.minimum(width / 2 - across.abs(), length / 2 - (along - length / 2).abs())
        return (inside * (self.size / 2) + 0.5).clamp(0, 1)
