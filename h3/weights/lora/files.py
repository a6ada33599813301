"""A LoRA file: understood and checked from its header, and then read a layer at a time."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from ...base.errors import H3Error
from ...base.files import whole_file
from ..keymaps import diffusers_dit
from ..tensor_files import StoredTensor, TensorFiles, as_safetensors, open_file
from .adapter import Adapter, Update, comfy_tensors
from .alphas import StatedAlpha, stated_alpha
from .dialects import Dialect, Key, dialect_of, parse_key, unsupported_method
from .turbo import Turbo, known_turbo, published_alpha

_FORMAT_VERSION = "1"
_QKV = "attn.qkv_proj"


@dataclass(frozen=True, eq=False)
class StoredModule:
    """What the file holds for one layer, or for one of Q, K and V."""

    name: str
    tensors: dict[str, StoredTensor] = field(default_factory=dict)  # by role

    @property
    def rank(self) -> int:
        return self.tensors["down"].shape[0] if "down" in self.tensors else 0

    @property
    def inputs(self) -> int | None:
        return self.tensors["down"].shape[1] if "down" in self.tensors else None

    @property
    def outputs(self) -> int:
        return self.tensors["up" if "up" in self.tensors else "bias"].shape[0]


@dataclass(frozen=True, eq=False)
class LoraFile:
    path: Path
    dialect: Dialect
    layers: dict[str, dict[int, StoredModule]]  # by our name, then by part
    alpha: StatedAlpha | None
    turbo: Turbo | None

    @property
    def modules(self) -> list[StoredModule]:
        return [module for parts in self.layers.values() for module in parts.values()]

    @property
    def lacks_alpha(self) -> bool:
        return self.alpha is None and any(m.rank and "alpha" not in m.tensors for m in self.modules)

    def describe(self) -> dict[str, Any]:
        turbo = self.turbo
        return {
            "kind": "lora",
            "dialect": self.dialect.value,
            "modules": len(self.layers),
            "ranks": sorted({module.rank for module in self.modules} - {0}),
            "alpha": self.alpha.alpha if self.alpha else "rank" if self.lacks_alpha else "per module",
            "adaln_widths": sorted({m.inputs for m in self._adaln_modules() if m.inputs}),
            "turbo": turbo and {"steps": turbo.steps, "shifts": list(turbo.shifts)},
            "bytes": sum(tensor.size for module in self.modules for tensor in module.tensors.values()),
        }

    def part_count(self, layer: str) -> int:
        return 3 if self.dialect is Dialect.PEFT and layer.endswith(_QKV) else 1

    def read(self, layer: str, inputs: int, head_dim: int) -> Update:
        """Reads one layer's update. `inputs` is its input's width, which a bias alone does not tell."""
        parts = {part: self._read_module(module, inputs) for part, module in self.layers[layer].items()}
        update = _fused(parts) if self.part_count(layer) > 1 else parts[0]
        bias = None if update.bias is None else self._in_our_order(layer, update.bias, head_dim)
        return Update(update.down, self._in_our_order(layer, update.up, head_dim), update.scale, bias)

    def _adaln_modules(self) -> list[StoredModule]:
        return [parts[0] for layer, parts in self.layers.items() if "adaln_proj" in layer]

    def _read_module(self, module: StoredModule, inputs: int) -> Update:
        tensors = {role: _read_float(stored) for role, stored in module.tensors.items()}
        if not module.rank:
            return Update(torch.empty(0, inputs), torch.empty(module.outputs, 0), bias=tensors["bias"])
        if "alpha" in tensors:
            scale = tensors["alpha"].item() / module.rank
        else:
            scale = self.alpha.scale(module.name, module.rank) if self.alpha else 1.0
        return Update(tensors["down"], tensors["up"], scale, tensors.get("bias"))

    def _in_our_order(self, layer: str, rows: Tensor, head_dim: int) -> Tensor:
        if self.dialect is Dialect.DIFFSYNTH and layer.endswith(_QKV):
            return rearrange(rows, "(head part d) ... -> (part head d) ...", part=3, d=head_dim)
        if self.dialect is Dialect.PEFT:
            return diffusers_dit(f"{layer}.weight").join(rows)
        return rows


def open_lora(path: Path) -> LoraFile:
    return lora_in(open_file(path))


def lora_in(files: TensorFiles) -> LoraFile:
    path = files.path
    keys = {name: key for name in sorted(files.tensors) if (key := parse_key(name))}
    _refuse_strangers(path, sorted(files.tensors.keys() - keys.keys()), len(files.tensors))

    layers: dict[str, dict[int, StoredModule]] = {}
    for name, key in keys.items():
        module = layers.setdefault(key.layer, {}).setdefault(key.part, StoredModule(key.module))
        if key.role in module.tensors or key.module != module.name:
            raise H3Error(f"{path} changes {key.layer} twice, the second time as {name}. Export it again.")
        module.tensors[key.role] = files.tensors[name]

    dialect = _one_dialect(path, keys)
    alpha = stated_alpha(files)
    if alpha is None and dialect is Dialect.PEFT and (known := published_alpha(path)):
        alpha = StatedAlpha(known)
    lora = LoraFile(path, dialect, layers, alpha, known_turbo(path))
    for module in lora.modules:
        _check_whole(path, module)
    return lora


def save_lora(adapter: Adapter, path: Path, is_precious: bool = True) -> None:
    metadata = {"format": "pt", "h3pack.lora_version": _FORMAT_VERSION}
    with whole_file(path, is_precious) as file:
        file.write(as_safetensors(comfy_tensors(adapter), metadata))


def _refuse_strangers(path: Path, strangers: list[str], total: int) -> None:
    for name in strangers:
        if method := unsupported_method(name):
            raise H3Error(
                f"{path} uses {method}, which H3 Pack does not implement: it has {name}. Use a plain LoRA."
            )
    if len(strangers) == total:
        example = f", such as {strangers[0]}," if strangers else ""
        raise H3Error(
            f"{path} is not a LoRA for H3: none of its {total} tensors{example} belongs to an H3 layer. "
            "Use one that was trained on MiniMax H3."
        )
    if strangers:
        raise H3Error(
            f"{len(strangers)} of the {total} tensors in {path}, such as {strangers[0]}, belong to no H3 "
            "layer. It is a LoRA for another model or a variant. Use one that was trained on MiniMax H3."
        )


def _one_dialect(path: Path, keys: dict[str, Key]) -> Dialect:
    """Dialects differ in the order of rows, so a mixture could only be guessed at."""
    matrices = {name: key for name, key in keys.items() if key.role in ("down", "up")}
    examples = {dialect_of(name, key): name for name, key in (matrices or keys).items()}
    if len(examples) > 1:
        names = " and ".join(examples.values())
        raise H3Error(f"{path} mixes LoRA dialects: it has {names}. Use the files that it was merged from.")
    return next(iter(examples))


def _check_whole(path: Path, module: StoredModule) -> None:
    shapes = {role: tensor.shape for role, tensor in module.tensors.items()}
    down, up, bias = (shapes.get(role, ()) for role in ("down", "up", "bias"))
    if shapes.keys() == {"bias"}:
        is_whole = len(bias) == 1
    else:
        is_whole = (
            len(down) == len(up) == 2
            and down[0] == up[1] > 0
            and shapes.get("bias", up[:1]) == up[:1]
            and math.prod(shapes.get("alpha", ())) == 1
        )
    if not is_whole:
        found = ", ".join(f"{role} {list(shape)}" for role, shape in shapes.items())
        raise H3Error(
            f"In {path}, {module.name} needs a down (A) and an up (B) matrix of one rank, but has {found}. "
            "The file is damaged: download or export it again."
        )
    for role, tensor in module.tensors.items():
        if role != "alpha" and not tensor.dtype.is_floating_point:
            raise H3Error(f"In {path}, {module.name} is stored as {tensor.dtype}. Use an unquantised LoRA.")


def _read_float(stored: StoredTensor) -> Tensor:
    tensor = stored.read()
    return tensor.bfloat16() if tensor.dtype.itemsize == 1 else tensor  # float8 has few operations


def _fused(parts: dict[int, Update]) -> Update:
    """Q, K and V as one update: their A stacked, their B along a diagonal. Any of them may be absent."""
    first = max(parts.values(), key=lambda part: part.rank)
    absent = Update(first.down[:0], first.up[:, :0])
    three = [parts.get(part, absent) for part in range(3)]
    if all(part.scale == first.scale for part in three if part.rank):
        scale, ups = first.scale, [part.up for part in three]
    else:
        scale, ups = 1.0, [part.up.float() * part.scale for part in three]
    bias = None
    if any(part.bias is not None for part in three):
        bias = torch.cat([torch.zeros(len(part.up)) if part.bias is None else part.bias for part in three])
    return Update(torch.cat([part.down for part in three]), torch.block_diag(*ups), scale, bias)
