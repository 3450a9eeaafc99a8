"""PettingZoo's turn-based games, and a seat in one against an opponent."""

import pytest
import torch
from games import Nim, Tug

import gpu_envs
from gpu_envs.opponents.opposed import OneSeat


def play(env, actions):
    """Of the first copy: each step's reward, whether it was the last, and who moves next."""
    steps = [env.step(torch.full((env.num_envs,), action)) for action in actions]
    return [
        (reward[0].tolist(), bool(end[0] | cut[0]), info.get("player", [None])[0])
        for _, reward, end, cut, info in steps
    ]


def started(game, **kwargs):
    env = gpu_envs.make(game, 2, **kwargs)
    env.reset(seed=0)
    return env


@pytest.mark.parametrize("where", [{}, pytest.param({"worker_processes": 2}, marks=pytest.mark.slow)])
def test_every_player_is_paid_in_the_step_that_pays_it(where):
    env = started("games:Nim", stones=5, toll=0.25, again=True, **where)
    assert env.turn_players == ("player_0", "player_1") and env.agents is None
    assert play(env, [1, 0, 1]) == [([-0.5, 0.5], False, 0), ([-0.25, 0.25], False, 1), ([-0.5, 0.5], True, 0)]
    returns = {"episodic_return": 0, "episodic_return/player_0": -1.25, "episodic_return/player_1": 1.25}
    assert env.pop_episode_statistics() == returns | {"episodic_length": 3}
    env.close()


def test_a_player_who_is_out_is_passed_over():
    steps = play(started(Nim, stones=5, players=3), [1, 0, 0, 0])
    assert [player for *_, player in steps] == [1, 2, 1, 0] and steps[-1][:2] == ([0, 1, -1], True)


def test_unlike_players_are_padded_and_masked():
    env = gpu_envs.make(Nim, unlike=True)
    obs, info = env.reset()
    assert obs.shape == (1, 11) and info["action_mask"].tolist() == [[True, True, False]]
    assert env.step(torch.tensor([0]))[4]["action_mask"].tolist() == [[True, True, True]]


def test_a_time_limit_is_no_termination():
    env = started(Nim, limit=1)
    obs, _, terminated, truncated, info = env.step(torch.tensor([0, 0]))
    assert truncated.all() and not terminated.any() and (obs[0].argmax(), info["final_obs"][0].argmax()) == (7, 6)


def test_two_records_of_rewards_that_disagree_are_refused():
    with pytest.raises(gpu_envs.EnvError, match="_accumulate_rewards"):
        play(started(Nim, stones=1, accumulates=False), [0])


def test_what_has_no_meaning_for_turns_is_refused():
    for attempt in (
        lambda: gpu_envs.make("tic_tac_toe", action_chunk=2),
        lambda: gpu_envs.make("tic_tac_toe", agent_teams="a,b"),
        lambda: gpu_envs.to_gymnasium("tic_tac_toe"),
        lambda: gpu_envs.to_pettingzoo("tic_tac_toe"),
    ):
        with pytest.raises(gpu_envs.EnvError, match=r"turn|at once"):
            attempt()


def test_a_batched_game_must_say_whose_turn_it_is():
    with pytest.raises(gpu_envs.EnvError, match="must give 'player'"):
        started(type("Silent", (Tug,), {"info": lambda self, state: {}}))


def seated(game, seat, reply):
    env = OneSeat(game, lambda game: lambda obs: torch.full((len(obs),), reply), torch.full((2,), seat), ())
    return env, env.reset(seed=0)[0]


def test_a_seat_is_paid_for_the_moves_that_follow_its_own():
    """From 7, the opponent always takes 1. What it pays before the learner's first move is no action's reward."""
    env, obs = seated(gpu_envs.make(Nim, 2, toll=0.25), seat=1, reply=0)
    assert obs[0].argmax() == 6
    obs, reward, terminated, _, info = env.step(torch.tensor([1, 0]))
    assert obs.argmax(1).tolist() == [3, 4] and reward.tolist() == [-0.25, 0] and not terminated.any()
    obs, reward, terminated, _, info = env.step(torch.tensor([1, 0]))
    assert reward.tolist() == [-0.5 + 0.25 - 1, 0] and terminated.tolist() == [True, False]
    assert obs.argmax(1).tolist() == [6, 2] and info["final_obs"].argmax(1).tolist() == [0, 2]


def test_an_opponent_may_move_several_times_in_a_row():
    env, _ = seated(gpu_envs.make(Nim, 2, again=True), seat=0, reply=1)
    assert play(env, [0])[0][:2] == (-1, True)


@pytest.mark.parametrize(("limit", "bootstraps"), [(1, False), (2, True)])
def test_a_time_limit_in_the_opponents_turn_leaves_nothing_to_bootstrap_from(limit, bootstraps):
    env, _ = seated(gpu_envs.make(Nim, 2, limit=limit), seat=0, reply=0)
    _, _, terminated, truncated, _ = env.step(torch.tensor([0, 0]))
    assert truncated.all() and terminated.tolist() == [not bootstraps] * 2


@pytest.mark.parametrize("seat", [0, 1])
def test_a_stated_longest_wait_gives_the_same_steps_and_a_false_one_gives_none(seat):
    def rewards(longest_wait):
        game = gpu_envs.make(Tug, 2, longest_wait=longest_wait)
        game.initial_state = lambda: {"number": torch.arange(2), "player": torch.zeros(2, dtype=torch.int64)}
        env, _ = seated(game, seat, reply=1)
        return torch.stack([env.step(torch.tensor([step % 2, 1]))[1] for step in range(8)])

    assert torch.equal(rewards(2), rewards(None)) and rewards(seat).isnan().any()
