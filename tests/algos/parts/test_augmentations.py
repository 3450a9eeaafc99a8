import pytest
import torch

from gpu_algos.parts import AUGMENTATIONS, ENCODERS

FOR_EVERY_NUMBER = ("identity", "noise", "amplitude")


def distinct(images):
    return {each.numpy().tobytes() for each in images}


def applied(name, image, copies=1000, colours=1):
    return AUGMENTATIONS[name](colours)(image.expand(copies, *image.shape).clone())


@pytest.mark.parametrize("colours", [1, 3])
@pytest.mark.parametrize("name", [name for name in AUGMENTATIONS if name not in FOR_EVERY_NUMBER])
def test_each_sample_has_its_own_draw_and_its_frames_share_it(name, colours):
    images = (0.2 + 0.3 * torch.rand(1, colours, 42, 48)).repeat(16, 2, 1, 1)
    before = images.clone()
    changed = AUGMENTATIONS[name](colours)(images)
    least = {"flip": 2, "rotation": 2, "greyscale": min(colours, 2)}.get(name, 9)
    assert changed.shape == images.shape and len(distinct(changed)) >= least and torch.equal(images, before)
    torch.testing.assert_close(changed[:, :colours], changed[:, colours:])


@pytest.mark.parametrize(
    ("name", "side", "reach", "mode"), [("shift", 84, 4, "replicate"), ("translation", 16, 2, "constant")]
)
def test_shifts_and_translations_are_crops_of_the_padded_image(name, side, reach, mode):
    image, corners = torch.rand(2, side, side), range(2 * reach + 1)
    padded = torch.nn.functional.pad(image, (reach,) * 4, mode=mode)
    assert distinct(applied(name, image)) == distinct(
        padded[:, y : y + side, x : x + side] for y in corners for x in corners
    )


@pytest.mark.parametrize(
    ("name", "image", "others"),
    [
        ("identity", [[[1, 2], [3, 4]]], []),
        ("flip", [[[1, 2], [3, 4]]], [[[[2, 1], [4, 3]]]]),
        ("rotation", [[[1, 2], [3, 4]]], [[[[2, 4], [1, 3]]], [[[4, 3], [2, 1]]], [[[3, 1], [4, 2]]]]),
        ("rotation", [[[1, 2, 3], [4, 5, 6]]], [[[[6, 5, 4], [3, 2, 1]]]]),
        ("greyscale", [[[1]], [[2]], [[6]]], [[[[3]], [[3]], [[3]]]]),
    ],
)
def test_those_with_few_outcomes_give_each_as_often(name, image, others):
    outcomes = torch.tensor([image, *others], dtype=torch.float32)
    changed = applied(name, outcomes[0], colours=len(image))
    shares = (changed[:, None] == outcomes).flatten(2).all(2).float().mean(0)
    assert shares.sum().item() == pytest.approx(1) and shares.min() > 0.85 / len(outcomes)


@pytest.mark.parametrize("name", ["cutout", "coloured-cutout"])
def test_a_cutout_is_one_rectangle_in_one_colour(name):
    changed = applied(name, torch.full((3, 40, 40), 2.0), colours=3)
    inside = changed[:, 0] != 2
    heights, widths = inside.any(2).sum(1), inside.any(1).sum(1)
    assert torch.equal(inside.sum((1, 2)), heights * widths) and set(heights.tolist()) == set(range(4, 15))
    paint = changed.amin((2, 3))
    assert torch.equal(changed, torch.where(inside[:, None], paint[..., None, None], 2.0))
    assert (paint == 0).all() if name == "cutout" else len(paint.unique()) > 2900 and paint.max() < 1


def test_a_crop_of_a_ramp_has_80_to_100_percent_of_its_slope():
    changed = applied("crop", torch.arange(20.0).expand(1, 20, 20))
    slopes = (changed[:, 0, 0, 14] - changed[:, 0, 0, 4]) / 10
    assert (slopes.min().item(), slopes.max().item()) == pytest.approx((0.8, 1), abs=0.005)


def test_jitter_and_convolution_by_hand(monkeypatch):
    monkeypatch.setattr(torch, "rand", lambda *shape, device: torch.tensor([1.0, 0.0]).view(shape))
    monkeypatch.setattr(torch, "rand_like", lambda x: torch.full_like(x, 0.75))
    # Saturation 1.4 gives (0.06, 0.34) and (0.6, 0.6). Then contrast 0.6 about their mean of 0.4, and brightness 1.2.
    changed = applied("jitter", torch.tensor([[[0.1, 0.6]], [[0.3, 0.6]]]), copies=1, colours=2)
    assert changed.flatten().tolist() == pytest.approx([0.2352, 0.624, 0.4368, 0.624])
    monkeypatch.setattr(torch, "randn", lambda *shape, device: torch.arange(9.0).view(shape))
    changed = applied("convolution", torch.tensor([[[3.0, 6.0]]]), copies=1)
    assert changed.flatten().tolist() == pytest.approx([4 + 2 * 5, 3 + 2 * 4])


def test_noise_and_amplitude_are_drawn_for_every_number():
    noisy, scaled = (applied(name, torch.full((20,), 2.0)) for name in ("noise", "amplitude"))
    assert (noisy.mean().item(), noisy.std(1).mean().item()) == pytest.approx((2, 0.1), abs=0.003)
    assert (scaled.min().item(), scaled.max().item()) == pytest.approx((1.2, 2.4), abs=0.003)
    assert scaled.std(1).mean().item() == pytest.approx(1.2 / 12**0.5, rel=0.03)


def test_encoders_have_their_papers_sizes():
    nature, drq = ENCODERS["nature"]((4, 84, 84), 32, 512), ENCODERS["drq"]((9, 84, 84), 32, 1024)
    assert sum(weight.numel() for weight in nature.parameters()) == 8224 + 32832 + 36928 + 3136 * 512 + 512
    assert nature(torch.rand(2, 4, 84, 84)).shape == (2, nature.size) == (2, 512)
    assert drq(torch.rand(2, 9, 84, 84)).shape == (2, drq.size) == (2, 32 * 35 * 35)
    impala = ENCODERS["impala"]((3, 64, 64), 16, 256)
    assert sum(weight.numel() for weight in impala.parameters()) == 448 + 4 * 2320 + 4640 + 9 * 9248 + 2048 * 256 + 256
    assert impala(torch.rand(2, 3, 64, 64)).shape == (2, impala.size) == (2, 256)


def test_a_residual_block_adds_to_its_input():
    block = ENCODERS["impala"]((1, 16, 16), 1, 4)[0][0][2]
    for weights in block.parameters():
        torch.nn.init.ones_(weights)
    assert block(torch.tensor([2.0, -2.0]).view(2, 1, 1, 1)).flatten().tolist() == [2 + 4, -2 + 2]


@pytest.mark.parametrize("name", sorted(AUGMENTATIONS.keys() - {"convolution"}))
def test_autocast_changes_nothing(name):
    images, results = torch.rand(4, 6, 20, 28), []
    for enabled in (False, True):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled):
            results.append(AUGMENTATIONS[name](3)(images))
    assert torch.equal(*results)
