from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, closed_over, read_json, rows, set_up, train

import gpu_benchmark.loading
from gpu_algos import selfplay_gpu as selfplay
from gpu_benchmark.cli import main as gatherrl
from gpu_buffers.run import RunError

GAMES = ROOT / "tests" / "games.py"


def test_lambda_returns_by_hand():
    """Player 0 moves twice, player 1 ends the game, and in the next game player 0 is cut short and moves again."""
    column = lambda *x: torch.tensor(x)[:, None]  # noqa: E731
    reward = column([1.0, -1], [0, 0], [-4, 4], [0, 0], [2, -2])
    value = column([10.0, 99], [20, 99], [99, 30], [40, 99], [50, 99])
    next_value = column([99.0, 99], [99, 99], [99, 99], [6, -6], [8, -8])
    moves = column([1, 0], [1, 0], [0, 1], [1, 0], [1, 0]).bool()
    terminated, done = column([0], [0], [1], [0], [0]).bool(), column([0], [0], [1], [1], [0]).bool()
    returns = selfplay.returns_by_player(reward, value, next_value, moves, terminated, done, gamma=0.5, gae_lambda=0.25)
    second = 0.5 * (0.75 * 30 + 0.25 * 4)
    first = [1 + 0.5 * (0.75 * 20 + 0.25 * -2), -1 + 0.5 * second]
    assert returns[:, 0].tolist() == [first, [-2, second], [-4, 4], [3, -3], [6, -6]]


def test_the_magnet_follows_the_policy_and_pulls_it_back():
    found = set_up("selfplay_gpu", "--magnet-rate 0.25 --magnet-coef 100 --max-grad-norm 0 --learning-rate 0.01")
    policy, magnet = found["policy"].actor[-1].bias, found["magnet"].actor[-1].bias
    for _ in range(closed_over(found["update"])["rollout"].num_steps):
        found["collect"]()
    policy.data[4] = 4.0
    found["prepare"]()
    assert magnet[4] == 1 and found["update"]()["losses/magnet_kl"] > 0.1
    assert policy[4].item() == pytest.approx(3.99, abs=1e-4)


@pytest.mark.parametrize(("flags", "share"), [("", 0.5), ("--sample", 0)])
def test_random_moves_are_legal_and_have_no_advantage(flags, share):
    found = set_up("selfplay_gpu", f"--random-moves 0.5 --num-envs 200 {flags}")
    found["policy"].actor[-1].bias.data.copy_(50 * torch.arange(9))
    rollout, advantages = map(closed_over(found["update"]).get, ("rollout", "advantages"))
    for _ in range(rollout.num_steps):
        found["collect"]()
    found["prepare"]()
    chosen, mask = rollout["chosen"], rollout["action_mask"]
    assert (~chosen).float().mean().item() == pytest.approx(share, abs=0.05) and mask.gather(2, rollout["action"]).all()
    is_likeliest = rollout["action"][..., 0] == (mask * torch.arange(9)).argmax(2)
    assert is_likeliest[chosen].all() and is_likeliest[~chosen].sum() <= (~chosen).sum() / 3
    assert advantages[chosen].all() and not advantages[~chosen].any()


def test_it_learns_to_bluff_in_kuhn_poker_and_ships_the_distribution(capsys):
    result = train("selfplay_gpu", "--env-id kuhn_poker --total-timesteps 1500000 --run-dir run", quick=False)
    assert result["eval_exploitability"] < 0.06 and result["eval_return"] > 0
    best = min(row["eval/exploitability"] for row in rows("run") if "eval/exploitability" in row)
    assert torch.load("run/best.pt")["chosen_by"] == ("exploitability", min(best, result["eval_exploitability"]))

    with pytest.raises(SystemExit, match="add --probabilities"):
        gatherrl(["export", "run", "--onnx", "policy.onnx"])
    gatherrl(["export", "run", "--probabilities", "--onnx", "policy.onnx"])
    jack_after_a_pass, mask = torch.tensor([[0.0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0]]), torch.ones(1, 2, dtype=torch.bool)
    bluff = torch.export.load("run/policy-probabilities.pt2").module()(jack_after_a_pass, mask)[0, 1].item()
    moves = torch.export.load("run/policy.pt2").module()(jack_after_a_pass.repeat(4000, 1), mask.repeat(4000, 1))
    assert 0.15 < bluff < 0.5 and moves.float().mean().item() == pytest.approx(bluff, abs=0.03)

    gatherrl(["eval", "run"])
    printed = float(capsys.readouterr().out.rpartition("exploitability: ")[2].split(",")[0])
    assert printed == pytest.approx(result["eval_exploitability"], rel=0.05)


@pytest.mark.slow
def test_it_learns_tic_tac_toe_and_plays_pettingzoos():
    from pettingzoo.classic import tictactoe_v3

    result = train("selfplay_gpu", "--total-timesteps 3000000 --run-dir run", quick=False)
    assert result["eval_loss_rate"] == 0
    gatherrl(["eval", "run", "--env-id", "pettingzoo:pettingzoo.classic.tictactoe_v3", "--episodes", "4"])
    policy, game = gpu_benchmark.loading.load_policy("run"), tictactoe_v3.env()
    game.reset()
    while not any(game.terminations.values()):
        seen = game.last()[0]
        game.step(policy(seen["observation"].ravel(), action_mask=seen["action_mask"]))
    assert not any(game.rewards.values())


def test_players_who_see_the_same_are_told_whose_turn_it_is():
    flags = f"--env-id {GAMES}:Tug --total-timesteps 100000 --no-sample --run-dir run"
    assert train("selfplay_gpu", flags, quick=False)["eval_win_rate"] > 0.5
    policy = gpu_benchmark.loading.load_policy("run")
    assert [policy(np.float32([1]), player=seat) for seat in (0, 1, "left", "right")] == [1, 0, 1, 0]
    for seat in (2, -1, "middle"):
        with pytest.raises(RunError, match="one of left, right"):
            policy(np.float32([1]), player=seat)
    with pytest.raises(RunError, match="whose turn"):
        policy(np.float32([1]))


@pytest.mark.parametrize("arguments", ["toll=0.1 again=True", "players=3", "unlike=True limit=3"])
def test_a_users_aec_game_trains_as_it_is(arguments, without_export):
    result = train("selfplay_gpu", f"--env-id {GAMES}:Nim --env-kwargs {arguments} --execution auto --run-dir run")
    assert {"eval_return/player_0", "eval_return/player_1"} < result.keys() and "eval_exploitability" not in result
    assert read_json("run/config.json")["args"]["sample"] and Path("run/best.pt").exists()


def test_the_size_of_the_stakes_changes_nothing(without_export, monkeypatch):
    from gpu_envs.builtin.turns import LeducPoker

    payoffs, found = LeducPoker.payoffs, []
    for unit in (2**-20, 2**20):
        monkeypatch.setattr(LeducPoker, "payoffs", lambda *given, unit=unit: unit * payoffs(*given))
        found.append(train("selfplay_gpu", "--env-id leduc_poker")["eval_exploitability"] / unit)
    assert found[0] == pytest.approx(found[1])


@pytest.mark.parametrize(
    ("script", "flags", "advice"),
    [
        ("selfplay_gpu", "--env-id simple_tag", "use mappo_gpu --opponent pool"),
        ("selfplay_gpu", "--opponent random", "--eval-opponent"),
        ("selfplay_gpu", "--eval-opponent minmax", "one of: random, minimax"),
        ("ppo_gpu", "--env-id tic_tac_toe", "use selfplay_gpu, or add --opponent pool"),
        ("mappo_gpu", f"--env-id {GAMES}:Nim", "use selfplay_gpu"),
    ],
)
def test_refusals(script, flags, advice):
    with pytest.raises(RunError, match=advice):
        train(script, flags)
    assert not list(Path().iterdir())
