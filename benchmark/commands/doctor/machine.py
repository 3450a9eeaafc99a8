"""The first check: that the device works at all, and what it is."""

import importlib.metadata
import shutil
import subprocess
from typing import Any

import torch

from gpu_buffers.memory import free_bytes
from gpu_buffers.run.startup import hardware

from .worker import Job


def describe(job: Job) -> dict[str, Any]:
    device = hardware.choose_device(job.device)
    found = hardware.describe_hardware(device)
    found["device"], found["versions"] = str(device), hardware.describe_versions()
    found["free_gigabytes"] = round(min(free_bytes(device), free_bytes(torch.device("cpu"))) / 1e9, 1)
    if device.type == "cuda":
        found["capability"], found["driver"] = hardware.capability(device), driver()
        found["versions"] |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
        found["versions"] |= {each.name: each.version for each in importlib.metadata.distributions(name="triton")}
    return found


def driver() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]
