"""Our bonuses and augmentations timed beside rllte-core's, on batches of one size. docs/speed.md has the method."""

import functools
import inspect
import statistics
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from gymnasium import spaces
from rllte.xplore import augmentation, reward

from gpu_algos.parts import AUGMENTATIONS, BONUSES, Inputs
from gpu_buffers.jit.heap import keep_freed_memory
from gpu_buffers.run import Adam, accelerate

from ..speed.workers.timing import seconds_of

ENVS, STEPS, NUMBERS, CHOICES, MINIBATCH, CPU = 32, 128, 64, 4, 256, torch.device("cpu")
IMAGES, VECTORS = (256, 9, 84, 84), (256, NUMBERS)
Work = Callable[[], object]
THEIR_BONUSES = {"pseudo-counts": "PseudoCounts", "disagreement": "Disagreement"}
# Their name, ours, the batch, and their arguments. Their crop is what we call a shift.
PAIRS: list[tuple[str, str, tuple[int, ...], dict[str, Any]]] = [
    ("RandomShift", "shift", IMAGES, {}),
    ("RandomCrop", "shift", IMAGES, {}),
    ("RandomCutout", "cutout", IMAGES, {}),
    ("RandomCutoutColor", "coloured-cutout", IMAGES, {}),
    ("RandomFlip", "flip", IMAGES, {}),
    ("RandomRotate", "rotation", IMAGES, {}),
    ("RandomTranslate", "translation", IMAGES, {"size": 84}),
    ("GrayScale", "greyscale", IMAGES, {}),
    ("RandomColorJitter", "jitter", IMAGES, {}),
    ("RandomConvolution", "convolution", IMAGES, {}),
    ("GaussianNoise", "noise", VECTORS, {}),
    ("RandomAmplitudeScaling", "amplitude", VECTORS, {}),
]


def a_rollout() -> dict[str, torch.Tensor]:
    """Every episode is one rollout long."""
    obs, ends = torch.randn(STEPS + 1, ENVS, NUMBERS), torch.zeros(STEPS, ENVS, dtype=torch.bool)
    steps = {"observations": obs[:-1], "actions": torch.randint(CHOICES, (STEPS, ENVS)), "rewards": ends.float()}
    truncated = ends | (torch.arange(STEPS)[:, None] == STEPS - 1)
    return steps | {"terminateds": ends, "truncateds": truncated, "next_observations": obs[1:]}


def our_bonus(name: str, rollout: dict[str, torch.Tensor]) -> Work:
    """The rewards of a rollout, step by step, and an epoch of learning on all of it."""
    bonus = BONUSES[name](Inputs(NUMBERS), CHOICES, ENVS, 64)
    fields = [rollout[key] for key in ("observations", "actions", "next_observations", "truncateds")]
    step, rewards = torch.zeros(1, dtype=torch.int64), torch.zeros(STEPS, ENVS)

    @torch.no_grad()
    def pay() -> None:
        rewards.index_copy_(0, step, bonus.reward(*(field.index_select(0, step)[0] for field in fields))[None])
        step.add_(1).remainder_(STEPS)

    def learn() -> None:
        rows = torch.randint(STEPS * ENVS, (MINIBATCH,))
        optimizer.step(optimizer.gradients(bonus.loss(*(field.flatten(0, 1)[rows] for field in fields[:3]))))

    work = [accelerate(pay, "graph", CPU, calls=STEPS)]
    if trained := [weights for weights in bonus.parameters() if weights.requires_grad]:
        optimizer = Adam(trained, 1e-3)
        work.append(accelerate(learn, "graph", CPU, calls=STEPS * ENVS // MINIBATCH))
    return lambda: [each() for each in work]


def their_bonus(name: str, rollout: dict[str, torch.Tensor]) -> Work:
    kind = getattr(reward, THEIR_BONUSES.get(name, name.upper()))
    described = {"observation_space": spaces.Box(-9, 9, (NUMBERS,)), "action_space": spaces.Discrete(CHOICES)}
    given = {"envs": SimpleNamespace(**described, unwrapped=SimpleNamespace(num_envs=ENVS))}
    options = given | {"latent_dim": 32, "obs_norm_type": "none", "batch_size": MINIBATCH}
    bonus = kind(**{key: value for key, value in options.items() if key in inspect.signature(kind).parameters})
    bonus.mrs = 5.0  # their NGU reads this, and never sets it

    def work() -> None:
        for step in range(STEPS):
            bonus.watch(*(field[step] for field in rollout.values()))
        bonus.compute(rollout)

    return work


def our_augmentation(name: str, batch: torch.Tensor) -> Work:
    augment, result = AUGMENTATIONS[name](3), torch.empty_like(batch)

    def write() -> None:
        result.copy_(augment(batch))

    return accelerate(write, "graph", CPU)


def compare(title: str, ours: Work, theirs: Work, calls: int = 1) -> None:
    seconds_of(ours, 4 * calls)  # recording, compiling and the first checks
    seconds_of(theirs, calls)
    pairs = [(seconds_of(ours, calls), seconds_of(theirs, calls)) for _ in range(5)]
    own, other = (statistics.median(seconds) for seconds in zip(*pairs, strict=True))
    print(f"| {title} | {1000 * own:.3g} | {1000 * other:.3g} | {other / own:.1f} |", flush=True)


def main() -> None:
    """Print milliseconds, ours and theirs, and the ratio: medians of five repeats taken in turn."""
    keep_freed_memory()  # as every script does; otherwise both sides would be timing page faults
    rollout = a_rollout()
    for name in BONUSES:
        if hasattr(reward, THEIR_BONUSES.get(name, name.upper())):
            compare(name, our_bonus(name, rollout), their_bonus(name, rollout))
    for theirs, name, shape, options in PAIRS:
        batch = torch.rand(shape)
        ours = our_augmentation(name, batch)
        other = functools.partial(getattr(augmentation, theirs)(**options), batch)
        compare(f"{theirs}, {name}", ours, other, 1 if shape == IMAGES else 500)


if __name__ == "__main__":
    main()
