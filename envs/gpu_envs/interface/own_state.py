"""What a user's simulator keeps on `self`: which of it has changed, and how to put that back."""

import contextlib
import hashlib
import io
import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import EnvError
from .packing import Unpacker, pack

KEPT, LOST = "own.", "lost."
LARGEST_COPY = 2**24  # of a larger value only a hash is kept
CODE = (type, ModuleType, FunctionType, MethodType, BuiltinFunctionType)
SECRET = re.compile(r"key|token|secret|passw|pwd|credential|auth|cookie", re.IGNORECASE)
READS = ("__next__", "send", "read", "readline", "readlines", "seek")


class Leaf(NamedTuple):
    holder: Any
    key: Any
    value: Any

    def assign(self, value: Any) -> None:
        if isinstance(self.holder, dict | list):
            self.holder[self.key] = value
        elif not isinstance(self.holder, tuple):
            object.__setattr__(self.holder, self.key, value)


class Counted:
    """A generator or a file cannot be saved. But how far it was read can, and a new one can be read that far."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._reads: list[list[Any]] = []

    def __iter__(self) -> "Counted":
        return self

    def __next__(self) -> Any:
        return self._read("__next__")

    def __getattr__(self, name: str) -> Any:
        return (lambda *args: self._read(name, *args)) if name in READS else getattr(vars(self).get("_source"), name)

    def _read(self, name: str, *args: Any) -> Any:
        if not self._reads or self._reads[-1][:2] != [name, args]:
            self._reads.append([name, args, 0])
        self._reads[-1][2] += 1
        return getattr(self._source, name)(*args)

    def _catch_up(self, reads: list[list[Any]]) -> None:
        done = sum(count for _, _, count in self._reads)
        for name, args, count in reads:
            for _ in range(done, count):
                with contextlib.suppress(StopIteration):
                    self._read(name, *args)
            done = max(0, done - count)


def members(value: Any) -> dict[Any, tuple[Any, Any]] | None:
    """Each one's holder and value, if it is an object whose attributes are all its state."""
    kind = type(value)
    if isinstance(value, (*CODE, Tensor, np.ndarray, Counted, Iterator, Collection)) and not isinstance(
        value, torch.nn.Module
    ):
        return None
    package = getattr(kind, "__module__", "").partition(".")[0]  # SWIG's pointers have none
    if package in ("random", "logging", "threading", "enum") or hasattr(kind, "_member_map_"):
        return None
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
    found = {name: (value, getattr(value, name)) for name in slots if hasattr(value, name)}
    own = getattr(value, "__dict__", None)
    return found | {name: (own, each) for name, each in own.items()} if isinstance(own, dict) else found or None


def is_structure(value: Any) -> bool:
    """Whether a container holds what must stay the same object, or be left out."""
    if has_secret(value):
        return True
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return any(
        isinstance(item, (Tensor, Iterator, *CODE)) or members(item) is not None or is_structure(item)
        for item in items
        if type(item) not in (int, float, str, bool)
    )


class OwnState:
    """All that can be reached from the object's attributes, but for those that are `left_out`.

    Only what has changed since `begin` is saved. The constructor makes the rest again, so that an edited constant takes
    effect, and a large table costs nothing. Text under a name that could be a secret's is never saved.
    """

    def __init__(self, owner: Any, left_out: Collection[str]) -> None:
        self.owner, self.left_out = owner, left_out
        self.structures: dict[str, list[Any]] = {}
        self.first: dict[str, bytes | None] = {}

    def leaves(self, learn: bool = False) -> dict[str, Leaf]:
        """By path. A container counts by its items only for as long as it has the keys that it began with."""
        found, seen = {}, {id(self.owner)}
        own = members(self.owner) or {}
        waiting = deque((name, Leaf(holder, name, x)) for name, (holder, x) in own.items() if name not in self.left_out)
        while waiting:
            path, leaf = waiting.popleft()
            if isinstance(value := leaf.value, CODE) or (isinstance(value, str | bytes) and is_secret(path, value)):
                continue
            # An object that was not there at the start is saved whole, since the constructor will not make it.
            if learn and members(value) is not None:
                self.structures[path] = [type(value)]
            inner = members(value) if self.structures.get(path) == [type(value)] else None
            if inner is None and isinstance(value, dict | list | tuple):
                keys = list(value) if isinstance(value, dict) else list(range(len(value)))
                if learn and is_structure(value):
                    self.structures[path] = keys
                if self.structures.get(path) == keys or has_secret(value):
                    inner = {key: (value, value[key]) for key in keys}
            if inner is None:
                found[path] = leaf
            elif id(value) not in seen:
                seen.add(id(value))
                waiting += [(f"{path}.{key}", Leaf(holder, key, x)) for key, (holder, x) in inner.items()]
        return found

    def count_reads(self) -> None:
        for leaf in self.leaves(learn=True).values():
            rereadable = not isinstance(leaf.value, io.IOBase) or is_rereadable(leaf.value)
            if isinstance(leaf.value, Iterator) and rereadable and packed(leaf.value) is None:
                leaf.assign(Counted(leaf.value))

    def begin(self) -> None:
        self.first = {path: short(packed(leaf.value)) for path, leaf in self.leaves(learn=True).items()}

    def changed(self) -> dict[str, bytes | None]:
        """Something new that cannot be packed is None."""
        now = {path: packed(leaf.value) for path, leaf in self.leaves().items()}
        return {path: data for path, data in now.items() if short(data) != self.first.get(path, b"")}

    def state_dict(self, device: torch.device) -> dict[str, Tensor]:
        """Bytes, by path. What cannot be read back is only named."""
        state = {}
        for path, data in self.changed().items():
            try:
                self.unpack(data or b"", device)
            except Exception:
                data = None
            key, data = (LOST + path, b"\0") if data is None else (KEPT + path, data)
            state[key] = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        return state

    def load_state_dict(self, state: Mapping[str, Tensor], device: torch.device) -> None:
        require_saved(state, type(self.owner).__name__)
        saved = {key.removeprefix(KEPT): x.cpu().numpy().tobytes() for key, x in state.items() if key.startswith(KEPT)}
        for path in self.changed().keys() - saved.keys():
            if (first := self.first.get(path)) and first.startswith(b"\x80"):  # a pickle, and not a hash
                saved[path] = first
        leaves = self.leaves()
        # A generator may change other values as it is read.
        for path in sorted(saved, key=lambda path: not (path in leaves and isinstance(leaves[path].value, Counted))):
            put(leaves.get(path) or self.new_leaf(path), self.unpack(saved[path], device))

    def new_leaf(self, path: str) -> Leaf:
        """For what the simulator had not made yet, or holds in another form."""
        holder, (*parents, name) = self.owner, path.split(".")
        for step in parents:
            holder = holder[key_in(holder, step)] if isinstance(holder, dict | list | tuple) else getattr(holder, step)
        return Leaf(holder, key_in(holder, name), None)

    def unpack(self, data: bytes, device: torch.device) -> Any:
        return Unpacker(data, type(self.owner).__module__, device).load()


def require_saved(state: Mapping[str, Any], name: str) -> None:
    if lost := [key.partition(LOST)[2] for key in state if re.search(rf"(^|\.){re.escape(LOST)}", key)]:
        raise EnvError(
            f"{name} changes self.{lost[0]}, which no checkpoint can hold. Keep it in tensors, arrays or plain values. "
            f"If a resumed run may start it afresh, give the class unsaved_attributes = ({lost[0].split('.')[0]!r},)."
        )


def is_secret(path: str, text: str | bytes) -> bool:
    return bool(SECRET.search(path)) or (isinstance(text, str) and bool(re.search(r"://[^/\s]*@", text)))


def has_secret(value: Any) -> bool:
    texts = value.items() if isinstance(value, dict) else ()
    return any(isinstance(text, str | bytes) and is_secret(str(key), text) for key, text in texts)


def is_rereadable(file: Any) -> bool:
    return not file.closed and file.readable() and file.seekable()


def key_in(holder: Any, name: str) -> Any:
    if isinstance(holder, dict):
        return next((key for key in holder if str(key) == name), name)
    return int(name) if isinstance(holder, list | tuple) else name


def packed(value: Any) -> bytes | None:
    return pack(value._reads if isinstance(value, Counted) else value)


def short(data: bytes | None) -> bytes | None:
    return b"#" + hashlib.sha256(data).digest() if data and len(data) > LARGEST_COPY else data


def put(leaf: Leaf, value: Any) -> None:
    """In place where that can be done, since something else may hold the same object."""
    old = leaf.value
    if isinstance(old, Counted):
        return old._catch_up(value)
    if isinstance(old, Tensor | np.ndarray) and isinstance(value, type(old) if isinstance(old, np.ndarray) else Tensor):
        if (old.shape, old.dtype) == (value.shape, value.dtype):
            with contextlib.suppress(RuntimeError, ValueError):  # if its elements share memory, or it is read-only
                old.detach().copy_(torch.as_tensor(value)) if isinstance(old, Tensor) else np.copyto(old, value)
                return None
    elif type(old) is type(value) and isinstance(old, list | deque | dict | set):
        old.clear()
        old.extend(value) if isinstance(old, list | deque) else old.update(value)
        return None
    elif type(old) is type(value) is np.random.Generator:
        old.bit_generator.state = value.bit_generator.state
        return None
    return leaf.assign(value)
