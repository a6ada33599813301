"""One network's stored weights, seen under our names whatever their layout."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import H3Error
from .keymaps import KeyMap
from .tensor_files import StoredTensor, TensorFiles


@dataclass(frozen=True, eq=False)
class Weights:
    files: TensorFiles
    locate: KeyMap
    settings: dict[str, Any] = field(default_factory=dict)  # what shapes cannot tell, in diffusers' terms

    @property
    def path(self) -> Path:
        return self.files.path

    def __contains__(self, name: str) -> bool:
        return all(stored in self.files.tensors for stored in self.locate(name).names)

    def read(self, name: str, fetch: Callable[[StoredTensor], Tensor] = StoredTensor.read) -> Tensor:
        source = self.locate(name)
        for stored in source.names:
            if stored not in self.files.tensors:
                raise H3Error(f"{self.path} lacks the tensor {stored}. It is incomplete: download it again.")
        return source.join(*(fetch(self.files.tensors[stored]) for stored in source.names))

    def read_row(self, name: str, index: int) -> Tensor:
        return self.read(name, lambda stored: stored.row(index).read())

    def shape(self, name: str) -> tuple[int, ...]:
        try:
            return tuple(self.read(name, StoredTensor.meta).shape)
        except RuntimeError:
            parts = ", ".join(self.locate(name).names)
            raise H3Error(f"In {self.path}, the shapes of {parts} do not fit together.") from None

    def dtype(self, name: str) -> torch.dtype:
        return self.read(name, StoredTensor.meta).dtype

    def depth(self, pattern: str) -> int:
        """How many tensors, from 0 on, fit a name with `{}` for their number."""
        return next(index for index in count() if pattern.format(index) not in self)

    def verify(self, expected: Mapping[str, Tensor], unused: str = "$^") -> None:
        """Refuse a missing or misshapen tensor, and any left over that does not match `unused`."""
        leftover = set(self.files.tensors)
        for name, tensor in expected.items():
            stored = self.locate(name).names
            if (shape := self.shape(name)) != tensor.shape:
                raise H3Error(
                    f"In {self.path}, {stored[0]} has shape {list(shape)} where the rest of the network "
                    f"needs {list(tensor.shape)}. The file is damaged, or is another model."
                )
            leftover.difference_update(stored)
        if unknown := sorted(name for name in leftover if not re.search(unused, name)):
            raise H3Error(
                f"{self.path} has {len(unknown)} tensors that H3 does not, such as {unknown[0]}. "
                "It is a variant that H3 Pack does not implement."
            )
