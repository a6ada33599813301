"""The GPU report's section on exact attention: our order of PyTorch's kernels, beside each of them."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from comfyui_h3.h3.models.runtime import Runtime, torch_attention

from .gpu_timing import Bench, heading, row
from .peers import OURS

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def attention_table(bench: Bench) -> Iterator[str]:
    """Times one group of heads, whose queries, keys and values lie in one tensor as a block's do."""
    sizes = bench.sizes
    rows, heads = sizes.clips[0].rows + sizes.text_rows, min(Runtime().group_heads, sizes.config.block.heads)
    packed = torch.randn(1, rows, 3, heads, sizes.config.block.head_dim, device=bench.device, dtype=bench.dtype)
    parts = packed.permute(2, 0, 3, 1, 4)
    yield heading("Kernel", f"Seconds for {heads} heads of {rows:,} rows")

    def seconds(attend: Callable[..., Tensor | None]) -> object:
        if attend(*parts) is None:  # which also warms it up
            return "not in this PyTorch, or not for this card"
        return bench.seconds(partial(attend, *parts))

    cases = {OURS: torch_attention, "PyTorch's own choice": F.scaled_dot_product_attention}
    cases |= {name: partial(_only, backend) for name, backend in _BACKENDS.items()}
    for name, attend in cases.items():
        yield row(name, bench.attempt(partial(seconds, attend)))


def _only(backend: SDPBackend, *parts: Tensor) -> Tensor | None:
    with sdpa_kernel(backend), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # PyTorch lists why each other kernel was passed over
        try:
            return F.scaled_dot_product_attention(*parts)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return None
