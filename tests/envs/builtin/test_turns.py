"""The turn-based games beside PettingZoo's and OpenSpiel's, their scripted players, and exploitability."""

import functools
import itertools

import numpy as np
import pyspiel
import pytest
import torch
from games import Tug
from gymnasium import spaces
from open_spiel.python import policy as spiel_policy
from open_spiel.python.algorithms import exploitability as spiel

import gpu_envs
from gpu_envs.opponents.exploitability import GameTree, rows_of
from gpu_envs.opponents.seats import Match, RandomPlay


def started(env_id, count=1, **kwargs):
    env = gpu_envs.make(env_id, count, **kwargs)
    return env, *env.reset(seed=0)


@pytest.mark.parametrize(("ours", "theirs"), [("tic_tac_toe", "tictactoe_v3"), ("connect_four", "connect_four_v3")])
def test_a_board_game_steps_as_pettingzoos_does(ours, theirs):
    (env, obs, info), (original, *expected) = started(ours, 8), started(f"pettingzoo:pettingzoo.classic.{theirs}", 8)
    assert env.turn_players == original.turn_players and env.outline() == original.outline()
    random, outcomes = RandomPlay(env), set()
    for _ in range(300):
        assert torch.equal(obs, expected[0].float())
        assert all(torch.equal(info[name], expected[-1][name]) for name in ("player", "action_mask"))
        action = random(obs, info["action_mask"])
        (obs, *outcome, info), expected = env.step(action), original.step(action)
        assert all(map(torch.equal, outcome, expected[1:4]))
        assert torch.equal(info["final_obs"], expected[-1]["final_obs"].float())
        outcomes |= set(outcome[0][outcome[1], 0].tolist())
    assert outcomes >= {-1, 1}


def test_a_full_board_is_a_draw_and_an_illegal_move_loses():
    env, *_ = started("connect_four")
    columns = [int(x) for x in "010101232323454545101010323232545454666666"]
    steps = [env.step(torch.tensor([column])) for column in columns]
    assert [bool(step[2]) for step in steps] == [False] * 41 + [True] and steps[-1][1].tolist() == [[0, 0]]
    assert [env.step(torch.tensor([3]))[1] for _ in range(7)][-1].tolist() == [[-1, 1]]


def test_random_openings():
    _, obs, info = started("connect_four", 64, opening_moves=3)
    assert obs.view(64, 42, 2).sum(1).unique(dim=0).tolist() == [[1, 2]] and info["player"].all()
    assert len(obs.unique(dim=0)) > 40
    with pytest.raises(gpu_envs.EnvError, match="6 at most"):
        started("connect_four", opening_moves=7)


@pytest.mark.parametrize("name", ["kuhn_poker", "leduc_poker"])
def test_every_hand_of_poker_goes_as_in_openspiel(name):
    env, *_ = started(name)
    state, originals = env.all_deals(), []
    for cards in state["cards"].tolist():
        originals.append(pyspiel.load_game(name).new_initial_state().child(cards[0]).child(cards[1]))
    while originals:
        obs, info = env.observe(state), env.info(state)
        assert obs.tolist() == [each.information_state_tensor() for each in originals]
        assert info["player"].tolist() == [each.current_player() for each in originals]
        assert info["action_mask"].int().tolist() == [each.legal_actions_mask() for each in originals]
        rows, action = info["action_mask"].nonzero().unbind(1)
        state, reward, ended = env.transition(rows_of(state, rows), action)
        originals = [originals[row].child(move) for row, move in zip(rows.tolist(), action.tolist(), strict=True)]
        assert ended.tolist() == [each.is_terminal() for each in originals]
        assert reward.tolist() == [each.returns() for each in originals]
        pairs = zip(originals, state["cards"][:, -1].tolist(), strict=True)
        originals = [x.child(card) if x.is_chance_node() else x for x, card in pairs if not x.is_terminal()]
        state = rows_of(state, ~ended)


@pytest.mark.parametrize(("name", "uniform"), [("kuhn_poker", 11 / 24), ("leduc_poker", 4.747222 / 2)])
def test_exploitability_is_openspiels(name, uniform):
    env, obs, _ = started(name)
    tree, game = GameTree(env), pyspiel.load_game(name)

    def chances(seen, weights):
        return (seen["obs"].double() @ weights).masked_fill(~seen["action_mask"], -torch.inf).softmax(1)

    weights = torch.randn(obs.shape[1], int(env.single_action_space.n), dtype=torch.float64)
    assert tree.exploitability(functools.partial(chances, weights=0 * weights)) == pytest.approx(uniform)
    table = spiel_policy.TabularPolicy(game)
    seen = {"obs": torch.tensor([each.information_state_tensor() for each in table.states])}
    table.action_probability_array[:] = chances(
        seen | {"action_mask": torch.tensor(table.legal_actions_mask) > 0}, weights
    )
    assert tree.exploitability(functools.partial(chances, weights=weights)) == pytest.approx(
        spiel.exploitability(game, table)
    )


def test_a_best_response_remembers_what_an_observation_leaves_out():
    """The first player is not shown its card again. A uniform player is as exploitable as ever."""
    env, *_ = started("kuhn_poker")
    env.observe = lambda state: torch.cat(
        [env.private(state)[1] & (state["turn"] < 2)[:, None], state["betting"]], dim=1
    )
    assert GameTree(env).exploitability(lambda seen: seen["action_mask"] / 2) == pytest.approx(11 / 24)


def test_a_best_response_knows_its_own_mask():
    """One move, which pays 1, 2 or 3, and the deal forbids the last or none. Always the first could gain 1.5."""

    class Choice(Tug):
        def all_deals(self):
            return {"number": torch.arange(2), "player": torch.zeros(2, dtype=torch.int64)}

        def transition(self, state, action):
            return state, torch.stack([1.0 + action, -1.0 - action], dim=1), action >= 0

        def observe(self, state):
            return torch.zeros(len(state["number"]), 1)

        def info(self, state):
            return super().info(state) | {"action_mask": torch.arange(3) < 2 + state["number"][:, None]}

    (game := Choice(1, "cpu")).single_action_space = spaces.Discrete(3)
    assert GameTree(game).exploitability(lambda seen: seen["action_mask"].cumsum(1) == 1) == 1.5 / 2


def test_a_tree_with_chance_after_the_deal_is_refused():
    class Lucky(Tug):
        def all_deals(self):
            return {"number": torch.arange(2), "player": torch.zeros(2, dtype=torch.int64)}

        def transition(self, state, action):
            return super().transition(state, torch.randint_like(action, 2))

    with pytest.raises(gpu_envs.EnvError, match="draw nothing"):
        GameTree(Lucky(1, "cpu"))


def test_minimax_cannot_be_beaten_and_varies_its_play():
    env, obs, _ = started("tic_tac_toe")
    minimax = env.scripted_policies()["minimax"]()
    assert GameTree(env).exploitability(lambda seen: minimax(seen["obs"])[:, None] == torch.arange(9)) == 0
    assert len(minimax(obs.repeat(200, 1)).unique()) == 9


def test_connect_fours_players_win_block_and_get_stronger_with_depth():
    env, *_ = started("connect_four")
    players = {name: make() for name, make in env.scripted_policies().items()}
    for moves, best in (("01010", 0), ("010101", 0), ("061626", 3)):  # a block, a win before a block, and a row
        env.reset()
        obs = [env.step(torch.tensor([int(column)]))[0] for column in moves][-1]
        assert all(player(obs.repeat(20, 1)).unique().tolist() == [best] for player in players.values())
    for weaker, stronger in itertools.pairwise([RandomPlay(env), players["win_or_block"], players["depth4"]]):
        played = gpu_envs.evaluate(Match(stronger, weaker, env, ("player_1",)), "connect_four", 100)
        assert played.returns[:, 1].mean() > 0.4


@pytest.mark.parametrize("continuous", [False, True])
def test_simple_tags_scripted_agents_beat_random_ones(continuous):
    env, *_ = started("simple_tag", continuous_actions=continuous)
    players, hunters = [RandomPlay(env), env.scripted_policies()["scripted"]()], env.agents.names[:3]
    catches = np.reshape(
        [
            gpu_envs.evaluate(Match(*pair, env, hunters), "simple_tag", 300, env_kwargs=env.kwargs).returns[:, 0].mean()
            for pair in itertools.product(players, repeat=2)
        ],
        (2, 2),
    )
    assert (catches[1] > 3 * catches[0]).all() and (catches[:, 1] < catches[:, 0] / 1.5).all()
