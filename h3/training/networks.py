"""The networks of a training run: checked from their headers, and loaded so as to leave room for training."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, get_args

import torch

from ..base.memory import ram_budget
from ..base.reporting import H3Error, no_notes, no_progress
from ..diffusion.geometry import ClipShape
from ..diffusion.schedule import SamplerSettings, Sigmas
from ..distributed.sharding import block_matrices, shard_blocks, why_unshardable
from ..models.linears import StreamedLinear
from ..models.working_memory import audio_bytes, replay_bytes, video_decode_bytes, video_encode_bytes
from ..pipeline.context import Context
from ..pipeline.encode.media import encode_conditions
from ..pipeline.encode.prompts import encode_text
from ..pipeline.store import Store
from ..pipeline.vaes import own_vaes
from ..weights.folders import CheckpointFolder
from ..weights.lora.adapter import Adapter
from ..weights.parts import AudioVaePart, DiTPart, Half, TextEncoderPart, VideoVaePart, check_fit
from ..weights.residency import streamed_blocks, streamed_layers, weight_budget
from .data.prompts import Row, Size, blaming
from .policy import Policy, Prompt


@dataclass(frozen=True)
class Networks:
    dit: DiTPart
    text_encoder: TextEncoderPart
    vaes: tuple[VideoVaePart, AudioVaePart]

    @classmethod
    def open(cls, checkpoint: CheckpointFolder, has_references: bool) -> "Networks":
        dit = checkpoint.dit(has_references)
        vaes = checkpoint.video_vae(), checkpoint.audio_vae()
        if dit.fast_h3 is not None or dit.config.step_heads > 1:
            what = "a model with per-step heads" if dit.fast_h3 is None else dit.fast_h3.name
            raise H3Error(
                f"{dit.weights.path} is {what}, whose few-step distillation training would undo. "
                "Train on an FL2VA or Ref2VA model; its LoRA also loads on this one."
            )
        text_encoder = checkpoint.text_encoder()
        check_fit(dit, text_encoder)
        return cls(dit, text_encoder, vaes)

    def inputs(self, rows: Sequence[Row]) -> dict[str, object]:
        """Describes the networks for a checkpoint, by files and QKV order only, so it outlasts an update."""
        embeddings = self.embeddings(rows)
        return {
            **({"embeddings": embeddings} if embeddings else {}),
            "diffusion_model": (self.dit.weights.path, self.dit.weights.layout.value),
            "text_encoder": self.text_encoder.weights.path,
            "VAEs": [vae.weights.path for vae in self.vaes],
        }

    @property
    def files(self) -> list[Path]:
        return [path for part in (self.dit, self.text_encoder, *self.vaes) for path in part.weights.files.paths]

    def embeddings(self, rows: Sequence[Row]) -> list[Path]:
        """Returns the embedding files that the rows' prompts use. An unknown name is refused."""
        paths = []
        for row in rows:
            with blaming(row.location):
                paths += self.text_encoder.processor.embeddings.named_in(row.prompt)
        return list(dict.fromkeys(paths))

    def encode(self, context: Context, policy: Policy, row: Row, size: Size, store: Store) -> Prompt:
        # Prompts come round again and again, in the middle of training's own progress.
        quiet = replace(context, watch=lambda stage: no_progress, note=no_notes, store=store)
        with blaming(row.location):
            shot = row.shot(size)
            text = encode_text(quiet, self.text_encoder, row.prompt, shot)
            with torch.no_grad():
                conditions = encode_conditions(shot, *own_vaes(quiet, *self.vaes)[:2])
            return policy.prompt(text, conditions, shot.shape)


class Extent(NamedTuple):
    """The size of the largest training example, for which memory must be left free."""

    rows: int  # of its packed sequence
    shape: ClipShape


def load_policy(
    context: Context,
    networks: Networks,
    adapter: Adapter,
    steps: int,
    extent: Extent,
    why_unsharded: str | None,
    levels: Sequence[Sigmas] = (),
) -> Policy:
    """Loads as much of the DiT as fits beside the work. The rest streams from RAM, and then from the file.

    Several ranks shard what one could not hold, unless there is a reason why not. `levels` are as for `Policy`.
    """
    part = networks.dit
    budget, offloaded = _free_for_weights(context, networks, extent)
    budget = min(context.ranks.gather(budget if context.weight_budget is None else context.weight_budget))
    ram = ram_budget(context.device) - offloaded if context.ram_budget is None else context.ram_budget
    ram = max(ram, 0) // context.ranks.info.local_world_size
    streamed = streamed_layers(part, context.dtype, budget)
    in_ram = streamed - streamed_layers(part, context.dtype, max(budget, 0) + ram) if ram else set()
    sharded = _to_shard(context, part, budget, why_unsharded) if streamed_blocks(streamed) else range(0)
    if sharded:
        streamed, in_ram = streamed_layers(part, context.dtype, sys.maxsize), set()
        streamed.update(name for block in range(part.config.depth) for name in block_matrices(block))
        context.note(f"{len(sharded)} blocks of the model are sharded over {context.ranks.count} devices.")
    if count := streamed_blocks(streamed) - len(sharded):
        on_disk = streamed_blocks(streamed - in_ram) - len(sharded)
        places = {"come from RAM": count - on_disk, "are read from the file": on_disk}
        context.note(
            f"Training leaves {max(budget, 0) / 1e9:.1f} GB for the model, so of its {part.config.depth} "
            f"blocks, {' and '.join(f'{n} {how}' for how, n in places.items() if n)} at each pass. "
            "Only the speed changes."
        )
    if offloaded:
        context.note(f"{offloaded / 1e9:.1f} GB of activations wait in RAM for each backward pass.")

    dit = part.load(context.device, context.dtype, context.watch("Loading the model"), streamed)
    for done, layer in enumerate(map(dit.get_submodule, sorted(in_ram)), start=1):
        assert isinstance(layer, StreamedLinear)
        layer.kept = layer.read()
        context.watch("Loading the rest into RAM")(done, len(in_ram))
    if sharded:
        shard_blocks(dit, part, sharded, context.ranks)
    sampler = SamplerSettings(steps, shifts=part.shifts)
    is_alone, stop = context.ranks.count == 1, context.stop_if_cancelled
    return Policy(dit, adapter, sampler, context.device, is_alone, bool(offloaded), levels, stop)


def _free_for_weights(context: Context, networks: Networks, extent: Extent) -> tuple[int, int]:
    """Returns the device's bytes left for weights, and the bytes of activations sent to RAM to leave them."""
    part = networks.dit
    free = context.per_rank(weight_budget(part, extent.rows, context.device, context.dtype))
    replay = replay_bytes(part.config, extent.rows, context.dtype.itemsize)
    has_own_memory = context.device.type not in ("cpu", "mps")
    offloaded = 0
    if has_own_memory and replay > free:  # the inputs of all blocks but the one that backward is in
        offloaded = extent.rows * (part.config.depth - 1) * part.config.block.width * context.dtype.itemsize
    return free - max(replay - offloaded, _vae_bytes(context, networks, extent.shape)), offloaded


def _vae_bytes(context: Context, networks: Networks, shape: ClipShape) -> int:
    """Returns the most memory, in bytes, that the VAEs take for a clip of the given shape.

    That is the weights of both encoders or both decoders, and the most working memory that one needs.
    """
    video, audio = networks.vaes
    canvas = shape.canvas
    weights = max(sum(vae.size(context.device, half) for vae in (video, audio)) for half in get_args(Half))
    return weights + max(
        video_encode_bytes(video.config.encoder, shape.frames),
        video_decode_bytes(video.config.decoder, canvas.height, canvas.width, torch.float32.itemsize),
        audio_bytes(audio.config, shape.audio_latent[-1]),
    )


def _to_shard(context: Context, part: DiTPart, budget: int, why_not: str | None) -> range:
    """Returns the blocks whose weights the ranks share out, and notes why if they cannot."""
    ranks = context.ranks
    if ranks.count == 1:
        return range(0)
    reasons = [*ranks.gather(why_unshardable(part, ranks, context.device)), why_not]
    if reason := next(filter(None, reasons), None):
        context.note(f"The model's weights are not sharded over the devices, because {reason}.")
        return range(0)
    size = part.config.block.matrix_weights * context.dtype.itemsize
    # FSDP2 has a block as gathered and as unpacked, and the next one on its way.
    spare = 3 * size if context.weight_budget is None else 0
    return range(min(part.config.depth, min(ranks.gather(budget - spare)) * ranks.count // size))
