"""Each bonus by hand, on embeddings that are the observations themselves, and then inside the scripts."""

import math

import pytest
import torch
from support import closed_over, rows, set_up_unscaled, stop_at, train
from torch import nn

from gpu_algos.parts import BONUSES, Inputs, as_vector
from gpu_algos.parts.bonuses import EMBEDDING, inverse_loss
from gpu_algos.parts.episodic_bonuses import SPAN
from gpu_benchmark.commands.capture import identical
from gpu_buffers.run import Adam, RunError

pytestmark = pytest.mark.usefixtures("without_export")

NOBODY, FIRST, ACTION = torch.tensor([False, False]), torch.tensor([True, False]), torch.tensor([0, 1])
EPISODIC = ["e3b", "pseudo-counts", "ngu", "ride", "revd"]
# With squared distances of 0 and 25 in the two environments, their mean is 12.5.
RARITIES = [1 / 1.001, 1 / ((1e-4 / (2 - 0.008 + 1e-4)) ** 0.5 + 0.001)]


def points(*rows):
    return nn.functional.pad(torch.tensor(rows, dtype=torch.float32), (0, EMBEDDING - len(rows[0])))


ORIGIN, APART = points([0, 0], [0, 0]), points([0, 0], [3, 4])


def plain(name):
    """Its other networks give their last biases, which are 0."""
    bonus = BONUSES[name](Inputs(EMBEDDING), 2, 2, 8)
    for weights in bonus.parameters():
        nn.init.zeros_(weights)
    bonus.encoder = nn.Identity()
    getattr(bonus, "rnd", bonus).target = nn.Identity()
    return bonus


def test_rnd_and_icm_are_squared_errors():
    next_obs, rnd, icm = points([4, 0], [2, 2]), plain("rnd"), plain("icm")
    for bonus in (rnd, icm):
        assert bonus.reward(ORIGIN, ACTION, next_obs, NOBODY).tolist() == [16 / 32, 8 / 32]
    assert rnd.loss(ORIGIN, ACTION, next_obs).item() == 0.375
    assert icm.loss(ORIGIN, ACTION, next_obs).item() == pytest.approx(0.375 + math.log(2))


def test_actions_of_several_entries_and_continuous_ones_by_hand():
    choices, numbers = torch.tensor([[2, 0]]), torch.tensor([[0.5, -3.0]])
    assert as_vector(choices, 6).tolist() == [[0, 0, 1, 1, 0, 0]] and as_vector(numbers, 2).tolist() == [[0.5, -1]]
    guess = torch.tensor([[1.0, 1, 2, 1, 3, 4]]).log()
    assert inverse_loss(guess, choices).item() == pytest.approx(math.log(2) + math.log(8))
    assert inverse_loss(torch.tensor([[1.0, 1.0]]), numbers).item() == 4.25


def test_disagreement_is_the_variance_of_four_models(monkeypatch):
    bonus = plain("disagreement")
    bonus.models[-1].bias.data.view(4, -1).copy_(torch.arange(4.0)[:, None])
    assert bonus.reward(ORIGIN, ACTION, APART, NOBODY).tolist() == [1.25, 1.25]
    monkeypatch.setattr(torch, "rand_like", lambda errors: torch.tensor([[0.0], [0], [0], [0.8]]))
    assert bonus.loss(ORIGIN, ACTION, ORIGIN).item() == (0 + 1 + 4) / 4  # the last model's sample is empty


def test_girm_is_the_error_of_its_decoder(monkeypatch):
    bonus = plain("girm")
    assert bonus.reward(ORIGIN, ACTION, APART, NOBODY).tolist() == [0, 25]
    bonus.posterior[-1].bias.data = torch.tensor([1.0, 0, math.log(2), 0])  # means, and log deviations
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    divergence, drawn = 0.5 * (1 + 4 - 1 - 2 * math.log(2)), (3, 1)
    cross_entropy = math.log(sum(map(math.exp, drawn))) - sum(drawn) / 2
    assert bonus.loss(ORIGIN, ACTION, APART).item() == pytest.approx(12.5 + divergence + 100 * cross_entropy)


@pytest.mark.parametrize(
    ("name", "wanted"), [("re3", [math.log(1 + 5), math.log(1 + 20**0.5)]), ("rise", [13**0.5, (4 + 64) ** 0.25])]
)
def test_re3_measures_to_the_third_neighbour_and_rise_to_the_fifth(name, wanted):
    bonus, remembered = plain(name), points([1, 0], [0, 2], [3, 4], [6, 8], [5, 12])
    bonus.memory.fill_(100)[-5:] = remembered
    assert bonus.reward(None, None, APART, NOBODY).tolist() == pytest.approx(wanted)
    assert torch.equal(bonus.memory[-7:-2], remembered)


def test_e3b_falls_with_each_visit_and_forgets_at_an_episodes_end():
    bonus, here = plain("e3b"), points([1, 0], [1, 0])
    rewards = [bonus.reward(None, None, here, torch.tensor([False, step == 1])).tolist() for step in range(3)]
    torch.testing.assert_close(rewards, [[10.0, 10.0], [1 / 1.1, 1 / 1.1], [1 / 2.1, 10.0]], rtol=1e-4, atol=0)
    assert bonus.reward(None, None, points([0, 1], [0, 5]), NOBODY).tolist() == pytest.approx([10, 10])


@pytest.mark.parametrize(
    ("name", "factors", "loss"), [("pseudo-counts", [1, 1], 0), ("ngu", [1, 2], 25 / 64), ("ride", [0, 5], 25 / 64)]
)
def test_pseudo_counts_and_the_two_bonuses_that_multiply_them(name, factors, loss):
    """RND's two errors lie a deviation to either side of their mean."""
    bonus, wanted = plain(name), [factor * rarity for factor, rarity in zip(factors, RARITIES, strict=True)]
    assert bonus.reward(ORIGIN, ACTION, APART, NOBODY).tolist() == pytest.approx(wanted, rel=1e-5)
    assert bonus.loss(ORIGIN, ACTION, APART).item() == pytest.approx(loss + math.log(2))


def test_pseudo_counts_count_ten_visits_among_the_latest_states():
    bonus = plain("pseudo-counts")
    rewards = [bonus.reward(ORIGIN, ACTION, ORIGIN, NOBODY)[0].item() for _ in range(12)]
    assert rewards == pytest.approx([1 / (min(visits, 10) ** 0.5 + 0.001) for visits in range(1, 13)])
    for _ in range(SPAN - 2):
        bonus.reward(APART, ACTION, APART, NOBODY)
    assert bonus.reward(APART, ACTION, ORIGIN, NOBODY)[1].item() == pytest.approx(1, rel=0.01)  # one visit is left


def test_revd_compares_the_last_episode_with_this_one():
    bonus = plain("revd")
    for x in (0, 1, 2, 3, 4, 10, 11, 12, 13, 14):
        assert bonus.reward(None, None, points([x], [x]), FIRST & (x == 4)).tolist() == [0, 0]
    wanted = math.tanh(16 - 14) * ((16 - 0) / (16 - 10)) ** 0.5
    assert bonus.reward(None, None, points([16], [16]), NOBODY).tolist() == pytest.approx([wanted, 0], rel=1e-4)


@pytest.mark.parametrize("name", EPISODIC)
@torch.no_grad()
def test_an_episodes_end_clears_that_environments_memory_alone(name):
    def back_and_forth(ends):
        bonus, places = plain(name), [points([1, 0], [1, 0]), points([0, 1], [0, 1])]
        for step in range(15):
            done = torch.tensor([step == 5 or (ends and step == 13), step == 5])
            reward = bonus.reward(places[step % 2], ACTION, places[1 - step % 2] + step * (name == "revd"), done)
        return reward.tolist()

    (cleared, other), (kept, same) = back_and_forth(True), back_and_forth(False)
    assert kept == same == pytest.approx(other, rel=0.01) and kept > 0
    assert cleared == 0 if name == "revd" else cleared > 2 * kept
    assert [name for name, kind in BONUSES.items() if hasattr(kind, "end_episodes")] == EPISODIC


@pytest.mark.parametrize("name", BONUSES)
@torch.no_grad()
def test_a_new_state_pays_more_than_a_visited_one(name):
    bonus, action = BONUSES[name](Inputs(4), 2, 2, 32), torch.tensor([0, 0])
    seen, trained = torch.randn(2, 1, 4).repeat(1, 2, 1), [w for w in bonus.parameters() if w.requires_grad]
    optimizer = trained and Adam(trained, 0.003)
    for step in range(100):
        before, after = seen[step % 2], seen[1 - step % 2]
        bonus.reward(before, action, after, NOBODY | (step == 49))
        with torch.enable_grad():
            optimizer and optimizer.step(optimizer.gradients(bonus.loss(before, action, after)))
    before, after = seen * torch.tensor([[1], [-1]])
    old, new = bonus.reward(before, action, after, NOBODY)
    assert new > 3 * old >= 0


@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1 pixels=True image_size=16 --encoder nature"])
@pytest.mark.parametrize("name", BONUSES)
def test_it_changes_the_actors_gradient(name, task):
    def moved(coefficient):
        env = task.replace("-v1", "-v1 --env-kwargs max_episode_steps=7")
        parts = set_up_unscaled(
            "ppo_explore_gpu", f"--env-id {env} --num-steps 16 --bonus {name} --bonus-coef {coefficient}"
        )
        for step in ["collect"] * 16 + ["prepare", "update"]:
            parts[step]()
        return parts["policy"].actor.state_dict()

    without = moved(0)
    assert identical(without, moved(0)) and not identical(without, moved(1))


@pytest.mark.usefixtures("probe")
@pytest.mark.parametrize("actions", ["multi_discrete", "box"])
@pytest.mark.parametrize("name", ["icm", "e3b", "ngu", "ride", "disagreement", "girm"])
def test_a_bonus_that_reads_actions_takes_every_kind(name, actions):
    flags = f"--bonus {name} --env-id probe --env-kwargs actions={actions} --total-timesteps 80 --run-dir run"
    train("ppo_explore_gpu", flags)
    assert rows("run")[-1]["losses/bonus_loss"] > 0


@pytest.mark.parametrize(("name", "afresh"), [("rnd", True), ("e3b", False)])
def test_sac_judges_a_drawn_batch_afresh_unless_the_bonus_belongs_to_its_episode(name, afresh, monkeypatch):
    monkeypatch.setattr(BONUSES["rnd"], "novelty", lambda self, obs, action, next_obs: torch.full((len(obs),), 6.0))
    parts = set_up_unscaled("sac_gpu", f"--bonus {name} --bonus-coef 0.5 --gamma 0")
    parts["collect"]()
    batch = parts["replay"].sample(16) | {"reward": torch.ones(16), "bonus": torch.full((16,), 10.0)}
    monkeypatch.setattr(parts["replay"], "sample", lambda size: batch)
    closed_over(parts["update"])["bonus_moments"].variance.fill_(4)
    for weights in parts["critics"].parameters():
        nn.init.zeros_(weights)
    target = 1 + 0.5 * (6 if afresh else 10) / 2
    assert parts["update"]()["losses/qf_loss"].tolist() == pytest.approx([target**2] * 2)


@pytest.mark.parametrize("flags", ["--n-step 3", "--env-id reach --her"])
def test_sac_refuses_a_bonus_for_steps_that_it_rewrites(flags):
    with pytest.raises(RunError, match="takes neither --her nor --n-step"):
        train("sac_gpu", f"--bonus rnd {flags}")


@pytest.mark.parametrize(
    ("script", "name"),
    [("sac_gpu", "ride"), *(pytest.param("ppo_explore_gpu", x, marks=pytest.mark.slow) for x in BONUSES)],
)
def test_it_resumes_bit_for_bit(script, name):
    flags = f"--bonus {name} --env-kwargs max_episode_steps=7 --total-timesteps 200"
    train(script, f"{flags} --run-dir whole")
    stop_at(script, 120, f"{flags} --run-dir parts")
    train(script, f"{flags} --run-dir parts")
    assert identical(*(torch.load(f"{run}/checkpoint.pt", weights_only=True)["state"] for run in ("whole", "parts")))
