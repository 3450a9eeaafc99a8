"""simple_crypto: Alice tells Bob a secret bit in public, with a key that Eve does not have."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...interface import Agents, State
from ..drawing import BLUE, GREEN, GREY, RED, Canvas
from .world import ParticleEnv

WORDS = 4


class SimpleCrypto(ParticleEnv):
    """Eve hears Alice's message. Bob has the key and hears it too. Alice has the secret and the key. Nobody moves."""

    agents_talk = True

    def __post_init__(self) -> None:
        self.set_up(Agents(("eve_0", "bob_0", "alice_0"), ("adversary", "agent", "agent"), (4, 8, 8), (WORDS,) * 3))

    def initial_state(self) -> State:
        secret, key = self._one_hot[torch.randint(2, (2, self.num_envs), device=self.device)]
        return {"secret": secret, "key": key, "message": key.new_zeros(self.num_envs, 3, WORDS)}

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        message = self.intensities(action)
        # In mpe2 a guess of all zeros counts as no guess, and costs nothing.
        error = (message - state["secret"][:, None]).square().sum(2) * (message != 0).any(2)
        eve, bob = error[:, 0], error[:, 1]
        return {**state, "message": message}, torch.stack([-eve, eve - bob, eve - bob], dim=1), self.never()

    def observe(self, state: State) -> Tensor:
        said = state["message"][:, 2]
        return self.padded([[said], [state["key"], said], [state["secret"], state["key"]]])

    def state_from(self, original: Any) -> dict[str, Any]:
        agents = original.world.agents
        return {"secret": agents[2].goal_a.color, "key": agents[2].key, "message": [agent.state.c for agent in agents]}

    def render(self) -> np.ndarray:
        """From the top: the secret, then what Alice, Bob and Eve say."""
        canvas, rows = Canvas(2.2, centre=(1.5, -1.5)), [self.state["secret"][0], *self.state["message"][0].flip(0)]
        for y, (row, colour) in enumerate(zip(rows, (GREY, BLUE, GREEN, RED), strict=True)):
            for x, loudness in enumerate(row.tolist()):
                canvas.disc((x, -y), 0.04 + 0.36 * loudness, colour)
        return canvas.frame()
