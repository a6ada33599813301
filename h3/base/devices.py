"""Choosing the device and the precision to compute in, outside ComfyUI."""

from contextlib import AbstractContextManager, nullcontext

import torch

from .reporting import H3Error


def choose_device(name: str | None = None) -> torch.device:
    if name is None:
        if torch.cuda.is_available():  # ROCm answers to this too
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError):
        raise H3Error(f"The device {name!r} is not available here. Use cpu, cuda, cuda:N or mps.") from None
    return torch.device(name)


def current_device(device: torch.device) -> AbstractContextManager[object]:
    """Makes a GPU the current CUDA device for a block, since comfy-kitchen takes tensors from no other."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def compute_dtype(device: torch.device) -> torch.dtype:
    """Returns the dtype that the DiT runs in: bfloat16 where it is native, else float32. Float16 overflows."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "mps":
        native = torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        native = device.type != "cpu"
    return torch.bfloat16 if native else torch.float32
