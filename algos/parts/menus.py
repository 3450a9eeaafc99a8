"""From the value of `--bonus`, `--augmentation` or `--encoder` to a part that fits the observations."""

import functools
import hashlib
import inspect
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from gpu_buffers.run import ImageReader, RunError
from gpu_buffers.run.networks import join
from gpu_buffers.run.sources.part_files import file_of
from gpu_envs.errors import suggest
from gpu_envs.sources import allow_imports_from, execute_file

from . import augmentations, bonuses, encoders, episodic_bonuses
from .inputs import Inputs

BONUSES: dict[str, Any] = {
    "rnd": bonuses.RND,
    "icm": bonuses.ICM,
    "re3": bonuses.RE3,
    "e3b": episodic_bonuses.E3B,
    "pseudo-counts": episodic_bonuses.PseudoCounts,
    "ngu": episodic_bonuses.NGU,
    "ride": episodic_bonuses.RIDE,
    "disagreement": bonuses.Disagreement,
    "girm": bonuses.GIRM,
    "rise": bonuses.RISE,
    "revd": episodic_bonuses.REVD,
}
AUGMENTATIONS: dict[str, Any] = {
    "shift": augmentations.Shift,
    "crop": augmentations.Crop,
    "cutout": augmentations.Cutout,
    "flip": augmentations.Flip,
    "jitter": augmentations.Jitter,
    "convolution": augmentations.Convolution,
    "translation": augmentations.Translation,
    "coloured-cutout": augmentations.ColouredCutout,
    "rotation": augmentations.Rotation,
    "greyscale": augmentations.Greyscale,
    "identity": augmentations.Identity,
    "noise": augmentations.Noise,
    "amplitude": augmentations.Amplitude,
}
ENCODERS: dict[str, Any] = {
    "nature": encoders.NatureEncoder,
    "impala": encoders.ImpalaEncoder,
    "drq": encoders.DrQEncoder,
}
MENUS = {"bonus": BONUSES, "augmentation": AUGMENTATIONS, "encoder": ENCODERS}
# The arguments of each kind's constructor, and its methods.
INTERFACES = {
    "bonus": (("inputs", "choices", "num_envs", "hidden"), ("reward", "loss")),
    "augmentation": (("colours",), ("forward",)),
    "encoder": (("image_shape", "channels", "hidden"), ("forward",)),
}


def find_part(flag: str, value: str) -> Any:
    """The class for a name on that flag's menu, or for `my_file.py:MyPart`."""
    if value in (menu := MENUS[flag]):
        return menu[value]
    if (path := file_of(value)) is None:
        raise RunError(f"--{flag} must be one of {', '.join(menu)}, or my_file.py:MyPart, not {value!r}.")
    if not path.is_file():
        raise RunError(f"--{flag} names the file {path.absolute()}, and there is none.")
    module, name = module_of(path.resolve(), path.read_bytes()), value.rpartition(":")[2]
    own = {key: x for key, x in vars(module).items() if isinstance(x, type) and issubclass(x, nn.Module)}
    if name not in own:
        raise RunError(f"{path} has no class {name!r} that derives from nn.Module. {suggest(name, own)}")
    arguments, methods = INTERFACES[flag]
    advice = f"`gatherrl copy {next(iter(menu))}` writes an example."
    try:
        inspect.signature(own[name].__init__).bind("self", *arguments)
        fits = own[name].__init__ is not nn.Module.__init__
    except TypeError:
        fits = False
    if not fits:
        raise RunError(f"--{flag} makes its part as {name}({', '.join(arguments)}), which {value} refuses. {advice}")
    for method in methods:
        if getattr(own[name], method, nn.Module.forward) is nn.Module.forward:
            raise RunError(f"--{flag} {value} needs a method {method}(). {advice}")
    return own[name]


@functools.cache
def module_of(path: Path, source: bytes) -> ModuleType:
    allow_imports_from(path.parent)
    try:
        return execute_file(path, f"gatherrl_part_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}")
    except ModuleNotFoundError as error:
        raise RunError(f"{path.name} imports {error.name}, which is not installed.") from None


def check_parts(args: Any) -> None:
    """Refuse a wrong value of any of the three flags that `args` has."""
    for flag in MENUS:
        if (value := getattr(args, flag, None)) is not None:
            find_part(flag, value)


def make_encoder(name: str, image_shape: Sequence[int], channels: int, hidden: int) -> Any:
    """The encoder that a name or `my_file.py:MyPart` stands for."""
    encoder = find_part("encoder", name)(image_shape, channels, hidden)
    if not isinstance(getattr(encoder, "size", None), int):
        raise RunError(f"--encoder {name} needs an attribute size: how many numbers it gives for an image.")
    return encoder


def inputs_of(reader: ImageReader, encoder: str | None = None, channels: int = 16) -> Inputs:
    """What `reader.rows` gives. Images go through the named encoder, or else Nature's."""
    if encoder and not reader.images:
        raise RunError(f"--encoder {encoder} needs an image of bytes, 16 pixels a side or more, and there is none.")
    shapes = tuple(image.planes_shape for image in reader.images)
    return Inputs(reader.vector_size, shapes, functools.partial(make_encoder, encoder or "nature"), channels)


class Augmenter(nn.Module):
    """The named augmentation for each image of an observation, and for its other numbers if it takes vectors."""

    def __init__(self, name: str, reader: ImageReader, first_obs: Tensor) -> None:
        super().__init__()
        kind, self.name, self.inputs = find_part("augmentation", name), name, inputs_of(reader)
        takes_vectors = getattr(kind, "takes_vectors", False)
        if not (reader.images or takes_vectors):
            raise RunError(f"--augmentation {name} is for images, and none is read here: use noise or amplitude.")
        if reader.images and getattr(kind, "mixes_colours", False):
            reader.require_known_colours(first_obs, f"--augmentation {name}")
        if kind is augmentations.Greyscale and all(image.colours == 1 for image in reader.images):
            raise RunError("--augmentation greyscale needs colours. If the planes are colours, add --image-layout CHW.")
        self.for_images = nn.ModuleList(kind(image.colours) for image in reader.images)
        self.for_vector = kind(1) if takes_vectors else nn.Identity()
        self.to(first_obs.device)

    def images(self, images: list[Tensor]) -> list[Tensor]:
        return [self.changed(part, image) for part, image in zip(self.for_images, images, strict=True)]

    def vector(self, vector: Tensor | None) -> Tensor | None:
        return None if vector is None else self.changed(self.for_vector, vector)

    def forward(self, rows: Tensor) -> Tensor:
        images, vector = self.inputs.split(rows)
        return join(*(image.flatten(1) for image in self.images(images)), self.vector(vector))

    def changed(self, part: nn.Module, x: Tensor) -> Tensor:
        # A part of the user's may write into its input, which the script still needs.
        result = part(x if type(part).__module__.startswith(("gpu_algos.", "torch.")) else x.clone())
        if result.shape != x.shape:
            shapes = f"{tuple(x.shape)}, not give {tuple(result.shape)}"
            raise RunError(f"--augmentation {self.name} must keep the shape {shapes}.")
        return result
