"""Settle `auto` for the device, execution mode and precision, and describe the machine."""

import importlib.metadata
import importlib.util
import math
import os
import platform
import re
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch

from ..messages.errors import RunError, notify
from .flag import Role, Roles

LARGE_PRODUCT = 2**22
# Compiling for CUDA takes a minute or two. It is taken to pay from this many steps or updates of a batch, or in all.
LONG_RUN_BATCHES, LONG_RUN_STEPS = 10**5, 10**9
FIRST_WITH_TRITON, FIRST_WITH_TF32 = (7, 0), (8, 0)


def choose_device(flag: str) -> torch.device:
    if automatic := flag == "auto":
        flag = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d*))?", flag):
        raise RunError(f"--device must be auto, cpu, cuda or cuda:N, not {flag!r}.")
    if flag == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RunError(f"--device {flag} needs a GPU, and torch {torch.__version__} finds none: use --device cpu.")
    index = int(flag.partition(":")[2] or torch.cuda.current_device())
    if index >= torch.cuda.device_count():
        raise RunError(f"There is no {flag}: the GPUs here are numbered 0 to {torch.cuda.device_count() - 1}.")
    torch.cuda.set_device(index)
    keep_float32_exact()
    if has_kernels(device := torch.device("cuda", index)):
        return device
    cause = f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}"
    if not automatic:
        raise RunError(f"{cause}: install a build that has, or use --device cpu.")
    notify(f"{cause}, so this run is on the CPU.")
    return torch.device("cpu")


def has_kernels(device: torch.device) -> bool:
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        return False
    return True


def mode_for_length(roles: Roles) -> str:
    """What `auto` is on CUDA."""
    batch = min(roles.args.num_envs, roles.value(Role.UPDATE_PERIOD) or math.inf)
    return "graph" if roles.args.total_timesteps >= min(LONG_RUN_BATCHES * batch, LONG_RUN_STEPS) else "capture"


def choose_execution(flag: str, device: torch.device, auto_on_cuda: str = "graph") -> str:
    if flag not in ("auto", "eager", "capture", "graph", "compile"):
        raise RunError(f"--execution must be auto, eager, capture, graph or compile, not {flag!r}.")
    if flag == "auto":
        flag = auto_on_cuda if device.type == "cuda" else "graph"
    if (flag == "compile" or (flag == "graph" and device.type == "cuda")) and (missing := missing_compiler(device)):
        if flag == "graph":
            notify(f"Found no {missing}, so CUDA graphs are captured without compiling.")
            return "capture"
        notify(f"Found no {missing}, so this run is eager.")
        return "eager"
    return flag


def missing_compiler(device: torch.device) -> str | None:
    """What torch.compile needs on this device and does not have."""
    compiler = os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))
    if shutil.which(compiler) is None:
        return f"C++ compiler ({compiler}; CXX names another)"
    if device.type == "cuda" and importlib.util.find_spec("triton") is None:
        return "Triton"
    if device.type == "cuda" and torch.cuda.is_available() and capability(device) < FIRST_WITH_TRITON:
        return f"support in Triton for the {torch.cuda.get_device_name(device)}"
    if not any(Path(folder, "Python.h").exists() for folder in include_folders()):
        return "Python.h (on Debian and Ubuntu it is in python3-dev)"
    # Older ones can move an in-place write ahead of a read of the old value (pytorch/pytorch#177631).
    if device.type == "cpu" and torch.__version__ < "2.13":
        return f"reliable CPU compiler in torch {torch.__version__} (2.13 has one)"
    return None


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def include_folders() -> list[str]:
    return [sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY") or ""]


def choose_precision(flag: str, device: torch.device) -> str:
    if flag not in ("auto", "fp32", "tf32", "bf16"):
        raise RunError(f"--precision must be fp32, tf32, bf16 or auto, not {flag!r}.")
    if flag == "tf32" and capability(device) < FIRST_WITH_TF32:
        notify("TF32 needs a GPU from Ampere on, so this run is in fp32.")
        return "fp32"
    if flag != "auto":
        return flag
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if re.search(r"\b(avx512_bf16|amx_bf16)\b", cpu_info()) else "fp32"


def keep_float32_exact() -> None:
    """cuDNN rounds to TF32 unless told not to, and a variable of the environment or any import may allow more of that.

    torch has older and newer switches, and raises if it reads ones that disagree. This order leaves them agreeing.
    """
    backends: Any = torch.backends
    backends.fp32_precision = backends.cudnn.fp32_precision = "none"
    backends.mkldnn.conv.fp32_precision = backends.mkldnn.rnn.fp32_precision = "none"
    backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")


def update_size(roles: Roles) -> float:
    """The multiplications in a hidden layer's product, for a network that takes one row for each transition."""
    envs, batch = roles.args.num_envs, roles.value(Role.BATCH_SIZE)
    rows = (batch or envs) * steps if (steps := roles.value(Role.ROLLOUT_STEPS)) else batch or math.inf
    return rows / roles.value(Role.MINIBATCHES, 1) * roles.value(Role.WIDTH, math.inf) ** 2


def choose_products(device: torch.device, size: float = math.inf) -> None:
    """Exact float32. Its products go to oneDNN on AMD processors with AVX-512, where MKL reaches half that speed.

    torch's only switch for that is its permission to round to bfloat16. oneDNN takes that up only on processors with
    AMX, and the check at the end withdraws it if a product is ever less exact than float32. A call to oneDNN costs
    about 20 µs more, so it is left out if `size`, the multiplications in a typical product, is small.
    """
    keep_float32_exact()
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True  # our shapes are fixed, so timing its algorithms pays
    info, products = cpu_info(), torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    if device.type != "cpu" or "AuthenticAMD" not in info or "avx512_bf16" not in info or "amx" in info:
        return
    products.fp32_precision = "bf16" if size >= LARGE_PRODUCT else "none"
    needs_21_bits = torch.full((256, 256), 1 + 2**-20)
    if not torch.equal(needs_21_bits @ torch.eye(256), needs_21_bits):
        products.fp32_precision = "none"


def cpu_info() -> str:
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def describe_hardware(device: torch.device) -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", cpu_info())
    return {
        "cpu": model[1] if model else platform.processor(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "system": f"{platform.system()} {platform.machine()}",
    }


def describe_versions() -> dict[str, str]:
    versions = {"torch": str(torch.__version__)}  # unlike the package's metadata, this always names the CUDA build
    versions |= {name: importlib.metadata.version(name) for name in ("gymnasium", "numpy")}
    try:
        own = importlib.metadata.version("gatherrl")
    except importlib.metadata.PackageNotFoundError:
        own = "not installed"
    return {"gatherrl": own, "python": platform.python_version(), **versions}
