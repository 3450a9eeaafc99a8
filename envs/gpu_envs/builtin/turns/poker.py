"""kuhn_poker and leduc_poker, with OpenSpiel's actions, and its information states as observations."""

import itertools

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ...interface import BatchedEnv, State
from ..drawing import DARK, Canvas

FOLD, CALL, RAISE = range(3)


class Poker(BatchedEnv):
    """The state has each player's card and then any public one, and `betting`: two entries for each turn taken."""

    longest_wait, render_fps = 2, 1

    def __init__(self, num_envs: int, device: torch.device | str, deck: int, dealt: int, size: int, moves: int) -> None:
        seen = spaces.Box(0, 1, (size,))
        super().__init__(num_envs, device, seen, spaces.Discrete(moves), players=("player_0", "player_1"))
        self.hands = torch.tensor(list(itertools.permutations(range(deck), dealt)), device=self.device)
        self.seats, self.deck = torch.arange(2, device=self.device), torch.arange(deck, device=self.device)

    def start(self, cards: Tensor) -> State:
        zeros = torch.zeros_like(cards[:, 0])
        return {"cards": cards, "player": zeros, "turn": zeros.clone(), "pot": torch.ones_like(cards[:, :2])}

    def initial_state(self) -> State:
        return self.start(self.hands[torch.randint(len(self.hands), (self.num_envs,), device=self.device)])

    def all_deals(self) -> State:
        return self.start(self.hands)

    def private(self, state: State) -> list[Tensor]:
        """The mover's seat and card, one-hot."""
        player = state["player"][:, None]
        return [player == self.seats, state["cards"].gather(1, player) == self.deck]

    def payoffs(self, state: State, pot: Tensor, strength: Tensor, folds: Tensor, ended: Tensor) -> Tensor:
        """The winner gains what the loser has put in."""
        first_wins = torch.where(folds, 2 * state["player"] - 1, (strength[:, 0] - strength[:, 1]).sign())
        gain = first_wins * pot.amin(1) * ended
        return torch.stack([gain, -gain], dim=1).float()

    def render(self) -> np.ndarray:
        canvas, cards = Canvas(1.0), self.state["cards"][0].tolist()
        for seat, chips in enumerate(self.state["pot"][0].tolist()):
            canvas.text(
                (-0.8, 0.3 - 0.3 * seat), f"{self.turn_players[seat]}: card {cards[seat]}, {chips} in the pot", DARK
            )
        return canvas.frame()


class KuhnPoker(Poker):
    """Three cards, an ante of 1 and one bet of 1. The actions are pass and bet."""

    def __init__(self, num_envs: int, device: torch.device | str = "cpu") -> None:
        super().__init__(num_envs, device, deck=3, dealt=2, size=11, moves=2)
        self.places = torch.arange(6, device=self.device)

    def start(self, cards: Tensor) -> State:
        return super().start(cards) | {"betting": cards.new_zeros(len(cards), 6, dtype=torch.bool)}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        player, turn = state["player"], state["turn"]
        pot = state["pot"] + (player[:, None] == self.seats) * action[:, None]
        is_even = pot[:, 0] == pot[:, 1]
        folds = (action == 0) & ~is_even
        ended = folds | (is_even & (turn > 0))
        betting = state["betting"] | ((2 * turn + action)[:, None] == self.places)
        changes = {"player": 1 - player, "turn": turn + 1, "pot": pot, "betting": betting}
        return state | changes, self.payoffs(state, pot, state["cards"], folds, ended), ended

    def observe(self, state: State) -> Tensor:
        return torch.cat([*self.private(state), state["betting"]], dim=1).float()

    def info(self, state: State) -> dict[str, Tensor]:
        return {"player": state["player"], "action_mask": torch.ones_like(state["betting"][:, :2])}


class LeducPoker(Poker):
    """Six cards in three ranks, an ante of 1, and two rounds with up to two raises, of 2 and then 4.

    The actions are fold, call and raise. A third raise counts as a call.
    """

    def __init__(self, num_envs: int, device: torch.device | str = "cpu") -> None:
        super().__init__(num_envs, device, deck=6, dealt=3, size=30, moves=3)
        self.places, self.ranks = torch.arange(16, device=self.device), self.deck // 2

    def start(self, cards: Tensor) -> State:
        counters = {name: torch.zeros_like(cards[:, 0]) for name in ("round", "raises")}
        return super().start(cards) | counters | {"betting": cards.new_zeros(len(cards), 16, dtype=torch.bool)}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        player, turn, late = state["player"], state["turn"], state["round"]
        folds, raises = action == FOLD, (action == RAISE) & (state["raises"] < 2)
        stake = state["pot"].amax(1) + raises * (2 + 2 * late)
        pot = torch.where((player[:, None] == self.seats) & ~folds[:, None], stake[:, None], state["pot"])
        closes = ~folds & ~raises & (turn > 0)
        ended = folds | (closes & (late == 1))
        place = (8 * late + 2 * turn + raises)[:, None] == self.places
        changes = {
            "player": (1 - player) * ~closes,
            "turn": (turn + 1) * ~closes,
            "raises": (state["raises"] + raises) * ~closes,
            "round": late.maximum(closes.long()),
            "pot": pot,
            "betting": state["betting"] | (place & ~folds[:, None]),
        }
        ranks = self.ranks[state["cards"]]
        strength = ranks[:, :2] + 3 * (ranks[:, :2] == ranks[:, 2:])  # a pair beats any high card
        return state | changes, self.payoffs(state, pot, strength, folds, ended), ended

    def observe(self, state: State) -> Tensor:
        public = (state["cards"][:, 2:] == self.deck) & (state["round"][:, None] == 1)
        return torch.cat([*self.private(state), public, state["betting"]], dim=1).float()

    def info(self, state: State) -> dict[str, Tensor]:
        is_behind = state["pot"][:, 0] != state["pot"][:, 1]
        mask = torch.stack([is_behind, torch.ones_like(is_behind), state["raises"] < 2], dim=1)
        return {"player": state["player"], "action_mask": mask}
