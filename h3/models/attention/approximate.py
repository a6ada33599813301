"""comfy-kitchen's cheaper attentions, int8 and sparse (arXiv 2607.24027), and a model file's hints at them.

Sparse attention reads in full only the blocks of keys that score highly, and one summary of each other block.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import kitchen
from ..kitchen import Obstacle, noise, trial
from ..runtime import Attend, Runtime, torch_attention

BLOCK_ROWS = 64
SPARSE_HEAD_DIM = 128
THRESHOLD = 1.3  # a block is read if it scores this many standard deviations above the mean: about a tenth do
SPARSE_BYTES_PER_HEAD = 620  # the kernel's workspace, for each row

_EXTRA_KEYS = 256  # the best single keys of the skipped blocks, which are read too
_MOST_REFERENCE_ROWS = 16_384  # the CPU's reference builds several rows × rows matrices, of 1 GiB each
_MOST_INT8_HEAD_DIM = 256
_TRIAL_ROWS = 1100  # past the kernels' switch to their long-sequence tiles, and no whole number of blocks

INT8_HINT, SPARSE_HINT = "comfy_kitchen_int8", "comfy_kitchen_sol"


class Protected(NamedTuple):
    """The token offsets of a clip's sound and picture, which tell sparse attention what not to skip.

    Every row before the picture is read in full, by every query.
    """

    sound: int  # from here to the picture, queries also read every key
    picture: int


def int8_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    import comfy_kitchen

    return comfy_kitchen.int8_attention(query, key, value).transpose(1, 2)


def sparse_options(protected: Protected) -> dict[str, Any]:
    """Returns the keywords for comfy-kitchen's sparse attention that keep the protected rows exact."""
    stop = -(-protected.picture // BLOCK_ROWS)
    sinks = {"sink_blocks": [0, stop], "sink_q": [protected.sound // BLOCK_ROWS, stop]}
    return {"tau": THRESHOLD, "token_aug": _EXTRA_KEYS, **sinks}


def sparse_attention(protected: Protected, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return sparse_kernel(*(part.transpose(1, 2) for part in (query, key, value)), **sparse_options(protected))


def sparse_kernel(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Runs sparse attention. Query, key, value and result are [batch, rows, heads, head_dim]."""
    import comfy_kitchen

    attend = partial(comfy_kitchen.sol_attn, **options)
    if query.is_cpu:
        heads = map(attend, query.split(1, dim=2), key.split(1, dim=2), value.split(1, dim=2))
        return torch.cat(list(heads), dim=2)
    if query.dtype == torch.float32 and not kitchen.takes("sol_attn", q=query, k=key, v=value):
        return attend(query.bfloat16(), key.bfloat16(), value.bfloat16()).float()
    return attend(query, key, value)


def int8_obstacle(device: torch.device, dtype: torch.dtype, head_dim: int) -> Obstacle:
    if head_dim > _MOST_INT8_HEAD_DIM:
        return f"it takes heads of up to {_MOST_INT8_HEAD_DIM} channels, and this model's have {head_dim}"
    return kitchen.obstacle(device, "int8_attention", (7, 5)) or _int8_trial(device, dtype, head_dim)


def sparse_obstacle(
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    rows: int,
    own_trial: Callable[[torch.device, torch.dtype], Obstacle] | None = None,
) -> Obstacle:
    """Says why sparse attention cannot run here, or None. `own_trial` tests another use of its kernel."""
    tried = own_trial or _sparse_trial
    if head_dim != SPARSE_HEAD_DIM:
        return f"it takes heads of {SPARSE_HEAD_DIM} channels, and this model's have {head_dim}"
    if device.type != "cpu":
        return kitchen.obstacle(device, "sol_attn") or tried(device, dtype)
    if rows > _MOST_REFERENCE_ROWS:
        return f"on a CPU it takes up to {_MOST_REFERENCE_ROWS:,} rows, and this clip has {rows:,}"
    return kitchen.lacking("sol_attn") or tried(device, dtype)


@trial("int8 attention")
def _int8_trial(device: torch.device, dtype: torch.dtype, head_dim: int) -> tuple[Tensor, Tensor]:
    parts = noise(1, _TRIAL_ROWS, 3, 2, head_dim).to(device, dtype).permute(2, 0, 3, 1, 4)
    return int8_attention(*parts), torch_attention(*parts)


def sparse_trial_input(rows: int, prefix: int, stride: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Makes stacked queries, keys and values on which sparse attention must match exact attention."""
    packed = noise(1, rows, 3, 2, SPARSE_HEAD_DIM)
    # The picture's queries look at their own rows, which are never skipped. The prefix's look at any one row.
    packed[:, :, 0] = packed[:, :, 1]
    packed[:, :prefix, 0] = packed[:, : stride * prefix : stride, 1]
    return packed.to(device, dtype).permute(2, 0, 3, 1, 4)


@trial("sparse attention")
def _sparse_trial(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    protected = Protected(0, 4 * BLOCK_ROWS)
    parts = sparse_trial_input(_TRIAL_ROWS, protected.picture, 4, device, dtype)
    return sparse_attention(protected, *parts), torch_attention(*parts)


class Hint(NamedTuple):
    """An attention method that a model file recommends for a transformer block, such as int8."""

    method: str
    threshold: float = 1.0  # sparse attention's τ

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Runs the attention method that a model file recommends, as its maker did: with no rows protected."""
        if self.method == INT8_HINT:
            return int8_attention(query, key, value)
        return sparse_kernel(*(part.transpose(1, 2) for part in (query, key, value)), tau=self.threshold)

    def obstacle(self, device: torch.device, dtype: torch.dtype, head_dim: int, rows: int) -> Obstacle:
        if self.method == INT8_HINT:
            return int8_obstacle(device, dtype, head_dim)
        if self.method == SPARSE_HINT:
            return sparse_obstacle(device, dtype, head_dim, rows)
        return f"H3 Pack does not know the attention {self.method!r}"


Hints = tuple[tuple[Hint, ...], ...]  # each block's, in its order of preference


def parse_hints(config: Any) -> tuple[Hint, ...]:
    """Reads one block's attention hints from their JSON: an object, or a list of objects."""
    entries = config if isinstance(config, list) else [config]
    return tuple(Hint(str(entry.get("attention")), float(entry.get("tau", 1.0))) for entry in entries)


def usable_hints(
    hints: Hints, device: torch.device, dtype: torch.dtype, head_dim: int, rows: int
) -> tuple[Hint | None, ...]:
    """Returns each block's first attention hint that can run here, or () if no block has such a hint."""
    distinct = {hint for of_block in hints for hint in of_block}
    usable = {hint for hint in distinct if not hint.obstacle(device, dtype, head_dim, rows)}
    if not usable:
        return ()
    return tuple(next((hint for hint in of_block if hint in usable), None) for of_block in hints)


def with_hints(runtime: Runtime, hints: Sequence[Hint | None]) -> Runtime:
    """Returns a runtime in which each block that has an attention hint uses that attention."""
    if not hints:
        return runtime
    current: Attend = runtime.attend

    def blocks(each: Iterable[nn.Module]) -> Iterator[nn.Module]:
        nonlocal current
        for index, block in enumerate(runtime.blocks(each)):
            hint = hints[index]
            current = runtime.attend if hint is None else hint.attend
            yield block

    return replace(runtime, blocks=blocks, attend=lambda query, key, value: current(query, key, value))
