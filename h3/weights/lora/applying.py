"""LoRAs on a running DiT: beside each layer that they change, or merged into it where that is allowed.

Most of an update is finer than one int8 step, and rounding to the nearest would erase it. So a merge first adds
noise of up to half a step (dither): each weight then moves by its update on average, and a product sums
thousands of them. The price is more rounding noise, about as much as the file has already.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ...models import kitchen
from ...models.dit.block import MATRICES
from ...models.kitchen import Obstacle, noise, trial
from ...models.linears import Matrix, QuantisedLinear, StreamedLinear, prepare_matrix
from ...models.prefetch import Prefetcher, matrix_layers, with_prefetcher
from ...models.quant.int8 import PreparedInt8
from ...models.quant.kernels import trial_weight
from ...models.quant.quantised import INT8, Quantised, WeightFormat, rotated
from ...models.runtime import Prepare, Prepared, Runtime
from .adapter import Adapter, Change, Loaded, StoredUpdate, Update, loaded
from .gates import attention_of, new_gates, with_zeros
from .patch import Patch
from .patched import Branched, patched

_SLAB_ROWS = 512  # half a group of heads
_ROW_SHIFT = 8  # each row's dither is the last row's, this much further along one sequence
_FINE_RANK, _FINE_DITHER = 8, 1 / 48
_NEGLIGIBLE = 1e-20  # in place of a zero that is divided by
_MOST_STEPS = 10_000  # within float16's range


class Merger:
    """A callable that gives an int8 weight with LoRAs merged into it, whole or as runs of its rows.

    Runs are merged in slabs of one shape, so that a row rounds alike whichever others come with it.
    """

    def __init__(self, weight: Quantised, updates: Sequence[Update]) -> None:
        self._weight = weight
        device = weight.weight.device
        outputs, inputs = weight.shape
        ranks = [_FINE_RANK, *(update.rank for update in updates)]
        rank = -(-sum(ranks) // 8) * 8  # for tensor cores
        self._up = torch.zeros(outputs, rank, dtype=torch.half, device=device)
        self._down = torch.zeros(rank, inputs, dtype=torch.half, device=device)
        fine_up, *ups = self._up[:, : sum(ranks)].split(ranks, 1)
        fine_down, *downs = self._down[: sum(ranks)].split(ranks)

        sizes = []
        reach = torch.full((outputs, 1), _NEGLIGIBLE, device=device)
        for update, down in zip(updates, downs, strict=True):
            turned = rotated(update.down.float(), weight.format)
            peaks = torch.linalg.vector_norm(turned, torch.inf, 1).clamp(min=_NEGLIGIBLE)
            torch.div(turned, peaks[:, None], out=down)
            sizes.append(update.scale * peaks)
            reach += torch.linalg.vector_norm(update.up, torch.inf, 1, True) * sizes[-1].abs().sum()
        # The sum is made in units of a step, except in a row of zeros, whose step is all but nothing.
        self._unit = torch.maximum(weight.weight_scale.abs(), reach / _MOST_STEPS)
        self._step_in_units = (weight.weight_scale / self._unit).half()
        for update, size, up in zip(updates, sizes, ups, strict=True):
            torch.div(update.up * size, self._unit, out=up)

        generator = torch.Generator(device).manual_seed(0)
        sequence = self._up.new_empty(outputs * _ROW_SHIFT + inputs).uniform_(-0.5, 0.5, generator=generator)
        self._dither = sequence.as_strided(weight.shape, (_ROW_SHIFT, 1))
        # float16 itself rounds, to 1/32 of a step or so. A finer dither, inside the product, does for that.
        for fine in fine_up, fine_down:
            fine.normal_(0, (_FINE_DITHER / _FINE_RANK**0.5) ** 0.5, generator=generator)

    def __call__(self, rows: Sequence[slice] | None = None) -> Quantised:
        import comfy_kitchen

        runs = [range(self._weight.shape[0])[part] for part in rows or [slice(None)]]
        size = len(runs[0]) if rows is None else _SLAB_ROWS
        slabs = [slice(start, min(start + size, run.stop)) for run in runs for start in run[::size]]
        sums = self._dither.new_empty(sum(map(len, runs)), self._weight.shape[1])
        for slab, total in zip(slabs, sums.split([slab.stop - slab.start for slab in slabs]), strict=True):
            torch.addcmul(self._dither[slab], self._weight.weight[slab], self._step_in_units[slab], out=total)
            total.addmm_(self._up[slab], self._down)
        codes, scales = comfy_kitchen.quantize_int8_rowwise(sums)
        units = torch.cat([self._unit[run.start : run.stop] for run in runs])
        return Quantised(self._weight.format, codes, scales * units)


def can_merge(changes: Sequence[Change]) -> bool:
    in_memory = [change for change in changes if not isinstance(change, StoredUpdate)]
    return all(isinstance(each, Update) and each.bias is None and not each.by_time for each in in_memory)


def merge_obstacle(device: torch.device) -> Obstacle:
    """Says why LoRAs cannot be merged into weights that run on the int8 kernel, or None if they can."""
    return kitchen.lacking("quantize_int8_rowwise") or _trial(device)


@trial("merging of LoRAs")
def _trial(device: torch.device) -> tuple[Tensor, Tensor]:
    """Tests on this device that a LoRA merged into int8 weights survives the rounding.

    It is a third of an int8 step, and must arrive whole along each of its directions.
    """
    weight = trial_weight(WeightFormat(INT8, 256), device)
    down = (noise(2, weight.shape[1], seed=2) / 4).to(device)
    up = noise(weight.shape[0], 2, seed=3).to(device) * weight.weight_scale
    change = Merger(weight, [Update(down, up)])().dequantise(torch.float32) - weight.dequantise(torch.float32)
    return up.T @ change @ down.T, up.T @ up @ down @ down.T


class _Updates(list[Loaded]):
    """All the LoRA changes to one layer, as a list that the prefetcher can move."""

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "_Updates":
        return _Updates(update.mapped(change) for update in self)


def _read(changes: Sequence[Change]) -> _Updates:
    return _Updates(map(loaded, changes))


def _plain(changes: Sequence[Change], like: Tensor) -> list[Update]:
    return [change.to(like) for change in _read(changes) if isinstance(change, Update)]


def with_loras(prepare: Prepare, dit: nn.Module, adapters: Sequence[Adapter]) -> Prepare:
    """Wraps `prepare` so that the DiT's layers run with these LoRAs, which get gradients if they need them."""
    updates = _by_layer(dit, adapters, new_gates(dit, adapters))
    return _prepare_with(prepare, dit, updates, lambda layer: _read(updates[layer]), merged=())


def add_loras(
    runtime: Runtime, dit: nn.Module, adapters: Sequence[Adapter], device: torch.device, merge: bool
) -> Runtime:
    """Returns a runtime that samples with these LoRAs. Each block's are prefetched from RAM or their file."""
    added = new_gates(dit, adapters)
    if not (updates := _by_layer(dit, adapters, added)):
        return runtime
    if added:
        gates = {attention_of(dit, name): layer for name, layer in added.items()}
        runtime = replace(runtime, prepare=with_zeros(runtime.prepare), gates=gates)
    layers = [layer for layer in matrix_layers(dit, runtime.gates) if layer in updates]
    ahead = Prefetcher({layer: partial(_read, updates[layer]) for layer in layers}, device)
    merged = [layer for layer in layers if merge and can_merge(updates[layer])]

    def fetch(layer: nn.Module) -> Sequence[Loaded]:
        return ahead.take(layer) if layer in ahead else _read(updates[layer])

    prepare = _prepare_with(runtime.prepare, dit, updates, fetch, merged)
    return with_prefetcher(replace(runtime, prepare=prepare), ahead)


def branch_ranks(adapters: Sequence[Adapter], layer: str, merge: bool) -> list[int] | None:
    """Returns the ranks of the LoRAs that are applied to a layer unmerged, or None if any is no plain LoRA."""
    changes = [adapter[layer] for adapter in adapters if layer in adapter]
    if merge and can_merge(changes):
        return []
    ranks = [change.rank for change in changes if not isinstance(change, Patch)]
    return ranks if len(ranks) == len(changes) else None


def merge_in_place(dit: nn.Module, adapters: Sequence[Adapter], like: Tensor) -> list[Adapter]:
    """Merges LoRAs into the int8 weights that the DiT keeps on the device or in RAM, and returns the rest."""
    added = new_gates(dit, adapters)
    updates = _by_layer(dit, adapters, added)
    matrices = set(matrix_layers(dit))
    done = set()
    for name in dict.fromkeys(name for adapter in adapters for name in adapter):
        layer = added.get(name) or dit.get_submodule(name)
        if layer not in matrices or not can_merge(updates[layer]):
            continue
        if isinstance(layer, StreamedLinear) and layer.kept is not None:
            prepared = prepare_matrix(layer.kept, like)
        elif isinstance(layer, QuantisedLinear):
            prepared = layer.prepare(like)
        else:
            continue
        if type(prepared) is PreparedInt8:  # a widened one is merged at each step
            # In runs where a block asks for runs, to get the same bits as merging at each step.
            rows = [slice(None)] if name.endswith(MATRICES[0]) else None
            weight = Merger(prepared.weight, _plain(updates[layer], like))(rows)
            if isinstance(layer, StreamedLinear):
                layer.kept = Matrix(weight, prepared.bias).mapped(Tensor.cpu)
            else:
                layer.set_weight(weight)
            done.add(name)
    return [{name: update for name, update in adapter.items() if name not in done} for adapter in adapters]


def _by_layer(
    dit: nn.Module, adapters: Sequence[Adapter], added: Mapping[str, nn.Module]
) -> dict[nn.Module, list[Change]]:
    updates: dict[nn.Module, list[Change]] = {}
    for adapter in adapters:
        for name, update in adapter.items():
            updates.setdefault(added.get(name) or dit.get_submodule(name), []).append(update)
    return updates


def _prepare_with(
    prepare: Prepare,
    dit: nn.Module,
    changed: Mapping[nn.Module, Sequence[Change]],
    fetch: Callable[[nn.Module], Sequence[Loaded]],
    merged: Sequence[nn.Module],
) -> Prepare:
    @contextmanager
    def prepare_with_loras(layer: nn.Module, like: Tensor) -> Iterator[Prepared]:
        with prepare(layer, like) as prepared:
            if any(isinstance(change, Patch) for change in changed.get(layer, ())):
                prepared = patched(prepared, layer, changed[layer], fetch(layer), dit, like)
            elif layer in changed:
                updates = _plain(fetch(layer), like)
                if layer in merged and isinstance(prepared, PreparedInt8):
                    prepared = PreparedInt8(prepared.weight, prepared.bias, Merger(prepared.weight, updates))
                else:
                    prepared = Branched(prepared, updates, dit)
            yield prepared

    return prepare_with_loras if changed else prepare
