"""Adds zero-weight attention gates to a model, so that a FastH3 LoRA can turn them into real ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ...models.runtime import DeferredLinear, Prepare, Prepared
from .adapter import Adapter
from .keys import SPARSE_GATE


class _Zeros(DeferredLinear):
    """A linear layer that stores nothing and gives zeros."""

    bias = None

    def prepare(self, like: Tensor) -> Prepared:
        def zeros(x: Tensor, rows: Sequence[slice] | None = None) -> Tensor:
            return x.new_zeros(len(x), self.out_features)

        return zeros


def new_gates(dit: nn.Module, adapters: Sequence[Adapter]) -> dict[str, nn.Module]:
    """Creates a layer of zeros, by name, for each attention gate that these LoRAs change and the DiT lacks."""
    gates: dict[str, nn.Module] = {}
    for name in {name for adapter in adapters for name in adapter if name.endswith(SPARSE_GATE)}:
        attention: Any = attention_of(dit, name)
        if attention.to_gate_compress is None:
            gates[name] = _Zeros((attention.out_proj.in_features, attention.out_proj.out_features))
    return gates


def attention_of(dit: nn.Module, gate: str) -> nn.Module:
    return dit.get_submodule(gate.rpartition(".")[0])


def with_zeros(prepare: Prepare) -> Prepare:
    """Wraps the function that readies layers, so that it also takes the zero layers put in for missing gates.

    Those come from `new_gates`, and no host knows them.
    """

    @contextmanager
    def prepare_any(layer: nn.Module, like: Tensor) -> Iterator[Prepared]:
        if isinstance(layer, _Zeros):
            yield layer.prepare(like)
            return
        with prepare(layer, like) as prepared:
            yield prepared

    return prepare_any
