"""Applying a LoRA's full-width AdaLN updates to a pruned DiT.

They read SiLU(e(t)), which pruning replaced with a narrow table over t. A time-embedding file gives the
wide features back. A · SiLU(e(t)) then depends on t alone, so it is tabulated on the rows of that table.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.reporting import H3Error
from ...models.dit.network import interpolate_rows, time_waves
from ..detection import dit_prefix
from ..keymaps import diffusers_dit, unchanged
from ..opening import open_tensors
from ..tensor_files import StoredTensor
from .adapter import Loaded, Update

_GRID = "silu_t_emb_grid"
_FEATURE_RANK = 32  # the features are a smooth curve, and pruning itself keeps 8 of its directions
_EMBEDDER = [
    f"time_embedder.{layer}.{kind}" for layer in ("proj_in", "proj_out") for kind in ("weight", "bias")
]


@dataclass(frozen=True, eq=False)
class TimeEmbedding:
    path: Path
    width: int
    tensors: tuple[StoredTensor, ...]  # the grid, or the embedder's four

    def features(self, rows: int) -> Tensor:
        """Returns the full-width time features, SiLU(e(t)), at `rows` evenly spaced t from 0 to 1."""
        t = torch.linspace(0, 1, rows)
        tensors = [tensor.read().float() for tensor in self.tensors]
        if len(tensors) == 1:
            return interpolate_rows(tensors[0], t)
        x = time_waves(t, tensors[0].shape[1] // 2)
        return F.silu(F.linear(F.silu(F.linear(x, *tensors[:2])), *tensors[2:]))


def open_time_embedding(path: Path) -> TimeEmbedding:
    """Finds the time embedding in a grid file, or in an unpruned DiT in any layout."""
    stored = open_tensors(path).tensors
    grid = stored.get(_GRID)
    if grid and len(grid.shape) == 2 and grid.shape[0] > 1:
        return TimeEmbedding(path, grid.shape[1], (grid,))
    for locate in unchanged, diffusers_dit:
        names = [dit_prefix(stored) + locate(name).names[0] for name in _EMBEDDER]
        tensors = tuple(stored[name] for name in names if name in stored)
        if _is_embedder(tensors):
            return TimeEmbedding(path, tensors[-1].shape[0], tensors)
    raise H3Error(
        f"{path} is not a time embedding: it has neither {_GRID} nor the four time_embedder tensors. "
        "Use h3_silu_temb_grid.safetensors, or an unpruned H3 model."
    )


def tabulated(changes: Mapping[str, Loaded], features: Tensor) -> dict[str, Update]:
    """Fits a LoRA's AdaLN changes to a pruned model, by computing their effect for each of its timesteps.

    Only changes that add to a weight can be fitted, since pruning removed the weight itself.
    """

    @cache
    def directions() -> Tensor:
        return torch.linalg.svd(features, full_matrices=False).Vh[:_FEATURE_RANK].contiguous()

    updates = {}
    for layer, change in changes.items():
        if isinstance(change, Update):
            updates[layer] = replace(change, down=change.down.float() @ features.T, by_time=True)
            continue
        (part,) = change.parts
        assert part.term is not None
        up = part.term.product(slice(0, part.count), features)(directions()).T.contiguous()
        updates[layer] = Update(directions() @ features.T, up, part.scale, part.bias, by_time=True)
    return updates


def table_weights(table: Tensor, x: Tensor) -> Tensor:
    """Undoes the pruned DiT's time look-up: returns the weight of each row of `table` in each row of `x`.

    So the AdaLN layer's own input tells the time, and the DiT needs no second path to pass it on.
    """
    table = table.to(x.device, torch.float32)
    steps, offsets = table.diff(dim=0), x.float()[:, None] - table[:-1]
    along = ((offsets * steps).sum(-1) / steps.square().sum(-1)).nan_to_num().clamp(0, 1)
    nearest = (offsets - along[..., None] * steps).square().sum(-1).argmin(dim=1, keepdim=True)
    fraction = along.gather(1, nearest)
    weights = fraction.new_zeros(len(x), len(table)).scatter(1, nearest, 1 - fraction)
    return weights.scatter(1, nearest + 1, fraction).to(x.dtype)


def fitted(update: Update, table: Tensor) -> tuple[Update, float]:
    """Fits an ordinary LoRA update to a tabulated one, for a DiT that is not ours, with its relative error.

    The pruned model's own AdaLN layers are such a fit, so the error is small where the table and the time
    embedding come from the same weights.
    """
    wanted = update.down.double().T
    basis = F.pad(table.detach().to("cpu", torch.float64), (0, 1), value=1)
    solution = torch.linalg.lstsq(basis, wanted, driver="gelsd").solution
    error = (basis @ solution - wanted).norm() / wanted.norm()
    bias = update.scale * (update.up.float() @ solution[-1].float())
    if update.bias is not None:
        bias += update.bias
    return Update(solution[:-1].T.float(), update.up, update.scale, bias), float(error.nan_to_num())


def _is_embedder(tensors: tuple[StoredTensor, ...]) -> bool:
    match [tensor.shape for tensor in tensors]:
        case [(hidden, sinusoids), bias, (width, inner), last_bias]:
            is_plain = all(tensor.dtype.itemsize > 1 for tensor in tensors)
            return is_plain and sinusoids % 2 == 0 and (bias, inner, last_bias) == ((hidden,), hidden, (width,))
    return False
