"""Where an observation holds images, and what their axes are.

A layout names the axes in order: F for frames, C for colours, H for height and W for width.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ..messages.errors import RunError
from . import join

ImageLayout = Literal["auto", "CHW", "HWC", "FHW", "HWF", "FHWC", "FCHW"]
SMALLEST_SIDE = 16
# What a shape alone can tell. N stands for planes that may be frames, colours or anything else.
LAYOUTS_BY_AXES = {2: ("HW",), 3: ("NHW", "HWN"), 4: ("FHWC", "FCHW")}
WORDS = {"F": "frame", "C": "colour", "N": "plane"}


@dataclass(frozen=True)
class Image:
    name: str
    """Its path in a Dict or Tuple. Empty if it is the whole observation."""
    shape: tuple[int, ...]
    layout: str
    columns: slice
    """Where a flat observation holds it."""

    @property
    def colours(self) -> int:
        return self.shape[self.layout.index("C")] if "C" in self.layout else 1

    @property
    def has_unknown_planes(self) -> bool:
        return "N" in self.layout and self.planes_shape[0] > 1

    @property
    def planes_shape(self) -> tuple[int, int, int]:
        """(frames × colours, height, width), as encoders and augmentations take it."""
        height, width = sides(self.shape, self.layout)
        return math.prod(self.shape) // (height * width), height, width

    def planes(self, pixels: Tensor) -> Tensor:
        """A batch of its bytes, in any shape, as [batch, *planes_shape], from 0 to 1."""
        order = [1 + self.layout.index(axis) for axis in "FNCHW" if axis in self.layout]
        return pixels.reshape(-1, *self.shape).permute(0, *order).reshape(-1, *self.planes_shape) / 255

    def __str__(self) -> str:
        counts = [(size, WORDS[axis]) for size, axis in zip(self.shape, self.layout, strict=True) if axis in WORDS]
        planes = " of ".join(f"{size} {word}{'s' * (size > 1)}" for size, word in counts) or "grey"
        _, height, width = self.planes_shape
        return f"{label(self.name, self.shape)} is read as {planes}, {height} high and {width} wide"


class ImageReader:
    """Takes an observation apart: into its images, which stay bytes, and the vector of all its other numbers.

    With `flatten`, images count as plain numbers.
    """

    def __init__(self, env: Any, layout: ImageLayout = "auto", flatten: bool = False) -> None:
        found = [] if flatten else image_spaces(env)
        if layout != "auto" and not any(fits(shape, layout) for _, shape, _ in found):
            shapes = ", ".join(str(shape) for _, shape, _ in found) or "the entries, since no image is read"
            raise RunError(f"--image-layout {layout} fits none of {shapes}: H and W must be {SMALLEST_SIDE} or more.")
        self.images = tuple(Image(name, shape, choose_layout(name, shape, layout), at) for name, shape, at in found)
        starts = {image.columns.start for image in self.images}
        self.others = tuple(part.columns for part in env.observation_parts if part.columns.start not in starts)
        self.vector_size = sum(columns.stop - columns.start for columns in self.others)
        self.vector_size = self.vector_size if found else math.prod(env.single_observation_space.shape)
        self.flat = bool(env.observation_parts)

    def split(self, obs: Tensor) -> dict[str, Tensor]:
        """What to store: `obs`, which is bytes, and `vector`, each if there is any. A single image has its shape."""
        if not self.images:
            return {"vector": obs.reshape(-1, self.vector_size)}
        if not self.flat:
            return {"obs": obs}
        pixels = join(*(obs[:, image.columns].to(torch.uint8) for image in self.images))
        pixels = pixels.reshape(-1, *self.images[0].shape) if len(self.images) == 1 else pixels
        return {"obs": pixels} | ({"vector": join(*(obs[:, at] for at in self.others))} if self.others else {})

    def planes(self, pixels: Tensor) -> list[Tensor]:
        """From the bytes that `split` gave, each image as [batch, frames × colours, height, width], from 0 to 1."""
        if len(self.images) == 1:
            return [self.images[0].planes(pixels)]
        each = pixels.flatten(1).split([math.prod(image.shape) for image in self.images], dim=1)
        return [image.planes(own) for image, own in zip(self.images, each, strict=True)]

    def rows(self, seen: Mapping[str, Tensor], prefix: str = "") -> Tensor:
        """From what `split` gave, under names with that prefix: [batch, every image's planes and then the vector]."""
        images = self.planes(seen[f"{prefix}obs"]) if self.images else []
        return join(*(image.flatten(1) for image in images), seen.get(f"{prefix}vector")).float()

    def require_known_colours(self, first_obs: Tensor, needed_by: str) -> None:
        """Three planes that come first may be colours or frames. If an episode starts with all alike, frames."""
        for image, planes in zip(self.images, self.planes(self.split(first_obs)["obs"]), strict=True):
            may_be_either = image.has_unknown_planes and image.planes_shape[0] == 3
            if may_be_either and not planes.is_meta and not repeats(planes).all():
                raise RunError(
                    f"{needed_by} must know whether {label(image.name, image.shape)} has 3 colours or 3 frames: add "
                    "--image-layout CHW for colours, or --image-layout FHW for frames."
                )


class StackCheck:
    """Whether observations are a stack of frames, so that replay can store each frame once.

    They are taken for one if the first episodes start by repeating a frame. So does a colour image that starts grey,
    so unless the environment vouches for its stacks, every step is checked.
    """

    def __init__(self, env: Any, reader: ImageReader, first_obs: Tensor, wanted: bool = True) -> None:
        image, pixels = reader.images[0], reader.split(first_obs)["obs"]
        may_be = wanted and len(reader.images) == 1 and image.layout[0] in "FN" and image.shape[0] > 1
        self.stacked = may_be and (pixels.is_meta or bool(repeats(pixels).all()))
        self.checks, self.name = self.stacked and not env.stacks_frames, label(image.name, image.shape)
        self.held = torch.ones((), dtype=torch.bool, device=pixels.device)
        self.reader, self.free_to_read = reader, pixels.is_cpu or not env.capturable

    def as_stack(self, pixels: Tensor) -> Tensor:
        """[environments, frames, ...]. What is no stack of frames is a stack of one whole observation."""
        return pixels if self.stacked else pixels[:, None]

    def note(self, before: Tensor, final: Tensor, next_obs: Tensor, done: Tensor) -> None:
        """A step's first and last stacks, and the observation after any reset. Nothing is read from the device."""
        if self.checks:
            lost = done & (final == before).flatten(1).all(1)  # as when a worker is restarted
            shifted = (final[:, :-1] == before[:, 1:]).flatten(1).all(1)
            starts_well = repeats(self.reader.split(next_obs)["obs"]) | ~done
            self.held.logical_and_(((shifted | lost) & starts_well).all())

    def confirm(self, may_wait: bool) -> None:
        """Stop the run if a step was not that of a stack. A GPU that works ahead is asked only if `may_wait`."""
        if self.checks and (may_wait or self.free_to_read) and not self.held:
            raise RunError(
                f"Its planes were all alike at first, so {self.name} was taken for a stack of frames, oldest first. "
                "It has not moved on as one: add --no-share-frames, and replay stores each observation whole."
            )


def image_spaces(env: Any) -> list[tuple[str, tuple[int, ...], slice]]:
    """The name, shape and columns of each Box of bytes that has a height and a width."""
    return [(name, space.shape, columns) for name, space, columns in pictures(env) if space.dtype == "uint8"]


def other_pictures(env: Any) -> list[tuple[str, Any]]:
    """The name and space of each entry that has an image's shape, but is not bytes. It counts as plain numbers."""
    return [(name, space) for name, space, _ in pictures(env) if space.dtype != "uint8"]


def pictures(env: Any) -> list[tuple[str, Any, slice]]:
    entries = [(part.name, part.space, part.columns) for part in env.observation_parts]
    entries = entries or [("", env.single_observation_space, slice(0, None))]
    return [entry for entry in entries if possible_layouts(entry[1].shape or ())]


def possible_layouts(shape: tuple[int, ...]) -> list[str]:
    return [layout for layout in LAYOUTS_BY_AXES.get(len(shape), ()) if fits(shape, layout)]


def choose_layout(name: str, shape: tuple[int, ...], given: str) -> str:
    if given != "auto" and fits(shape, given):
        return given
    possible = possible_layouts(shape)
    likely = [layout for layout in possible if len(set(sides(shape, layout))) == 1] or possible  # a square, if any
    if len(likely) > 1:
        choices = "CHW or FHW if its planes come first, or HWC or HWF" if len(shape) == 3 else "FHWC or FCHW"
        raise RunError(f"Which axes of {label(name, shape)} are its height and width? Add --image-layout {choices}.")
    return "HWC" if likely[0] == "HWN" and shape[2] == 3 else likely[0]


def fits(shape: tuple[int, ...], layout: str) -> bool:
    return len(shape) == len(layout) and min(sides(shape, layout)) >= SMALLEST_SIDE


def sides(shape: tuple[int, ...], layout: str) -> tuple[int, int]:
    return shape[layout.index("H")], shape[layout.index("W")]


def label(name: str, shape: tuple[int, ...]) -> str:
    return f"the image {name!r} of shape {shape}" if name else f"the image of shape {shape}"


def repeats(stacks: Tensor) -> Tensor:
    """For each of [environments, frames, ...], whether all its frames are alike."""
    return (stacks == stacks[:, :1]).flatten(1).all(1)
