"""Augmentations of images.

Each is made as `Augmentation(colours)`, and takes and gives [batch, frames × colours, height, width], from 0 to 1. Each
sample has its own draw, which all its frames share. Unless it names another paper, each is from Laskin et al.,
"Reinforcement Learning with Augmented Data" (2020), arXiv:2004.14990.
"""

import torch
from torch import Tensor, nn


class Augmentation(nn.Module):
    def __init__(self, colours: int = 1) -> None:
        super().__init__()
        self.colours = colours


class Shift(Augmentation):
    """Move each by up to 4 pixels in 84, repeating its edge. Kostrikov et al. (2020), arXiv:2004.13649."""

    def forward(self, images: Tensor) -> Tensor:
        count, channels, height, width = images.shape
        reach = max(1, round(min(height, width) / 21))
        down, right = torch.randint(-reach, reach + 1, (2, count, 1), device=images.device)
        rows = (torch.arange(height, device=images.device) + down).clamp(0, height - 1)
        columns = (torch.arange(width, device=images.device) + right).clamp(0, width - 1)
        source = (rows[:, :, None] * width + columns[:, None]).view(count, 1, -1).expand(-1, channels, -1)
        return images.flatten(2).gather(2, source).view_as(images)


class Crop(Augmentation):
    """A square part with 80% to 100% of the side, stretched back."""

    def forward(self, images: Tensor) -> Tensor:
        side = 0.8 + 0.2 * torch.rand(len(images), 1, 1, device=images.device)
        centre = (1 - side) * (2 * torch.rand(len(images), 2, 1, device=images.device) - 1)
        view = torch.cat([side * torch.eye(2, device=images.device), centre], dim=2)
        grid = nn.functional.affine_grid(view, list(images.shape), align_corners=False)
        return nn.functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


class Cutout(Augmentation):
    """Blacken a rectangle with sides of 10% to 35%."""

    def forward(self, images: Tensor) -> Tensor:
        side = 0.1 + 0.25 * torch.rand(2, len(images), 1, device=images.device)
        start = (1 - side) * torch.rand_like(side)
        places = [(torch.arange(size, device=images.device) + 0.5) / size for size in images.shape[2:]]
        rows, columns = ((places[axis] >= start[axis]) & (places[axis] < start[axis] + side[axis]) for axis in (0, 1))
        return images.masked_fill(rows[:, None, :, None] & columns[:, None, None], 0.0)


class Flip(Augmentation):
    """Left to right, for half of them."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.where(torch.rand_like(images[:, :1, :1, :1]) < 0.5, images.flip(3), images)


class Jitter(Augmentation):
    """Saturation, contrast and the brightness of each colour, each changed by up to 40%."""

    def forward(self, images: Tensor) -> Tensor:
        frames = images.unflatten(1, (-1, self.colours))
        saturation, contrast = 0.6 + 0.8 * torch.rand(2, len(images), 1, 1, 1, 1, device=images.device)
        frames = torch.lerp(frames.mean(2, keepdim=True), frames, saturation)
        frames = torch.lerp(frames.mean((1, 2, 3, 4), keepdim=True), frames, contrast)
        return (frames * (0.6 + 0.8 * torch.rand_like(frames[:, :1, :, :1, :1]))).flatten(1, 2).clamp(0, 1)


class Convolution(Augmentation):
    """A random 3×3 filter over the colours; the result may leave 0 to 1. Lee et al. (2019), arXiv:1910.05396."""

    def forward(self, images: Tensor) -> Tensor:
        colours = self.colours
        filters = torch.randn(len(images) * colours, colours, 3, 3, device=images.device) / (9 * colours) ** 0.5
        frames = images.unflatten(1, (-1, colours)).transpose(0, 1).flatten(1, 2)
        filtered = nn.functional.conv2d(frames, filters, padding=1, groups=len(images))
        return filtered.unflatten(1, (-1, colours)).transpose(0, 1).flatten(1, 2)


AUGMENTATIONS = {kind.__name__.lower(): kind for kind in (Shift, Crop, Cutout, Flip, Jitter, Convolution)}
