"""Training against a fixed opponent or a pool, and the scores of games."""

import copy
from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from support import (
    ROOT,
    SCRIPTS,
    has_flag,
    module_of,
    read_json,
    resumes_with_the_same_bits,
    rows,
    set_up,
    stop_at,
    train,
)

import gpu_envs
from gpu_benchmark.cli import main as gatherrl
from gpu_benchmark.commands.capture import identical
from gpu_buffers.run import RunError
from gpu_buffers.run.opponents import pool
from gpu_buffers.run.store.kept_policies import KeptPolicies
from gpu_buffers.run.tasks.random_play import examine
from gpu_envs.opponents.opposed import OneSide
from gpu_envs.opponents.seats import View

pytestmark = pytest.mark.usefixtures("without_export")
GAMES = ROOT / "tests" / "games.py"
PENNIES = f"--env-id {GAMES}:Pennies"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def one_side(script):
    supports = module_of(script).SUPPORTS
    continuous = supports.actions == (spaces.Box,)
    team = "agent" if supports.agents == "one agent" else "adversary"
    return (
        f"--env-id simple_tag --env-kwargs continuous_actions={continuous} --opponent scripted --team {team}"
        + " --neighbors 0" * has_flag(script, "--neighbors")
    )


TAKE_A_SIDE = [
    script if script in ("ppo_gpu", "maddpg_gpu") else slow(script)
    for script in SCRIPTS
    if not module_of(script).SUPPORTS.images and script not in ("selfplay_gpu", "distill_gpu")
]


@pytest.mark.parametrize("script", TAKE_A_SIDE)
def test_every_script_takes_a_side(script):
    result = train(script, f"{one_side(script)} --total-timesteps 320 --run-dir run")
    seats = read_json("run/config.json")["seats"]
    assert seats == ["agent_0"] or seats == [f"adversary_{i}" for i in range(3)]
    assert result["eval_return"] < 0 if seats == ["agent_0"] else result["eval_return"] >= 0  # the prey is never paid


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("continuous", [False, True])
def test_a_side_gets_its_own_part_of_each_step(alone, continuous):
    game, whole = (gpu_envs.make("simple_world_comm", 3, continuous_actions=continuous) for _ in range(2))
    theirs = torch.tensor(whole.single_action_space.sample()).expand(3, *whole.single_action_space.shape)
    env = OneSide(game, lambda game: lambda obs: theirs, View(game, ("agent_1",), alone))
    size, ours = whole.agents.obs_sizes[5], torch.tensor(env.single_action_space.sample())
    joint = theirs.clone()
    joint[(slice(None), 5, slice(5))[: joint.dim()]] = ours[0] if not alone else ours
    (env.reset(seed=1), whole.reset(seed=1))
    obs, reward, *_, info = env.step(ours.expand(3, *ours.shape))
    expected = whole.step(joint)
    assert obs.shape[1:] == env.single_observation_space.shape == (1,) * (not alone) + (size,)
    assert torch.equal(obs.flatten(1), expected[0][:, 5, :size]) and torch.equal(reward.flatten(), expected[1][:, 5])
    assert torch.equal(info["final_obs"], obs)


def test_it_learns_to_beat_a_controller_from_either_seat():
    for team in ("player_0", "player_1"):
        flags = f"{PENNIES} --opponent {GAMES}:heads --team {team} --total-timesteps 6144 --eval-episodes 4"
        result = train("ppo_gpu", f"{flags} --run-dir {team}", quick=False)
        assert result["eval_return"] == 5 > result["random_return"]


def test_a_single_agent_script_learns_a_turn_based_game():
    flags = f"--env-id {GAMES}:Nim --env-kwargs stones=4 toll=0.25 --opponent {GAMES}:take_one --team player_1"
    assert train("ppo_gpu", f"{flags} --total-timesteps 8192 --eval-episodes 4", quick=False)["eval_return"] == 1


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("mappo_gpu", "--env-id simple_tag --opponent pool"),
        ("ppo_gpu", "--env-id leduc_poker --opponent pool"),
        slow("maddpg_gpu", "--env-id simple_adversary --opponent pool"),
        slow("maddpg_swarm_gpu", "--env-id simple_tag --opponent pool"),
        slow("qmix_gpu", "--env-id simple_tag --opponent random --team adversary"),
        slow("ppo_rnn_gpu", "--env-id kuhn_poker --opponent pool"),
        slow("dqn_gpu", "--env-id connect_four --opponent win_or_block --team player_1"),
    ],
)
def test_opponents_are_compiled_and_resume_with_the_same_bits(script, flags, capsys):
    assert resumes_with_the_same_bits(script, 280, f"{flags} --execution graph")
    assert rows("whole", timeless=True) == rows("resumed", timeless=True) and "slower" not in capsys.readouterr().err


@pytest.mark.parametrize("script", ["ppo_gpu", slow("mappo_rnn_gpu"), slow("qmix_gpu")])
def test_earlier_policies_play_the_other_side_of_a_symmetric_game(script):
    train(script, f"{PENNIES} --opponent pool --team player_0 --execution auto --run-dir run")
    assert torch.load("run/checkpoint.pt")["state"]["opponents"]["pool.taken"] > 8


def test_a_run_is_an_opponent_in_the_seats_that_it_knows():
    train("mappo_rnn_gpu", "--env-id simple_tag --opponent random --team adversary --run-dir hunters")
    flags = "--env-id simple_tag --opponent hunters@best --execution auto"
    assert resumes_with_the_same_bits("ppo_gpu", 200, f"{flags} --team agent")
    with pytest.raises(RunError, match="cannot play agent_0"):
        train("mappo_gpu", f"{flags} --team adversary")
    with pytest.raises(RunError, match="does not fit simple_tag"):
        train("ppo_gpu", f"{flags} --team agent --env-kwargs num_obstacles=1")


def test_a_resumed_run_meets_its_opponent_as_it_was():
    flags = "--env-id kuhn_poker --opponent rival --run-dir"
    train("selfplay_gpu", "--env-id kuhn_poker --run-dir rival")
    train("ppo_gpu", f"{flags} whole")
    stop_at("ppo_gpu", 200, f"{flags} resumed")
    train("selfplay_gpu", "--env-id kuhn_poker --run-dir rival --total-timesteps 1280")
    train("ppo_gpu", f"{flags} resumed")
    assert rows("whole", timeless=True) == rows("resumed", timeless=True)


@pytest.mark.parametrize(
    "words",
    [
        "mappo_gpu --env-id simple_tag --opponent pool",
        slow("ppo_gpu --env-id tic_tac_toe --opponent pool"),
        slow("dqn_gpu --env-id tic_tac_toe --opponent minimax --learning-starts 100"),
        slow(f"ppo_gpu --env-id kuhn_poker --opponent {GAMES}:take_one"),
    ],
)
def test_a_script_with_an_opponent_can_be_checked(words, capsys):
    gatherrl(["check", *words.split(), "--num-envs", "8"])
    assert "exactly the eager results" in capsys.readouterr().out


def test_a_resumed_run_does_not_meet_another_opponent_unawares():
    Path("rival.py").write_text("def act(obs):\n    return 0 * obs[..., 0]\n")
    flags = "--env-id simple_tag --opponent rival.py:act --team agent --run-dir run"
    stop_at("ppo_gpu", 200, flags)
    Path("rival.py").write_text("def act(obs):\n    return 0 * obs[..., 0] + 1\n")
    with pytest.raises(RunError, match=r"rival\.py changed"):
        train("ppo_gpu", flags)


def test_a_pool_in_an_outside_game_is_compiled_and_like_seats_are_pointed_out(capsys):
    train("ppo_gpu", f"--env-id {GAMES}:Nim --opponent pool --execution auto")
    assert "not told its seat" in (said := capsys.readouterr().err) and "slower" not in said


def test_a_controller_may_take_the_player_and_must_play_legal_moves():
    Path("rival.py").write_text("def act(obs, action_mask, player):\n    return action_mask.argmax(1) * player\n")
    flags = "--env-id tic_tac_toe --opponent rival.py:act"
    train("ppo_gpu", f"{flags} --team player_1 --run-dir run")
    with pytest.raises(gpu_envs.EnvError, match="illegal move"):
        train("ppo_gpu", f"{flags} --team player_2")
    with pytest.raises(SystemExit, match="illegal move"):
        gatherrl(["eval", "random", "--env-id", "tic_tac_toe", "--against", "rival.py:act", "--team", "player_2"])


def test_priorities_by_hand():
    assert pool.priorities(torch.tensor([0.5, -3, torch.nan, 9])).tolist() == [15 / 64, 7 / 64, 1 / 4, 15 / 64]


@pytest.mark.parametrize("script", ["maddpg_gpu", slow("qmix_gpu"), slow("maddpg_swarm_gpu")])
def test_stacked_weights_act_as_each_policy_does_with_no_loop(script):
    found = set_up(script, "--env-id simple_spread")
    policy, obs = found["policy"], torch.randn(7, *found["obs"].shape[1:])
    inputs = [obs, *(torch.randn(7, *row.shape) for row in getattr(policy, "extra_inputs", {}).values())]
    stacked, members = pool.StackedPolicy(policy, 3, obs), [copy.deepcopy(policy) for _ in range(3)]
    for number, member in enumerate(members):
        for name, weights in member.named_parameters():
            stacked.weights[name][number] = weights.data.normal_(0, 0.3)
    first = lambda output: output[0] if isinstance(output, tuple) else output  # noqa: E731
    expected = torch.stack([first(members[row % 3](*inputs))[row] for row in range(7)])
    torch.testing.assert_close(first(stacked(*inputs)), expected)
    assert len(pool.StackedPolicy(policy, 6, obs).program.graph.nodes) == len(stacked.program.graph.nodes)


def test_a_pool_deals_the_snapshots_of_middling_strength():
    policy, results = torch.nn.Linear(1, 1), torch.zeros(16, 2, dtype=torch.float64)
    made, dealt = pool.Pool(policy, torch.zeros(16, 1), results, sides=1), []
    for number in range(4):
        policy.bias.data.fill_(number)
        made.take_snapshot()
    policy.bias.data.fill_(9)
    made.deal()
    for _ in range(200):
        dealt.append(opponents := made.stacked(torch.zeros(16, 1))[:, 0])
        results.copy_(torch.stack([-2 * opponents, torch.full((16,), 2)], dim=1))  # later ones are stronger
        made.deal()
    past, newest = torch.stack(dealt).split([12, 4], dim=1)
    assert (newest == 9).all()
    assert (past.flatten().long().bincount() / past.numel()).tolist() == pytest.approx(
        [7 / 44, 15 / 44, 15 / 44, 7 / 44], abs=0.04
    )


def test_with_a_pool_only_the_learning_side_is_alive():
    found = set_up("mappo_gpu", "--env-id simple_tag --opponent pool")
    hunters, prey, everyone = [True] * 3 + [False], [False] * 3 + [True], [True] * 4
    assert found["info"]["alive"].tolist() == [hunters, prey] * 3 + [everyone] * 2
    found["env"].meet(lambda obs: torch.full((8, 4), 1))
    found["env"].env.state["landmarks"].fill_(9)
    found["env"].env.state["position"].copy_(torch.arange(4.0)[:, None].expand(8, 4, 2))
    found["stream"].step(torch.full((8, 4), 2))
    assert torch.equal(found["env"].env.state["velocity"][..., 0] > 0, found["info"]["alive"])


def test_each_team_is_scored_against_a_fixed_opponent_and_has_its_best():
    train(
        "mappo_gpu", "--env-id simple_tag --eval-opponent scripted --eval-interval 160 --eval-episodes 50 --run-dir run"
    )
    scored = [row for row in rows("run") if "eval/against" in row]
    for file, name in (("best", "against"), ("best-adversary", "against/adversary"), ("best-agent", "against/agent")):
        assert torch.load(f"run/{file}.pt")["chosen_by"] == (name, max(row[f"eval/{name}"] for row in scored))


def test_self_plays_own_return_does_not_choose_the_best():
    policy, kept = torch.nn.Linear(1, 1), KeptPolicies(Path(), None, keep_all=False)
    for step, (own, against) in enumerate([(9, 1), (0, 5), (7, 2)]):
        kept.open(step)
        kept.note(policy, {"step": step}, [{"episodic_return": own, "against": against}])
    assert torch.load("best.pt")["step"] == 1


@pytest.mark.parametrize(
    ("env_id", "rivals"),
    [
        *((name, True) for name in ("simple_tag", "simple_adversary", "simple_push", "simple_crypto", "tag_grid")),
        ("simple_spread", False),
        ("epidemic_economy", False),
        ("pettingzoo:mpe2.simple_speaker_listener_v4", False),
    ],
)
def test_rivals_are_told_from_teams_that_only_have_other_names(env_id, rivals):
    task = examine(gpu_envs.make(env_id, 8), 1000)
    assert (task.has_rivals, task.true_teams) == (rivals, ())


def test_players_whose_rewards_cancel_are_no_teammates(capsys):
    flags = f"{PENNIES} --run-dir run"
    stop_at("mappo_gpu", 200, flags)
    assert "--env-kwargs agent_teams=player_0,player_1 --eval-opponent random" in capsys.readouterr().out
    assert {"eval_return/player_0", "eval_against/player_1"} < train("mappo_gpu", flags).keys()


def test_teams_are_stated_apart_from_who_shares_weights():
    flags = f"{PENNIES} --env-kwargs agent_teams=red,blue"
    apart, shared = set_up("mappo_gpu", flags), set_up("mappo_gpu", f"{flags} weight_groups=all,all")
    assert [len(each["policy"].actors) for each in (apart, shared)] == [2, 1]
    assert shared["env"].agents.teams == ("red", "blue") and identical(shared["policy"].sides, torch.eye(2))
    for value in ("red", "red,", "a b,c", 3):
        with pytest.raises(gpu_envs.EnvError, match="one word for each of player_0, player_1"):
            gpu_envs.make("games:Pennies", agent_teams=value)


@pytest.mark.parametrize(
    ("script", "flags", "cause"),
    [
        ("ppo_gpu", "--opponent random", "no seat for an opponent"),
        ("ppo_gpu", "--eval-opponent random", "no seat for an opponent"),
        ("mappo_gpu", "--eval-opponent random", "needs opposing teams"),
        ("mappo_gpu", "--env-id simple_tag --team agent", "add that flag"),
        ("mappo_gpu", "--env-id simple_tag --opponent random", "--team: adversary, agent"),
        ("mappo_gpu", "--env-id simple_tag --opponent random --team advesary", "Did you mean adversary"),
        ("mappo_gpu", "--env-id simple_tag --opponent random --team adversary,agent", "is everyone"),
        ("mappo_gpu", "--env-id simple_tag --opponent pool --team agent", "other spaces"),
        ("mappo_gpu", "--env-id simple_tag --opponent runs/typo --team agent", "There is no opponent"),
        ("ppo_gpu", "--env-id simple_tag --opponent random --team adversary", "trains one agent"),
        ("ppo_gpu", "--env-id tic_tac_toe --opponent pool --team player_1", "leave out --team"),
        ("mappo_gpu", f"{PENNIES} --opponent pool", "agent_teams=red,blue"),
        ("ppo_population_gpu", "--env-id tic_tac_toe --opponent pool", "name a fixed --opponent"),
        ("impala_gpu", "--env-id tic_tac_toe --opponent pool", "use ppo_gpu"),
    ],
)
def test_refusals(script, flags, cause):
    with pytest.raises((RunError, gpu_envs.EnvError), match=cause):
        train(script, flags)
    assert not list(Path().iterdir())
