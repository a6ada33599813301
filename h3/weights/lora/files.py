"""A LoRA file: understood and checked from its header, and then read a layer at a time."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...base.reporting import H3Error
from ...base.writing import NOTHING, Kind, whole_file
from ...diffusion.schedule import Recipe
from ..kinds import QkvOrder
from ..partition import Partition, PartitionSigns, tell_partition
from ..tensor_files import TensorFiles, as_safetensors, open_file
from .adapter import Adapter, Loaded, Update, comfy_tensors
from .keys import CONSTANT_KEY, TABLE, TEXT_ENCODER_KEY, Dialect, Key, parse_key, unsupported_method
from .metadata import StatedAlpha, is_gate_first, is_per_head, stated_alpha, trainers_alpha
from .modules import StoredModule
from .patch import HEAD_OUTPUTS, Patch, RowRun, as_offsets
from .recipes import TURBO
from .turbo import (
    has_lightx2v_tensors,
    published_alpha,
    release_alpha,
    release_of,
    resembles_turbo,
    telling_name,
    turbo_of,
    wan2gp_alpha,
)

_FORMAT_VERSION = "1"
_QKV, _SWIGLU = "attn.qkv_proj", "mlp.fc1"
_USE_STOCK = "In ComfyUI, apply it with the stock Load LoRA node"
# The metadata that may name a partition: musubi-tuner's, ai-toolkit's, and those that converters write.
_METADATA = "ss_h3_training_mode", "ss_base_model_version", "training_mode", "partition", "source"
_REFERENCE_PART = "transformer_ref"
_MOST_TABLE_BYTES = 2**20
# What trainers call the LoRA of every run: ours, PEFT, diffusers and DiffSynth. A number may follow.
_TRAINERS_NAME = re.compile(r"(lora|adapter|adapter_model|pytorch_lora_weights|epoch|step)[-. ()0-9]*")


@dataclass(frozen=True, eq=False)
class LoraFile:
    path: Path
    dialect: Dialect
    layers: dict[str, list[StoredModule]]  # by our name: one, or any of Q, K and V
    alpha: StatedAlpha | None
    is_rescaled: bool  # its scale is not the one that `1a8469b` gave it, which knew fewer sources of alpha
    turbo: Recipe | None
    resembles_turbo: bool
    has_lightx2v_tensors: bool  # for whose files the rank would be far too much of an alpha
    says_per_head: bool
    partition: PartitionSigns
    text_encoder_keys: tuple[str, ...]
    constants: tuple[str, ...]  # the keys that change nothing

    @property
    def modules(self) -> list[StoredModule]:
        return [module for modules in self.layers.values() for module in modules]

    @property
    def lacks_alpha(self) -> bool:
        return self.alpha is None and bool(_without_alpha(self.layers))

    @property
    def is_plain_turbo(self) -> bool:
        """Whether this is one of the first turbo LoRAs, whose scale is in doubt. All later ones have 1."""
        return self.turbo is not None and self.turbo.name == TURBO.name

    @property
    def may_be_too_strong(self) -> bool:
        """Whether the LoRA may act too strongly: it records no alpha, and is no release known to need none."""
        return self.lacks_alpha and (self.turbo is None or self.is_plain_turbo)

    @property
    def fused_qkv(self) -> list[StoredModule]:
        """The LoRA modules that hold Q, K and V in one matrix, in a row order that their names do not tell."""
        firsts = [modules[0] for layer, modules in self.layers.items() if layer.endswith(_QKV)]
        return [module for module in firsts if module.third is None]

    def heads(self, layer: str) -> int:
        """Counts the copies of an output layer that a few-step LoRA holds for separate steps.

        Returns 1 if it has none.
        """
        return max(1, self.layers[layer][0].outputs // HEAD_OUTPUTS[layer]) if layer in self.layers else 1

    def describe(self) -> dict[str, Any]:
        adaln = [modules[0] for name, modules in self.layers.items() if "adaln" in name]
        unstated_alpha = "rank" if self.lacks_alpha else "per module"
        return {
            "kind": "lora",
            "kinds": sorted({kind for module in self.modules for kind in module.kinds}),
            "dialect": self.dialect.value,
            "modules": len(self.layers),
            "ranks": sorted({module.rank for module in self.modules} - {0}),
            "alpha": self.alpha.alpha if self.alpha else unstated_alpha,
            "adaln_widths": sorted({module.inputs for module in adaln if module.inputs}),
            "heads": max(map(self.heads, HEAD_OUTPUTS)),
            "partition": self.partition.known.value if self.partition.known else None,
            "turbo": self.turbo.describe() if self.turbo else None,
            "bytes": sum(tensor.size for module in self.modules for tensor in module.tensors.values()),
        }

    def read(self, layer: str, inputs: int, head_dim: int, order: QkvOrder | None) -> Loaded:
        """Reads the LoRA's change to a layer. `inputs` is its input width, which a bias alone cannot tell."""
        modules = self.layers[layer]
        if not all(module.is_plain for module in modules):
            parts = [module.read_part(_runs(layer, module, head_dim, order), self.alpha) for module in modules]
            return Patch(tuple(as_offsets(part, layer) if layer in HEAD_OUTPUTS else part for part in parts))
        if modules[0].third is not None:
            return _fused({module.third: self._read_plain(module, inputs) for module in modules})
        update = self._read_plain(modules[0], inputs)
        runs = _runs(layer, modules[0], head_dim, order)
        bias = None if update.bias is None else _in_our_order(update.bias, runs)
        return Update(update.down, _in_our_order(update.up, runs), update.scale, bias)

    def _read_plain(self, module: StoredModule, inputs: int) -> Update:
        tensors = module.read()
        bias = tensors["bias"].flatten() if "bias" in tensors else None
        if not module.rank:
            return Update(torch.empty(0, inputs), torch.empty(module.outputs, 0), bias=bias)
        return Update(tensors["down"], tensors["up"], module.scale(tensors, self.alpha), bias)


def lora_name(path: Path) -> str:
    """Returns what notes and settings call a LoRA: its file's name, after its folder's if every run has it."""
    folder = path.absolute().parent
    # The home folder has the user's name, and settings travel with a clip.
    is_home = folder == Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home raises where there is none)
    if _TRAINERS_NAME.fullmatch(path.stem) and folder.name and not is_home:
        return f"{folder.name}/{path.name}"
    return path.name


def open_lora(path: Path) -> LoraFile:
    """Opens a LoRA file and checks it from its header, without regard to any model."""
    files = open_file(path)
    names = sorted(files.tensors)
    keys = {}
    for name in names:
        if key := parse_key(name):
            keys[name] = key
    for_text = tuple(filter(TEXT_ENCODER_KEY.match, names))
    constants = tuple(filter(CONSTANT_KEY.search, names))
    _refuse_strangers(files, sorted(set(names) - {*keys, *for_text, *constants}), keys, for_text)

    dialect = _dialect(path, keys)
    stated, release = stated_alpha(files), release_of(files)
    layers = _layers(files, keys)
    unscaled = _without_alpha(layers)
    by_name = _as_alpha(published_alpha(path)) if dialect is Dialect.PEFT else None
    alpha = stated
    if alpha is None and unscaled:
        alpha = trainers_alpha(files) or _as_alpha(release_alpha(files, release)) or by_name
        if alpha is None and dialect is Dialect.PEFT:
            alpha = _as_alpha(wan2gp_alpha(path))
    return LoraFile(
        path,
        dialect,
        layers,
        alpha,
        is_rescaled=any(module.scale({}, alpha) != module.scale({}, stated or by_name) for module in unscaled),
        turbo=turbo_of(files, release),
        resembles_turbo=resembles_turbo(files),
        has_lightx2v_tensors=has_lightx2v_tensors(files),
        says_per_head=is_per_head(files),
        partition=_partition(files, release),
        text_encoder_keys=for_text,
        constants=constants,
    )


def save_lora(adapter: Adapter, path: Path, replaces: Kind = NOTHING, is_precious: bool = True) -> None:
    metadata = {"format": "pt", "h3pack.lora_version": _FORMAT_VERSION}
    with whole_file(path, replaces, is_precious) as file:
        file.write(as_safetensors(comfy_tensors(adapter), metadata))


def _layers(files: TensorFiles, keys: dict[str, Key]) -> dict[str, list[StoredModule]]:
    layers: dict[str, dict[int | None, StoredModule]] = {}
    swaps_halves = not is_gate_first(files)
    for name, key in keys.items():
        is_value_first = swaps_halves and key.has_diffusers_name and key.layer.endswith(_SWIGLU)
        modules = layers.setdefault(key.layer, {})
        module = modules.setdefault(key.third, StoredModule(key.module, key.third, is_value_first))
        is_respelt = key.module != module.name and key.role in ("down", "up", "diff", "set_weight")
        has_weight = module.form is not None
        if key.role in module.tensors or (is_respelt and has_weight) or (None in modules and len(modules) > 1):
            raise H3Error(
                f"{files.path} changes {key.layer} twice, the second time as {name}. Export it again."
            )
        module.tensors[key.role] = files.tensors[name]
    for modules in layers.values():
        for module in modules.values():
            module.check(files.path)
    return {layer: list(modules.values()) for layer, modules in layers.items()}


def _without_alpha(layers: dict[str, list[StoredModule]]) -> list[StoredModule]:
    return [
        each for modules in layers.values() for each in modules if each.rank and "alpha" not in each.tensors
    ]


def _as_alpha(alpha: float | None) -> StatedAlpha | None:
    return None if alpha is None else StatedAlpha(alpha)


def _refuse_strangers(
    files: TensorFiles, strangers: list[str], keys: dict[str, Key], for_text: tuple[str, ...]
) -> None:
    path, total = files.path, len(files.tensors)
    if any("endpoint_time_embedder" in name for name in strangers):
        raise H3Error(
            f"{path} is HyperFlow with its second time embedder, which H3 Pack does not run. Use a conversion "
            "without it, such as minimax_h3_hyperflow_8step_v1.0_comfyui_pruned_bf16.safetensors."
        )
    for name in strangers:
        if method := unsupported_method(name):
            merge = "Merge it into the model with the trainer that made it, or use a LoRA, LoKr, LoHa or DoRA"
            raise H3Error(
                f"{path} uses {method.name}, which H3 Pack does not apply: it has {name}. "
                f"{_USE_STOCK if method.in_comfyui else merge}."
            )
    if for_text and not keys and not strangers:
        raise H3Error(
            f"{path} is a LoRA for a text encoder alone, with keys such as {for_text[0]}, and H3 Pack changes "
            f"only the diffusion model. {_USE_STOCK}, on the CLIP of the stock loader."
        )
    if not keys:
        example = f", such as {strangers[0]}," if strangers else ""
        raise H3Error(
            f"{path} is not a LoRA for H3: none of its {total} tensors{example} is a change to an H3 layer. "
            "Use one that was trained on MiniMax H3."
        )
    if strangers:
        raise H3Error(
            f"{len(strangers)} of the {total} tensors in {path}, such as {strangers[0]}, are no change to an "
            "H3 layer. If it needs another pack's node, load it with that. Otherwise it is for another model "
            "or a variant: use one that was trained on MiniMax H3."
        )


def _dialect(path: Path, keys: dict[str, Key]) -> Dialect:
    """Tells which trainer's naming a LoRA's keys follow, and refuses a mixture with DiffSynth's.

    DiffSynth may order its rows differently under the same names, so such a mixture is ambiguous.
    """
    matrices = {name: key for name, key in keys.items() if key.role in ("down", "up")} or keys
    examples = {key.dialect: name for name, key in matrices.items()}
    if Dialect.DIFFSYNTH in examples and len(examples) > 1:
        names = " and ".join(examples.values())
        raise H3Error(f"{path} mixes LoRA dialects: it has {names}. Use the files that it was merged from.")
    return Counter(key.dialect for key in matrices.values()).most_common(1)[0][0]


def _runs(layer: str, module: StoredModule, head_dim: int, order: QkvOrder | None) -> tuple[RowRun, ...]:
    """Maps the rows of a LoRA's matrix, as its file orders them, to the rows of the model's layer."""
    size, sources = module.outputs, [0]
    if module.is_value_first:
        size, sources = size // 2, [1, 0]
    elif order == "per-head" and layer.endswith(_QKV) and module.third is None:
        size, sources = head_dim, [at for third in range(3) for at in range(third, size // head_dim, 3)]
    return tuple(
        RowRun(slice(source * size, (source + 1) * size), slice(target * size, (target + 1) * size))
        for target, source in enumerate(sources, start=module.third or 0)
    )


def _in_our_order(rows: Tensor, runs: tuple[RowRun, ...]) -> Tensor:
    return rows if len(runs) == 1 else torch.cat([rows[run.source] for run in runs])


def _fused(parts: dict[int | None, Update]) -> Update:
    """Fuses the LoRAs of Q, K and V, any of which may be absent: their A stacked, their B along a diagonal."""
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


def _partition(files: TensorFiles, release: str | None) -> PartitionSigns:
    """Gathers the signs of which partition, FL2VA or Ref2VA, a LoRA was made for."""
    signs: list[tuple[str, Partition]] = []
    for name, tensor in files.tensors.items():
        if name.endswith(TABLE) and tensor.size <= _MOST_TABLE_BYTES:
            signs += tell_partition(table=tensor.read()).signs
        elif name.startswith(f"{_REFERENCE_PART}."):
            signs.append(("prefix", Partition.REF2VA))
    texts = [("metadata", files.metadata.get(key, "")) for key in _METADATA]
    for source, text in *texts, ("header", release or ""), ("name", telling_name(files.path)):
        words = text.lower().replace(_REFERENCE_PART, Partition.REF2VA.value)
        # Turbo LoRAs drop the last letter, as in `fl2v`.
        signs += [(source, each) for each in Partition if each.value.removesuffix("a") in words]
    return PartitionSigns(lora_name(files.path), tuple(dict.fromkeys(signs)))
