"""The models of this machine's processor and GPU."""

from gpu_buffers.run import RunError
from gpu_buffers.run.startup.hardware import choose_device, describe_hardware


def describe(device: str) -> str:
    """The models of the GPU, if `device` is one, and of the processor. Exits if there is no such device."""
    try:
        hardware = describe_hardware(choose_device(device))
    except RunError as error:
        raise SystemExit(f"gatherrl speed: {error}") from None
    return "; ".join(hardware[part] for part in ("gpu", "cpu") if hardware[part])
