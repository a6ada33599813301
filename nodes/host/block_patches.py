"""Running other packs' block patches, with the layout and arguments that the stock H3 network gives them."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from comfy.ldm.minimax.model import PackedLayout
from torch import Tensor, nn

from ...h3.diffusion.latents import Latents
from ...h3.diffusion.packing import Packed, Tag, timesteps
from ...h3.diffusion.schedule import Sigmas
from ...h3.models.dit.block import Chunk, Stream, gathered
from ...h3.models.dit.chunking import shared_role
from ...h3.models.dit.network import DiT
from ...h3.models.functional import Rotation
from ...h3.models.runtime import Runtime
from .stock_forms import Options, Segments, has_replaced_parts, showing_loras

LAYOUT = "minimax_h3_layout"  # a transformer option


def layout_of(payload: Options, text_rows: int, latents: Latents) -> Any:
    """Returns ComfyUI's layout of the packed sequence. It makes one for a run, but not for a context window."""
    signature = text_rows, *latents.video.shape[2:], latents.audio.shape[-1]
    layout = payload.get("layout")
    if layout is not None and layout.signature == signature:
        return layout
    return PackedLayout(*signature, keyframes=payload.get("keyframes"), refs=payload.get("refs"))


def patched_blocks(blocks: Sequence[nn.Module], options: Options) -> dict[int, Any]:
    """Finds the DiT blocks that run another pack's code, each with its block patch if it has one."""
    patches = options.get("patches_replace", {}).get("dit", {})
    return {
        index: patches.get(("double_block", index))
        for index, block in enumerate(blocks)
        if ("double_block", index) in patches or has_replaced_parts(block)
    }


class PatchedBlocks:
    """A runner of one forward's patched blocks, which alone need the whole sequence in one tensor."""

    def __init__(
        self, dit: DiT, packed: Packed, sigmas: Sigmas, like: Tensor, runtime: Runtime, options: Options
    ) -> None:
        # The stock tables have a row for each distinct timestep that is in use, in rising order.
        times, clocks = timesteps(sigmas, packed.clocks), packed.roles // len(Tag)
        distinct = sorted({1 - sigmas.video, 1 - sigmas.audio, *(times[clock] for clock in clocks.unique())})
        order = torch.tensor([distinct.index(time) if time in distinct else 0 for time in times], device="cpu")
        roles = order[clocks] * len(Tag) + packed.roles % len(Tag)
        if dit.config.is_pruned:
            t_emb = dit.time_features(distinct, like.device, runtime)
        else:
            t_emb = dit.time_embedder.embed(torch.tensor(distinct, device=like.device), runtime).to(like.dtype)
        self._arguments = {
            "t_emb": t_emb,
            "mod_segments": _segments(options[LAYOUT], roles, like.device),
            "layout": options[LAYOUT],
            "transformer_options": options,
        }

    def run(
        self,
        block: nn.Module,
        patch: Any,
        with_loras: Sequence[str],
        stream: Stream,
        chunks: Sequence[Chunk],
        runtime: Runtime,
        time: Tensor,
        rotation: Rotation,
    ) -> Stream:
        def original(args: Mapping[str, Any]) -> dict[str, Tensor]:
            given = (args[name] for name in ("img", "t_emb", "mod_segments", "rope_freqs"))
            # A forward that was written for an older host has no such argument.
            attention = {"attention": args["attention"]} if args.get("attention") else {}
            return {"img": block(*given, transformer_options=args["transformer_options"], **attention)}

        x = gathered((stream.pop(0) for _ in chunks), chunks[-1].rows.stop)
        args = {"img": x, "rope_freqs": rotation.matrices[None], **self._arguments}
        with showing_loras(block, with_loras, runtime, x.new_empty(0)):
            x = (original(args) if patch is None else patch(args, {"original_block": original}))["img"]
        return [x[chunk.rows] for chunk in chunks]


def _segments(layout: Any, roles: Tensor, device: torch.device) -> Segments:
    """Builds ComfyUI's modulation segments (start, stop, role). The text is cut wherever its tag changes."""
    (_, stop, _), *others = layout.segments
    segments: list[tuple[int, int, int | Tensor]] = []
    for role, run in groupby(range(stop), roles[:stop].tolist().__getitem__):
        rows = list(run)
        segments.append((rows[0], rows[-1] + 1, role))
    return segments + [(start, stop, shared_role(roles[start:stop], device)) for start, stop, _ in others]
