"""Read and replace the state of each global generator, fast enough to do so around every step of a simulator.

The public functions of NumPy and Python convert 624 words one by one, which takes longer than a small simulator's step.
So those bytes are copied as they lie, if a trial on a spare generator finds where, and else the public functions serve.
"""

import ctypes
import random
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Access = tuple[Callable[[], Any], Callable[[Any], object]]


def memory_like(target: object, spare: object, contents: bytes) -> memoryview | None:
    """The bytes of `target`, which must never be freed, at the place where `spare` holds `contents`."""
    if type(target) is not type(spare):
        return None
    start = ctypes.string_at(id(spare), type(spare).__basicsize__).find(contents)
    return memoryview((ctypes.c_char * len(contents)).from_address(id(target) + start)).cast("B") if start > 0 else None


def python_access() -> Access:
    shared: Any = getattr(random.getstate, "__self__", None)
    *words, position = (spare := random.Random(1)).getstate()[1]
    if (memory := memory_like(shared, spare, struct.pack("i624I", position, *words))) is None:
        return random.getstate, random.setstate

    def put(state: tuple[bytes, float | None]) -> None:
        memory[:], shared.gauss_next = state

    return lambda: (memory.tobytes(), shared.gauss_next), put


def numpy_access() -> Access:
    """Normal draws come in pairs. Exchanging the bit generator alone would drop the one that is held back."""
    (spare := np.random.RandomState(1)).standard_normal()
    held_back = struct.pack("id", 1, spare.get_state(legacy=False)["gauss"])
    if (memory := memory_like(getattr(np.random.get_state, "__self__", None), spare, held_back)) is None:
        return np.random.get_state, np.random.set_state
    get_bits, set_bits = np.random.get_bit_generator, np.random.set_bit_generator  # type: ignore[attr-defined]

    def put(state: tuple[np.random.BitGenerator, bytes]) -> None:
        set_bits(state[0])
        memory[:] = state[1]

    return lambda: (get_bits(), memory.tobytes()), put


def torch_state() -> list[torch.Tensor]:
    states = [torch.default_generator.get_state()]
    for generator in torch.cuda.default_generators:  # none until CUDA has started
        states.append(generator.get_state())
    return states


def set_torch_state(states: list[torch.Tensor]) -> None:
    torch.default_generator.set_state(states[0])
    if len(states) > 1:
        for generator, state in zip(torch.cuda.default_generators, states[1:], strict=True):
            generator.set_state(state)


GENERATORS: dict[str, Access] = {
    "torch": (torch_state, set_torch_state),
    "numpy": numpy_access(),
    "python": python_access(),
}
"""A state may be the live generator itself, so one to keep needs a deep copy."""


def comparable_states() -> dict[str, Any]:
    numpy = np.random.get_state(legacy=False)
    return {
        "torch": torch.default_generator.get_state().numpy().tobytes(),
        "numpy": (numpy["has_gauss"], [np.asarray(x).tolist() for x in numpy["state"].values()]),
        "python": random.getstate(),
    }


def used_since(before: dict[str, Any]) -> set[str]:
    """The generators that were drawn from or seeded since `comparable_states` gave that."""
    return {name for name, state in comparable_states().items() if state != before[name]}
