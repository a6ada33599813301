"""LoRAs on a running DiT: beside each layer that they change, or merged into it where that is allowed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ...models.dit.block import MATRICES
from ...models.linears import Matrix, QuantisedLinear, StreamedLinear, prepare_matrix
from ...models.prefetch import Prefetcher, matrix_layers, with_prefetcher
from ...models.quant.int8 import PreparedInt8
from ...models.runtime import Prepare, Prepared, Runtime
from .adapter import Adapter, Change, Update
from .branch import Branched
from .merging import Merger, can_merge
from .patched import patched


class _Updates(list[Change]):
    """All the LoRA changes to one layer, as a list that the prefetcher can move."""

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "_Updates":
        return _Updates(update.mapped(change) for update in self)


def _plain(changes: Sequence[Change], like: Tensor) -> list[Update]:
    return [change.to(like) for change in changes if isinstance(change, Update)]


def with_loras(prepare: Prepare, dit: nn.Module, adapters: Sequence[Adapter]) -> Prepare:
    """Wraps `prepare` so that the DiT's layers run with these LoRAs, which get gradients if they need them."""
    updates = _by_layer(dit, adapters)
    return _prepare_with(prepare, dit, updates, updates.__getitem__, merged=())


def add_loras(
    runtime: Runtime, dit: nn.Module, adapters: Sequence[Adapter], device: torch.device, merge: bool
) -> Runtime:
    """Returns a runtime that samples with these LoRAs. They stay in RAM, and each block's are prefetched."""
    if not (updates := _by_layer(dit, adapters)):
        return runtime
    layers = [layer for layer in matrix_layers(dit) if layer in updates]
    ahead = Prefetcher({layer: partial(_Updates, updates[layer]) for layer in layers}, device)
    merged = [layer for layer in layers if merge and can_merge(updates[layer])]

    def fetch(layer: nn.Module) -> Sequence[Change]:
        return ahead.take(layer) if layer in ahead else updates[layer]

    prepare = _prepare_with(runtime.prepare, dit, updates, fetch, merged)
    return with_prefetcher(replace(runtime, prepare=prepare), ahead)


def branch_ranks(adapters: Sequence[Adapter], layer: str, merge: bool) -> list[int] | None:
    """Returns the ranks of the LoRAs that run unmerged beside a layer, or None if any is not a plain LoRA."""
    changes = [adapter[layer] for adapter in adapters if layer in adapter]
    if merge and can_merge(changes):
        return []
    ranks = [change.rank for change in changes if isinstance(change, Update)]
    return ranks if len(ranks) == len(changes) else None


def merge_in_place(dit: nn.Module, adapters: Sequence[Adapter], like: Tensor) -> list[Adapter]:
    """Merges LoRAs into the int8 weights that the DiT keeps on the device or in RAM, and returns the rest."""
    updates = _by_layer(dit, adapters)
    matrices = set(matrix_layers(dit))
    done = set()
    for name in dict.fromkeys(name for adapter in adapters for name in adapter):
        layer = dit.get_submodule(name)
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


def _by_layer(dit: nn.Module, adapters: Sequence[Adapter]) -> dict[nn.Module, _Updates]:
    updates: dict[nn.Module, _Updates] = {}
    for adapter in adapters:
        for name, update in adapter.items():
            updates.setdefault(dit.get_submodule(name), _Updates()).append(update)
    return updates


def _prepare_with(
    prepare: Prepare,
    dit: nn.Module,
    changed: Mapping[nn.Module, Sequence[Change]],
    fetch: Callable[[nn.Module], Sequence[Change]],
    merged: Sequence[nn.Module],
) -> Prepare:
    @contextmanager
    def prepare_with_loras(layer: nn.Module, like: Tensor) -> Iterator[Prepared]:
        with prepare(layer, like) as prepared:
            if any(not isinstance(change, Update) for change in changed.get(layer, ())):
                prepared = patched(prepared, layer, changed[layer], fetch(layer), dit, like)
            elif layer in changed:
                updates = _plain(fetch(layer), like)
                if layer in merged and isinstance(prepared, PreparedInt8):
                    prepared = PreparedInt8(prepared.weight, prepared.bias, Merger(prepared.weight, updates))
                else:
                    prepared = Branched(prepared, updates, dit)
            yield prepared

    return prepare_with_loras if changed else prepare
