"""Our own games beside plain loop versions of their rules, and simple_spread's difference reward."""

import itertools
import math

import pytest
import torch

import gpu_envs


def rows_of(env, row):
    return {name: value[row].tolist() for name, value in env.state.items()}


def plain_tag(state, action, taggers, side, top_speeds, steps):
    """Changes `state`, and returns the rewards and whether the game is over."""
    position, heading, speed, alive = (state[name] for name in ("position", "heading", "speed", "alive"))
    for i, (acceleration, turn) in enumerate(action):
        if alive[i]:
            heading[i] += max(-1, min(1, turn)) * math.pi / 4
            speed[i] = max(0, min(top_speeds[i], speed[i] + max(-1, min(1, acceleration)) * top_speeds[i] / 4))
            moved = position[i][0] + speed[i] * math.cos(heading[i]), position[i][1] + speed[i] * math.sin(heading[i])
            position[i] = [max(0, min(side, x)) for x in moved]
    state["time"] += 1
    reward = [0.0] * len(action)
    for runner in range(taggers, len(action)):
        gap, nearest = min((math.dist(position[runner], position[tagger]), tagger) for tagger in range(taggers))
        if alive[runner] and gap < 0.4:
            alive[runner], reward[runner], reward[nearest] = False, -10, reward[nearest] + 10
        elif alive[runner] and state["time"] == steps:
            reward[runner] = 1
    return reward, state["time"] == steps or not any(alive[taggers:])


def plain_view(state, i, taggers, side, fastest, steps, slots):
    position, heading, speed, alive = (state[name] for name in ("position", "heading", "speed", "alive"))
    if not alive[i]:
        return [0] * (6 + 6 * slots)
    (x, y), facing = position[i], complex(math.cos(heading[i]), math.sin(heading[i]))
    obs = [2 * x / side - 1, 2 * y / side - 1, facing.real, facing.imag, speed[i] / fastest, 1 - state["time"] / steps]
    others = sorted(
        (j for j in range(len(alive)) if j != i and alive[j]), key=lambda j: math.dist(position[i], position[j])
    )
    for j in others[:slots]:
        offset = complex(position[j][0] - x, position[j][1] - y) / facing
        velocity = speed[j] / fastest * complex(math.cos(heading[j]), math.sin(heading[j])) / facing
        obs += [offset.real, offset.imag, velocity.real, velocity.imag, j < taggers, 1]
    return obs + [0] * (6 + 6 * slots - len(obs))


@pytest.mark.parametrize("slots", [3, 12])
def test_tag_continuous_follows_its_rules(slots):
    kwargs = {"num_taggers": 3, "num_runners": 4, "side": 3, "tagger_speed": 0.3, "runner_speed": 0.2}
    env = gpu_envs.make("tag_continuous", 6, dtype=torch.float64, num_neighbors=slots, max_episode_steps=25, **kwargs)
    env.reset(seed=0)
    rewards, early_ends = set(), 0
    for _ in range(60):
        states, action = [rows_of(env, row) for row in range(6)], 1.5 * torch.randn(6, 7, 2, dtype=torch.float64)
        _, reward, terminated, _, info = env.step(action)
        for row, state in enumerate(states):
            wanted, over = plain_tag(state, action[row].tolist(), 3, 3, [0.3] * 3 + [0.2] * 4, 25)
            assert (reward[row].tolist(), terminated[row], info["final_alive"][row].tolist()) == (
                wanted,
                over,
                state["alive"],
            )
            if len({tuple(point) for point in state["position"]}) == 7:  # two in one corner are a tie
                view = torch.tensor([plain_view(state, i, 3, 3, 0.3, 25, slots) for i in range(7)], dtype=torch.float64)
                torch.testing.assert_close(info["final_obs"][row], view)
            assert info["alive"][row].all() if over else torch.equal(info["alive"][row], info["final_alive"][row])
            rewards, early_ends = rewards | set(wanted), early_ends + (over and state["time"] < 25)
    assert {-10, 1, 10} <= rewards and early_ends


def test_tag_grid_follows_its_rules():
    env, catches = gpu_envs.make("tag_grid", 5, num_taggers=2, side=3), 0
    moves = [(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)]
    _, info = env.reset(seed=0)
    for _ in range(60):
        before, masks, action = env.state["position"].tolist(), info["action_mask"], torch.randint(5, (5, 3))
        _, reward, terminated, _, info = env.step(action)
        for row, cells in enumerate(before):
            assert cells[-1] not in cells[:-1]
            for i, (x, y) in enumerate(cells):
                allowed = [0 <= x + dx < 3 and 0 <= y + dy < 3 for dx, dy in moves]
                assert masks[row, i].tolist() == allowed
                dx, dy = moves[action[row, i]] if allowed[action[row, i]] else (0, 0)
                cells[i] = [x + dx, y + dy]
            catches += (caught := cells[-1] in cells[:-1])
            assert terminated[row] == caught and reward[row].tolist() == ([10, 10, -10] if caught else [0, 0, 0])
            view = [[x, y, *(d for a, b in cells for d in (a - x, b - y))] for x, y in cells]
            torch.testing.assert_close(info["final_obs"][row], torch.tensor(view) / 3)
    assert catches > 10


def test_the_two_step_games_payoffs():
    env = gpu_envs.make("two_step", 8)
    env.reset()
    choices = torch.tensor(list(itertools.product((0, 1), repeat=3)))
    _, reward, terminated, *_ = env.step(choices[:, [0, 2]])
    assert not reward.any() and not terminated.any()
    _, reward, terminated, *_ = env.step(choices[:, 1:])
    assert reward.T.tolist() == [[7, 7, 7, 7, 0, 1, 1, 8]] * 2 and terminated.all()


def test_the_difference_reward_is_what_the_team_loses_without_an_agent():
    env = gpu_envs.make("simple_spread", 3, N=6, local_ratio=0.3, max_cycles=1, dtype=torch.float64)
    assert "difference_reward" not in env.reset(seed=0)[1]
    env.reset(seed=0, options={"training_rewards": True})
    states = [rows_of(env, row) for row in range(3)]  # agents start at rest, so the first step moves nobody
    _, reward, *_, info = env.step(torch.zeros(3, 6, dtype=torch.int64))

    def team_reward(agents, landmarks):
        gaps = sum(min(math.dist(agent, landmark) for agent in agents) for landmark in landmarks)
        return -0.7 * gaps - 0.3 * sum(math.dist(a, b) < 0.3 for a, b in itertools.permutations(agents, 2)) / 6

    for row, state in enumerate(states):
        agents, whole = state["position"], team_reward(state["position"], state["landmarks"])
        assert reward[row].mean().item() == pytest.approx(whole)
        wanted = [whole - team_reward(agents[:i] + agents[i + 1 :], state["landmarks"]) for i in range(6)]
        assert info["difference_reward"][row].tolist() == pytest.approx(wanted)
    assert info["difference_reward"].min() < 0 < info["difference_reward"].max()
