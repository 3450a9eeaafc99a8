"""Which seats a run's policy plays, who plays the others in training, and who does in evaluations."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gpu_envs import Env, EnvError, Evaluation
from gpu_envs.controllers import Controller
from gpu_envs.interface.on_host import on_host
from gpu_envs.opponents.exploitability import GameTree, has_tree
from gpu_envs.opponents.opposed import EverySide, OneSeat, OneSide, Opposed
from gpu_envs.opponents.seats import (
    Match,
    RandomPlay,
    Seated,
    Seats,
    View,
    all_seats,
    marks,
    seats_named,
    sides_of,
    sides_to_play,
)
from gpu_envs.opponents.teams import how_to_state_teams
from gpu_envs.player import extra_inputs
from gpu_envs.wrappers.lockstep import LockstepEnv

from ..messages.errors import RunError, notify
from ..startup.randomness import keeping_random_state
from ..startup.supports import Supports
from ..stopping.simulator_faults import close_or_warn
from ..tasks.random_play import players_see_the_same
from .loading import POOL, load_opponent, others_than
from .pool import DRAWS, MOST_SLOTS, SNAPSHOTS, Pool, slots_of
from .scores import as_learner, beside_self_play

Evaluate = Callable[[], Evaluation]


class Sides:
    """A checkpoint holds its opponents' weights, so a resumed run meets the same ones."""

    def __init__(self, args: Any, supports: Supports, make_game: Callable[[int], Env]) -> None:
        self.args, self.supports, self.make_game = args, supports, make_game
        self.pool: Pool | None = None
        self.loaded: dict[str, Any] = {}
        if args.team and not args.opponent:
            raise RunError("--team names the side that learns against an --opponent: add that flag.")
        if args.opponent and supports.agents == "players":
            raise RunError("This script plays every seat. Score it with --eval-opponent, or use ppo_gpu --opponent.")
        if args.eval_opponent == POOL:
            raise RunError("--eval-opponent must stay the same throughout: name a run, a controller or random.")

    def wrap(self, game: Env) -> Env:
        if not self.args.opponent:
            return game
        try:
            env = self.opposed(game)
        except (RunError, EnvError):
            close_or_warn(game)
            raise
        env.opponent_changes = self.args.opponent == POOL
        env.capturable &= ".py:" not in self.args.opponent
        return env

    def opposed(self, game: Env) -> Opposed:
        args, sides, alone = self.args, sides_of(game), self.supports.agents == "one agent"
        seats = seats_named(game, args.team or "", args.env_id) if args.team or len(all_seats(game)) < 2 else ()
        if game.action_chunk > 1:
            raise RunError("An opponent acts in every step, so --opponent takes no action_chunk.")
        if game.turn_players:
            return self.in_turns(game, seats)
        if seats:
            if alone and len(seats) > 1:
                raise RunError(f"This script trains one agent, and {args.team} has {len(seats)}: use mappo_gpu.")
            view, rest = View(game, seats, alone), others_than(game, seats)
            if args.opponent == POOL and not (len(rest) == len(seats) and view.mirrors(View(game, rest, alone))):
                raise RunError(
                    f"The other side of {args.env_id} has other spaces than {args.team}, so its earlier policies "
                    "cannot play there. Train all sides with mappo_gpu --opponent pool, and no --team."
                )
            return OneSide(game, functools.partial(self.for_training, needed=rest), view)
        if args.opponent == POOL and self.supports.agents == "teams" and len(sides) < 2:
            raise RunError(f"A pool needs opposing teams. {how_to_state_teams(game)}")
        if args.opponent != POOL or self.supports.agents != "teams":
            choices = sides if len(sides) > 1 else all_seats(game)[:8]
            raise RunError(f"Name the side that learns with --team: {', '.join(choices)}.")
        if args.num_envs and args.num_envs < len(sides):
            raise RunError(f"A pool needs an environment for each team: raise --num-envs to {len(sides)}.")
        slot, side = slots_of(game.num_envs, len(sides))
        table = torch.stack([marks(game, each) for each in (*sides.values(), all_seats(game))])
        return EverySide(game, RandomPlay, table[side[slot]])

    def in_turns(self, game: Env, seats: Seats) -> Opposed:
        args, players = self.args, game.turn_players
        if self.supports.agents != "one agent":
            raise RunError(f"The players of {args.env_id} take turns: use selfplay_gpu, or ppo_gpu with --opponent.")
        if seats and args.opponent == POOL:
            raise RunError("A pool plays the other seats, so the learner must know them all: leave out --team.")
        own = seats or players
        rows = torch.arange(game.num_envs)  # every slot of a pool meets every seat
        seat = torch.tensor([players.index(name) for name in own])[(rows + rows // MOST_SLOTS) % len(own)]
        needed = others_than(game, own) if len(own) == 1 else players
        opponent = functools.partial(self.for_training, needed=needed)
        return OneSeat(game, opponent, seat.to(game.device), seats)

    def load(self, name: str, game: Env, needed: Seats) -> Any:
        if name not in self.loaded:
            with keeping_random_state(game.device):
                self.loaded[name] = load_opponent(name, game, self.args.env_id, needed)
        return self.loaded[name]

    def for_training(self, game: Env, needed: Seats) -> Any:
        if self.args.opponent == POOL:
            return RandomPlay(game)  # until there is a policy
        if not isinstance(opponent := self.load(self.args.opponent, game, needed), Controller):
            return opponent
        if opponent.has_state:
            raise RunError(
                f"{opponent.name} is a class, and training's episodes end at different times: give a function."
            )
        hosted: Any = on_host(opponent.__call__)
        hosted.extra_inputs = opponent.extra_inputs
        return hosted

    def begin(self, env: Any, policy: Any) -> None:
        """With the environment that the script trains in."""
        if self.args.opponent == POOL:
            view = getattr(env, "view", None)
            obs = view.of("obs", env.now["obs"]) if view else env.now["obs"]
            with keeping_random_state(env.device):
                self.pool = Pool(policy, obs, env.results, len(sides_of(env.env)) if isinstance(env, EverySide) else 1)
            mirror = view and View(env.env, others_than(env.env, view.seats), view.alone)
            env.meet(Seated(self.pool.stacked, mirror) if mirror else self.pool.stacked)

    def start_pool(self) -> None:
        """Once the policy has its first weights."""
        if self.pool and not self.pool.taken:
            self.pool.take_snapshot()
            self.pool.deal()

    def end_iteration(self, crossed: Callable[[float], int]) -> None:
        if self.pool and crossed(self.args.total_timesteps / SNAPSHOTS):
            self.pool.take_snapshot()
        if self.pool and crossed(self.args.total_timesteps / DRAWS):
            self.pool.deal()

    def settle(self, env: Env) -> None:
        """Where the policy has no score without an opponent, give it one."""
        game, args = game_of(env), self.args
        if args.eval_opponent is None and (args.opponent or game.turn_players):
            args.eval_opponent = game.usual_opponent if args.opponent in (None, POOL) else args.opponent
        if args.eval_opponent and not env.policy_seats and len(sides_of(game)) < 2 and game.agents:
            raise RunError(f"--eval-opponent needs opposing teams. {how_to_state_teams(game)}")
        if args.opponent and game.turn_players and len(env.policy_seats) != 1:
            with keeping_random_state(game.device):
                if players_see_the_same(self.make_game):
                    notify(
                        "Two players can get the same observation, and this policy is not told its seat. If the best "
                        "move depends on that, use selfplay_gpu, or one --team against a fixed opponent."
                    )
        if args.eval_opponent and not game.reward_teams:
            raise RunError(f"{args.env_id} has one agent, and so no seat for an opponent.")

    def played_by_policy(self, env: Env) -> dict[str, Seats]:
        return sides_to_play(game_of(env), env.policy_seats)

    def eval_opponent(self, env: Env) -> Any:
        game, seats = game_of(env), env.policy_seats
        needed = others_than(game, seats) if len(self.played_by_policy(env)) == 1 else all_seats(game)
        return self.load(self.args.eval_opponent, game, needed) if self.args.eval_opponent else None

    def scoring(self, env: Env, policy: Any, evaluator: Callable[[Any, bool], Evaluate]) -> Evaluate:
        """`evaluator(policy, is_fast)` is for a policy of the whole game, which `is_fast` if it is all tensor code."""
        if (opponent := self.eval_opponent(env)) is None:
            return evaluator(policy, True)
        env = env.env if isinstance(env, LockstepEnv) else env
        game, seats, sides = game_of(env), env.policy_seats, self.played_by_policy(env)
        whole, is_fast = (
            Seated(policy, env.view) if isinstance(env, OneSide) else policy,
            not isinstance(opponent, Controller),
        )
        matches = {team: evaluator(Match(whole, opponent, game, own), is_fast) for team, own in sides.items()}
        self_play = evaluator(policy, True) if game.agents and not seats else None
        is_exact = has_tree(game) and self.args.opponent in (None, POOL) and "hidden" not in extra_inputs(policy)
        tree = self.tree if is_exact and game.device.type != "meta" else None

        def evaluate() -> Evaluation:
            played = {team: play() for team, play in matches.items()}
            if self_play:
                return beside_self_play(self_play(), played, game, sides)
            result = as_learner(played, game, sides)
            return (
                replace(result, figures={**result.figures, "exploitability": tree.of_policy(policy)})
                if tree
                else result
            )

        return evaluate

    @functools.cached_property
    def tree(self) -> GameTree:
        with keeping_random_state(torch.device("cpu")):
            return GameTree(self.make_game(1))

    def state_dict(self) -> dict[str, Tensor]:
        state = {f"pool.{name}": x for name, x in self.pool.tensors().items()} if self.pool else {}
        for number, opponent in enumerate(self.loaded.values()):
            if isinstance(module := getattr(opponent, "inner_policies", [opponent])[0], nn.Module):
                state |= {f"{number}.{name}": x for name, x in module.state_dict().items()}
        return state

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        for name, value in self.state_dict().items():
            value.copy_(saved[name])


def game_of(env: Env) -> Env:
    return game_of(env.env) if isinstance(env, Opposed | LockstepEnv) else env
