"""LoRAs checked against the network that they are for, before they load, and what to tell the user."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, cast

from torch import nn

from ...base.identity import digest, path_identity
from ...base.reporting import H3Error
from ...diffusion.schedule import Recipe
from ..kinds import QkvOrder
from ..partition import PartitionSigns
from .adapter import Adapter, Change, Loaded, StoredUpdate, Update
from .files import LoraFile, lora_name, open_lora
from .keys import HEADS, SPARSE_GATE, Dialect
from .metadata import StatedAlpha
from .modules import Form, StoredModule
from .patch import HEAD_OUTPUTS
from .pruned import TimeEmbedding, open_time_embedding, tabulated
from .qkv import MOST_LAYERS, order_shown
from .recipes import CAVEATS
from .turbo import disagreement

MOST_KEPT_BYTES = 3 << 30  # a larger LoRA stays in its file, so that RAM is left for the model


class LoraChoice(NamedTuple):
    """Everything that a user decides about one LoRA, and so everything that its result depends on."""

    path: Path
    strength: float = 1.0
    time_embedding: Path | None = None  # for full-width AdaLN keys on a pruned base
    skip_adaln: bool = False  # leave out the AdaLN and time keys that the base cannot take
    qkv_order: QkvOrder | None = None  # of its fused rows; by default told from the file

    @property
    def name(self) -> str:
        return lora_name(self.path)

    @property
    def files(self) -> list[Path]:
        return [self.path] if self.time_embedding is None else [self.path, self.time_embedding]


class RowOrder(NamedTuple):
    """The order in which a LoRA's rows for Q, K and V are read, and the reason, for a note."""

    order: QkvOrder
    reason: str


class Base(NamedTuple):
    """The shapes of the base model's layers, which a LoRA must fit."""

    shapes: dict[str, tuple[int, int]]  # each linear layer's outputs and inputs
    head_dim: int
    table_rows: int  # of the time table; 0 unless pruned
    norms: dict[str, int]  # each norm's width

    @classmethod
    def of(cls, dit: nn.Module) -> "Base":
        """Reads the shapes of our DiT or ComfyUI's, on any device. No weight is touched."""
        shapes, norms = {}, {}
        for name, layer in dit.named_modules():
            if hasattr(layer, "in_features"):
                shapes[name] = layer.out_features, layer.in_features
            if size := getattr(layer, "normalized_shape", ()):
                norms[name] = size[0]
        table = getattr(dit, "adaln_t_table", None)
        return cls(shapes, norms["blocks.0.attn.q_norm"], 0 if table is None else len(table), norms)

    def lacks_gate(self, layer: str) -> bool:
        """Says whether a LoRA's layer is an attention gate of FastH3's that this model does not have."""
        return layer.endswith(SPARSE_GATE) and layer not in self.shapes and _beside_gate(layer) in self.shapes

    @property
    def heads(self) -> int:
        """The base model's number of per-step output heads, or 1 if it has none."""
        return self.shapes[HEADS[0]][0] // HEAD_OUTPUTS[HEADS[0]]


@dataclass(frozen=True, eq=False)
class Lora:
    """A LoRA file that was checked against the base model, with each of its layers applied or skipped."""

    choice: LoraChoice
    file: LoraFile
    base: Base
    direct: tuple[str, ...]
    by_time: tuple[str, ...]
    skipped: tuple[str, ...]
    embedding: TimeEmbedding | None
    rows: RowOrder | None  # None if there is nothing to say: they are apart, or stacked as usual

    @cached_property
    def identity(self) -> str:
        """A hash of the LoRA's options and files, computed once, for cache keys."""
        return digest(self.deciding, [path_identity(path) for path in self.choice.files])

    @property
    def deciding(self) -> tuple[object, ...]:
        """The LoRA's options that go into a cache key.

        After them comes whatever is read otherwise than in release `1a8469b`. Batches keep their digests, so a
        LoRA that is read as it was then must get the same one.
        """
        choice = self.choice
        values: list[object] = [choice.path, choice.strength, choice.time_embedding, choice.skip_adaln]
        first_order = "per-head" if self.file.dialect is Dialect.DIFFSYNTH else "stacked"
        if self.rows is not None and self.rows.order != first_order:
            values.append(self.rows.order)
        if self.applied and self.file.is_rescaled:
            values.append(self.file.alpha)
        return tuple(values)

    @property
    def applied(self) -> int:
        return len(self.direct) + len(self.by_time) if self.choice.strength else 0

    @property
    def turbo(self) -> Recipe | None:
        return self.file.turbo if self.choice.strength > 0 else None

    @property
    def new_gates(self) -> list[str]:
        """The gates of FastH3's sparse attention that the LoRA gives a model which has none."""
        return [layer for layer in self.direct if self.applied and self.base.lacks_gate(layer)]

    def heads_after(self, earlier: int) -> int:
        """Counts a model's output layers for separate sampling steps with this LoRA, given the count before."""
        own = self.file.heads(HEADS[0]) if self.applied else 1
        if 1 not in (own, earlier) and own != earlier:
            raise H3Error(
                f"{self.file.path} has {own} per-step heads, but the model or an earlier LoRA has {earlier}. "
                "Use only one of the two."
            )
        return max(own, earlier)

    @cached_property
    def streamed(self) -> set[str]:
        """The layers of a very large LoRA that are read from its file at each use, to spare RAM."""
        sizes = {}
        for layer in set(self.direct) - set(HEADS):
            modules = self.file.layers[layer]
            if all(module.is_plain and not module.has_bias for module in modules):
                sizes[layer] = sum(tensor.size for module in modules for tensor in module.tensors.values())
        return set(sizes) if sum(sizes.values()) > MOST_KEPT_BYTES else set()

    def _read(self, layer: str) -> Loaded:
        order = None if self.rows is None else self.rows.order
        return self.file.read(layer, self.base.shapes.get(layer, (0, 1))[1], self.base.head_dim, order)

    def load(self) -> Adapter:
        if not self.applied:
            return {}
        updates: dict[str, Change] = {}
        for layer in self.direct:
            if layer in self.streamed:
                rank = sum(module.rank for module in self.file.layers[layer])
                read = cast(Callable[[], Update], partial(self._read, layer))
                updates[layer] = StoredUpdate(self.identity, rank, read)
            else:
                updates[layer] = self._read(layer)
        if self.embedding is not None:
            features = self.embedding.features(self.base.table_rows)
            updates |= tabulated({layer: self._read(layer) for layer in self.by_time}, features)
        return {layer: update.times(self.choice.strength) for layer, update in updates.items()}

    def notes(self) -> Iterator[str]:
        file, name, strength = self.file, self.choice.name, self.choice.strength
        yield f"{name}: applied {self.applied} of {len(file.layers)} modules at strength {strength:g}."
        if not self.applied:
            return
        if self.streamed:
            yield f"{name} is large, so it is read from its file when it is used, and not kept in RAM."
        if for_text := file.text_encoder_keys:
            yield f"{name}: skipped {len(for_text)} text-encoder tensors. Only the diffusion model is changed."
        if file.constants:
            more = f" and {len(file.constants) - 1} more constants" if len(file.constants) > 1 else ""
            yield f"{name}: skipped {file.constants[0]}{more}: the model keeps its own."
        if (heads := file.heads(HEADS[0])) > 1:
            yield f"{name} gives the model {heads} per-step heads."
        if self.embedding is not None:
            yield f"{name}: {len(self.by_time)} AdaLN modules read the time from {self.embedding.path.name}."
        if self.skipped:
            yield f"{name}: skipped {len(self.skipped)} AdaLN modules, which may weaken prompt following."
        if self.base.table_rows and any(_is_adaln(layer) for layer in self.direct):
            yield f"{name}: its AdaLN modules suit only the pruned model, FL2VA or Ref2VA, that it was made on."
        if self.rows is not None:
            yield f"{name}: its Q, K and V are read as {self.rows.order}, {self.rows.reason}."
        if file.dialect is Dialect.PEFT and file.may_be_too_strong:
            yield f"{name} records no alpha, so its rank is used. If it is too strong, lower the strength."
        if "_alpha16_v0.1" in name and file.alpha != StatedAlpha(8) and strength > 0.5:
            yield f"{name}: Wan2GP runs it at strength 0.5, which gives its authors' alpha of 8."
        if self.turbo is not None:
            yield f"{name} is {self.turbo.name}, made for {self.turbo} at strength 1."
            if self.turbo.name in CAVEATS:
                yield f"{name} {CAVEATS[self.turbo.name]}."
        elif file.turbo is None and file.resembles_turbo:
            yield (
                f"{name} looks like a published turbo LoRA, but neither its name nor its header tells "
                "which, so it sets no sampling. If it is one, give it back its published name, or set the "
                "steps, sigmas, shifts and solver that its author gives."
            )

    def partition_notes(self, model: PartitionSigns) -> list[str]:
        """Returns a note if the LoRA was made for the other model variant, FL2VA or Ref2VA.

        It runs there, and some are meant to.
        """
        own = self.file.partition
        if not self.applied or None in (own.known, model.known) or own.known is model.known:
            return []
        return [
            f"{own.model} was made for {own.known} ({own}), but the model is {model.known}. It is applied, and "
            f"may work poorly: use its {model.known} version if there is one."
        ]


@dataclass(frozen=True)
class LoraStack:
    loras: tuple[Lora, ...] = ()

    def recipe(self, of_model: Recipe) -> Recipe:
        """Returns the sampling settings that the last few-step LoRA was made for, or else the model's own."""
        recipe = of_model
        for lora in self.loras:
            if lora.turbo is not None:
                lora.turbo.check_over(recipe)
                recipe = lora.turbo
        return recipe

    @property
    def brings_gates(self) -> bool:
        return any(lora.new_gates for lora in self.loras)

    def load(self) -> list[Adapter]:
        return [lora.load() for lora in self.loras]

    def notes(self) -> Iterator[str]:
        earlier = None
        for lora in self.loras:
            yield from lora.notes()
            if lora.turbo is not None:
                yield from disagreement(lora.choice.name, lora.turbo, earlier)
                earlier = lora.turbo

    def partition_notes(self, model: PartitionSigns) -> list[str]:
        """Returns a note for each LoRA that was made for the other partition, FL2VA or Ref2VA."""
        return [note for lora in self.loras for note in lora.partition_notes(model)]


def open_stack(choices: Sequence[LoraChoice], base: Base) -> LoraStack:
    loras = tuple(fit_lora(choice, base) for choice in choices)
    heads = base.heads
    for lora in loras:
        heads = lora.heads_after(heads)
    return LoraStack(loras)


def fit_lora(choice: LoraChoice, base: Base) -> Lora:
    if not math.isfinite(choice.strength):
        raise H3Error(f"The strength of {choice.path} is {choice.strength}. Use a number; 1 is usual.")
    file = open_lora(choice.path)
    is_for_clips = file.turbo is not None or file.partition.known is not None
    if is_for_clips and HEADS[0] in base.shapes and HEADS[1] not in base.shapes:
        raise H3Error(f"{file.path} was made for H3's clips, and the model is H3-Image. Leave the LoRA out.")
    if file.has_lightx2v_tensors and file.may_be_too_strong and choice.strength:
        raise H3Error(
            f"{file.path} has the tensors of lightx2v's turbo LoRAs but records no alpha, so it could be 16 "
            "times too strong. Download it again, or give it back its published name. If it is Pika's, put "
            "pika_h3_flex in its name. If it is another LoRA, name it adapter_model.safetensors, beside an "
            'adapter_config.json such as {"lora_alpha": 128}.'
        )
    embedding = open_time_embedding(choice.time_embedding) if choice.time_embedding else None
    direct, by_time, skipped = [], [], []
    misfits = {}
    for layer in file.layers:
        width = _other_time_width(file, layer, base)
        if width is None:
            direct.append(layer)
        elif embedding is not None and width == embedding.width and _can_follow_time(file, layer, base):
            by_time.append(layer)
        elif choice.skip_adaln:
            skipped.append(layer)
        else:
            misfits[layer] = width
    if misfits:
        raise _time_refusal(file, misfits, base, embedding)
    counts = {file.heads(layer) for layer in HEADS}
    if len(counts) > 1:
        raise H3Error(
            f"{file.path} has {max(counts)} per-step heads for one of picture and sound, and {min(counts)} for "
            "the other. Use a conversion that has them for both."
        )
    if not direct and not by_time:
        raise H3Error(
            f"{file.path} has only AdaLN modules, so skipping them leaves nothing to apply. Remove it."
        )
    used = embedding if by_time else None
    lora = Lora(
        choice, file, base, tuple(direct), tuple(by_time), tuple(skipped), used, _row_order(choice, file, base)
    )
    blocks = sum(layer.startswith("blocks.") and layer.endswith("attn.out_proj") for layer in base.shapes)
    if len(lora.new_gates) not in (0, blocks):
        raise H3Error(
            f"{file.path} has FastH3's gates for only {len(lora.new_gates)} of the model's {blocks} blocks. "
            "Download it again, or use it on a FastH3 model."
        )
    return lora


def _row_order(choice: LoraChoice, file: LoraFile, base: Base) -> RowOrder | None:
    """Settles the order of a LoRA's fused rows: by the user's word, its values, its metadata or its dialect."""
    if not file.fused_qkv or not choice.strength:
        return None
    if choice.qkv_order is not None:
        return RowOrder(choice.qkv_order, "as you set")
    is_open = file.dialect is Dialect.DIFFSYNTH  # it trains on either order, where others stack
    if file.is_plain_turbo and not is_open and not file.says_per_head:
        return None
    ups = [module.tensors["up"] for module in file.fused_qkv if "up" in module.tensors]
    step = max(1, math.ceil(len(ups) / MOST_LAYERS))
    shown = order_shown([up.read() for up in ups[::step]], base.head_dim)
    if shown == "per-head" or (shown == "stacked" and (is_open or file.says_per_head)):
        return RowOrder(shown, "as its values show")
    if file.says_per_head:
        return RowOrder("per-head", "as its metadata says")
    if is_open:
        raise H3Error(
            f"{file.path} has DiffSynth's keys, whose Q, K and V lie in the order of the model that it was "
            "trained on, and its values do not show which. Choose stacked for a pruned model or any of "
            "ComfyUI's files, and per-head for the original shards or the unpruned NF4 file. Set qkv_order in "
            'H3 LoRA, or write --lora FILE:stacked, or in Python (file, strength, "stacked").'
        )
    return None


def _beside_gate(gate: str) -> str:
    """Names the layer that gives a missing attention gate its shape: that of the same block, transposed."""
    return gate.replace(SPARSE_GATE, "attn.out_proj")


def _is_adaln(layer: str) -> bool:
    return layer.endswith("adaln_proj.linear")


def _can_follow_time(file: LoraFile, layer: str, base: Base) -> bool:
    """Says whether a LoRA's change to a timestep layer (AdaLN) can be converted for a pruned model.

    It can if it only adds to the wide weight, which a pruned model lacks.
    """
    module = file.layers[layer][0]
    needs_weight = module.form is Form.SET or {"magnitude", "set_bias"} & module.tensors.keys()
    return bool(base.table_rows and _is_adaln(layer) and not needs_weight)


def _other_time_width(file: LoraFile, layer: str, base: Base) -> int | None:
    """Returns the width of time features that a LoRA's layer needs, or None if the layer fits the model.

    It is 0 for a layer of the time embedder. Pruning explains no other difference, so any other is refused.
    """
    if layer.startswith("time_embedder.") and base.table_rows:
        return 0
    is_new_gate = base.lacks_gate(layer) and file.layers[layer][0].form is Form.SET
    if layer not in base.shapes and layer not in base.norms and not is_new_gate:
        remedy = "It is for FastH3: load that" if layer.endswith(SPARSE_GATE) else "Use a LoRA made for this"
        raise H3Error(f"{file.path} changes {layer}, which this model lacks. {remedy} model.")
    for module in file.layers[layer]:
        wanted = _wanted_shape(module, layer, base)
        found = list(module.shape) if module.form else [module.outputs, *wanted[1:]]
        if layer in base.norms and (module.has_bias or "magnitude" in module.tensors):
            raise H3Error(
                f"{file.path} gives {layer} a bias or a magnitude, which H3's norms lack. Use a LoRA that was "
                "trained on MiniMax H3."
            )
        if found == wanted:
            continue
        if _is_adaln(layer) and len(found) == 2 and found[0] == wanted[0]:
            return found[1]
        raise H3Error(
            f"In {file.path}, {module.name} changes a weight of shape {found}, but this model's has "
            f"{wanted}. It is a LoRA for another model: use one that was trained on this one."
        )
    return None


def _wanted_shape(module: StoredModule, layer: str, base: Base) -> list[int]:
    if layer in base.norms:
        return [base.norms[layer]]
    if base.lacks_gate(layer):
        return list(reversed(base.shapes[_beside_gate(layer)]))
    outputs, inputs = base.shapes[layer]
    if layer in HEADS:
        heads, left = divmod(module.outputs, HEAD_OUTPUTS[layer])
        if not left and (heads == 1 or (heads > 1 and module.may_add_rows)):
            outputs = module.outputs
    return [outputs if module.third is None else outputs // 3, inputs]


def _time_refusal(
    file: LoraFile, misfits: dict[str, int], base: Base, embedding: TimeEmbedding | None
) -> H3Error:
    path = file.path
    layer = min(misfits, key=misfits.__getitem__)
    width = misfits[layer]
    skip = "or leave them out with skip_adaln (--lora-skip-adaln), which may weaken prompt following."
    if not width:
        return H3Error(f"{path} changes {layer}, which a pruned model lacks. Use an unpruned model, {skip}")
    problem = (
        f"{path} has {len(misfits)} AdaLN modules, such as {layer}, that read {width} time features, "
        f"where this model has {base.shapes[layer][1]}."
    )
    if not base.table_rows:
        return H3Error(f"{problem} Use the pruned model that it was made on, {skip}")
    if not all(_can_follow_time(file, layer, base) for layer in misfits):
        return H3Error(f"{problem} DoRA and replacements need the whole weight. Use an unpruned model, {skip}")
    if embedding is not None:
        return H3Error(f"{problem} {embedding.path} gives {embedding.width}. Pick H3's time embedding, {skip}")
    return H3Error(
        f"{problem} Pruning removed the rest. Set time_embedding (--lora-time-embedding) to "
        f"h3_silu_temb_grid.safetensors or an unpruned model, {skip}"
    )
