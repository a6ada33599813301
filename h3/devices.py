"""Which device and precision to compute in, outside ComfyUI."""

import gc

import torch

from .errors import H3Error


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


def compute_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where it is native. Never float16, in which the DiT overflows."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "mps":
        native = torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        native = device.type != "cpu"
    return torch.bfloat16 if native else torch.float32


def release_memory(device: torch.device) -> None:
    """Give back what the last stage left in the allocator's cache."""
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
    if device.type == "cuda":  # the pinned RAM that weights passed through
        getattr(torch._C, "_host_emptyCache", int)()


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA has an exception of its own for it."""
    signs = "out of memory", "can't allocate memory", "not enough memory", "status_alloc_failed"
    is_named = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    return is_named or isinstance(error, MemoryError | torch.OutOfMemoryError)
