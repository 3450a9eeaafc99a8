"""simple_speaker_listener: a speaker that cannot move tells a listener which of three landmarks to go to."""

from typing import Any

import torch
from torch import Tensor

from ...interface import Agents, State
from ..drawing import BLUE, GREEN, GREY, RED
from .world import ACCELERATION, MOVES, ParticleEnv, integrate, pick, squared_distances, thrust

WORDS = 3
LANDMARK_COLOURS = [[0.65, 0.15, 0.15], [0.15, 0.65, 0.15], [0.15, 0.15, 0.65]]


class SimpleSpeakerListener(ParticleEnv):
    """The speaker sees the goal's colour. The listener sees its velocity, the landmarks and the last message."""

    agents_talk = True

    def __post_init__(self) -> None:
        self.set_up(Agents(("speaker_0", "listener_0"), ("agent", "agent"), (3, 11), (WORDS, MOVES)))
        self.colours = self.constant(LANDMARK_COLOURS)
        self.acceleration = self.constant([[0.0], [ACCELERATION]])

    def initial_state(self) -> State:
        return {
            **self.scatter(num_landmarks=3),
            "goal": torch.randint(3, (self.num_envs,), device=self.device),
            "message": torch.zeros(self.num_envs, WORDS, dtype=self.dtype, device=self.device),
        }

    def transition(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        intensities = self.intensities(action)
        state = {**integrate(state, self.acceleration * thrust(intensities)), "message": intensities[:, 0, :WORDS]}
        miss = squared_distances(pick(state["landmarks"], state["goal"]), state["position"][:, 1:])[:, 0]
        return state, -miss.repeat(1, 2), self.never()

    def observe(self, state: State) -> Tensor:
        landmarks = (state["landmarks"] - state["position"][:, 1:]).flatten(1)
        return self.padded([[self.colours[state["goal"]]], [state["velocity"][:, 1], landmarks, state["message"]]])

    def state_from(self, original: Any) -> dict[str, Any]:
        speaker = original.world.agents[0]
        goal = original.world.landmarks.index(speaker._goal_b)
        return {**super().state_from(original), "goal": goal, "message": speaker.state.c}

    def looks(self) -> list[tuple[float, str]]:
        """The listener has the colour of its goal."""
        colours = [RED, GREEN, BLUE]
        return [*((0.04, colour) for colour in colours), (0.075, GREY), (0.075, colours[int(self.state["goal"][0])])]
