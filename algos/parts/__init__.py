"""Interchangeable published parts, which scripts offer by name."""

from .augmentations import Convolution, Crop, Cutout, Flip, Jitter, Shift
from .bonuses import ICM, RE3, RND
from .demonstrations import Demonstrations
from .encoders import DrQEncoder, NatureEncoder, as_images
from .episodic_bonuses import E3B
from .inputs import Inputs, as_vector
from .menus import AUGMENTATIONS, BONUSES, ENCODERS, Augmenter, check_parts, find_part, inputs_of, make_encoder
from .teachers import Teacher

__all__ = [
    "AUGMENTATIONS",
    "BONUSES",
    "E3B",
    "ENCODERS",
    "ICM",
    "RE3",
    "RND",
    "Augmenter",
    "Convolution",
    "Crop",
    "Cutout",
    "Demonstrations",
    "DrQEncoder",
    "Flip",
    "Inputs",
    "Jitter",
    "NatureEncoder",
    "Shift",
    "Teacher",
    "as_images",
    "as_vector",
    "check_parts",
    "find_part",
    "inputs_of",
    "make_encoder",
]
