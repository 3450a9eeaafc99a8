"""Python values as bytes for a checkpoint, which can be read back without running anyone's code."""

import io
import pickle
import re
import sys
from typing import Any

import torch
from torch import Tensor

DATA = re.compile(
    r"builtins\.(set|frozenset|bytearray|complex|range|slice|iter|reversed|enumerate|zip|object|int|float|list|dict)"
    r"|(collections|itertools|datetime|decimal|fractions|array)\.\w+|random\.Random|copyreg\._reconstructor"
    r"|types\.SimpleNamespace|pathlib\.(\w+\.)?\w*Path|numpy\.(ndarray|dtype)|numpy\.random\.[\w.]+"
    r"|numpy\._?core\.\w+\.(_reconstruct|scalar|_frombuffer)|pandas\.(DataFrame|Series|\w*Index)"
    r"|pandas\.(core\.(frame|series|indexes|internals|arrays|dtypes)|_libs)\.[\w.]+"
    rf"|{re.escape(__name__)}\.(tensor|generator)"
)


def tensor(dtype: str, shape: tuple[int, ...], data: bytes, on_cpu: bool) -> Tensor:
    flat = torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
    return flat.view(getattr(torch, dtype)).reshape(shape)


def generator(state: Tensor, device: str) -> torch.Generator:
    return torch.Generator(device).set_state(state.cpu())


def is_users(kind: Any) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return "-packages" not in file and kind.__module__.partition(".")[0] not in sys.stdlib_module_names


class Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
            return tensor, (str(value.dtype).removeprefix("torch."), tuple(value.shape), data, value.is_cpu)
        if isinstance(value, torch.Generator):
            return generator, (value.get_state(), str(value.device))
        return NotImplemented


class Unpacker(pickle.Unpickler):
    """Makes plain data, and objects of the user's own classes. `home` is the simulator's module, under today's name."""

    def __init__(self, data: bytes, home: str, device: torch.device) -> None:
        super().__init__(io.BytesIO(data))
        self.home, self.device = home, device

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, "tensor"):
            return lambda *parts: tensor(*parts).to("cpu" if parts[-1] else self.device)
        if DATA.fullmatch(f"{module}.{name}") and "." not in name:
            return super().find_class(module, name)
        module = module if module in sys.modules else self.home  # a file's module is named after where the file is
        if module in sys.modules and isinstance(found := super().find_class(module, name), type) and is_users(found):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def pack(value: Any) -> bytes | None:
    """None for what has no such form, such as a lock or a connection."""
    try:
        Packer(file := io.BytesIO(), protocol=4).dump(value)
    except Exception:  # whatever the object's own class raises
        return None
    return file.getvalue()
