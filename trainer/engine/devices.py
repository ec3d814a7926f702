"""Checks that torch can do on a GPU what a job will ask of it."""

import torch

from trainer.errors import InputError
from trainer.nn.attention.kernels import switch_cudnn_off
from trainer.planning.hardware import BF16_CAPABILITY, driver_version

# The oldest driver for each major version of CUDA.
_OLDEST_DRIVER = {"12": 525, "13": 580}


def usable_gpu(local_rank: int) -> torch.device:
    """Make this rank's GPU the current one, having run a kernel on it."""
    try:
        torch.cuda.init()
        device = torch.device("cuda", local_rank % max(1, torch.cuda.device_count()))
        torch.cuda.set_device(device)
        torch.ones(1, device=device).sum().item()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA raises the first
        raise InputError(_why_unusable(str(error).strip().partition("\n")[0])) from None
    switch_cudnn_off()
    return device


def _why_unusable(reason: str) -> str:
    driver = driver_version()
    cuda = torch.version.cuda
    major = (driver or "").partition(".")[0]
    served = [n for n, oldest in _OLDEST_DRIVER.items() if major.isdigit() and int(major) >= oldest]
    if not served:
        remedy = f"Install NVIDIA driver {max(_OLDEST_DRIVER.values())} or newer"
        remedy += "" if cuda else " and a CUDA build of torch"
    elif cuda is None or cuda.partition(".")[0] not in served:
        remedy = f"Install a build of torch for CUDA {served[-1]}, as pytorch.org describes"
    else:
        remedy = "Check that the GPU is free and sound, and that this build has kernels for it"
    return (
        f"torch {torch.__version__}, built {f'for CUDA {cuda}' if cuda else 'without CUDA'}, "
        f"cannot use this host's GPU with NVIDIA driver {driver or 'unknown'} ({reason}). "
        f"{remedy}, or use hardware=cpu."
    )


def require_precision(device: torch.device, precision: str) -> None:
    """Refuse bf16 on a GPU that has no bf16 arithmetic."""
    if device.type == "cuda" and precision == "bf16":
        major, minor = torch.cuda.get_device_capability(device)
        if major < BF16_CAPABILITY:
            raise InputError(
                f"train.precision=bf16 needs GPUs of compute capability {BF16_CAPABILITY}.0 or "
                f"more, and one of this job's has {major}.{minor}. Use train.precision=fp32."
            )


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator raises a plain RuntimeError."""
    exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return exhausted or "can't allocate memory" in str(error)
