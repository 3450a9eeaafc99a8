"""What `gatherrl check-env` says of an observation that holds images."""

import importlib
from collections.abc import Iterator

import gpu_envs
from gpu_buffers.run import ImageReader, RunError
from gpu_buffers.run.networks.images import image_spaces, label, other_pictures

IMAGE_SCRIPTS = ("ppo_pixels_gpu", "drqv2_gpu")


def describe_images(env: gpu_envs.Env) -> Iterator[str]:
    """Sentences on how they are read, and by which scripts. None if there is no image. The spaces are all it needs."""
    if env.agents:
        return
    for name, space in other_pictures(env):
        yield f"{label(name, space.shape)} is {space.dtype}, so it is flattened: convolutions need a Box of uint8."
    if not image_spaces(env):
        return
    try:
        reader = ImageReader(env)
    except RunError as question:
        yield str(question)
    else:
        for image in reader.images:
            doubt = " --image-layout can say whether they are frames or colours." * image.has_unknown_planes
            yield f"{image}.{doubt}"
        if count := reader.vector_size:
            yield f"beside them is a vector of {count:,} number{'s' * (count > 1)}, which is standardised."
    for script in IMAGE_SCRIPTS:
        mismatch = importlib.import_module(f"gpu_algos.{script}").SUPPORTS.mismatch(env)
        yield f"{script} refuses it, as it {mismatch}" if mismatch else f"{script} takes it."
    yield "ppg_gpu and daac_gpu take it, and so does ppo_explore_gpu with --encoder."
    yield "every other script flattens it."
