"""Sol-H3-VAE's decoder: the ViT, distilled to decode a whole clip at once with no tiles and no overlaps.

A cell attends to its window of 5×16×16 cells, which odd blocks shift, and to the summary rows of each group of
5 latents that the window touches. A group's summary rows attend to all of that group.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ...diffusion.geometry import CELL, GROUP_LATENTS
from ..functional import Rotation
from ..runtime import Attend, torch_attention
from .video_decoder import FRAMES_PER_CELL, DecoderBlock, VideoDecoder, VideoDecoderConfig, attend_rows

WINDOW = (GROUP_LATENTS, 16, 16)
_SHIFT = (2, 8, 8)
_ROWS_AT_ONCE = 8192


class _SolBlock(DecoderBlock):
    def forward(  # type: ignore[override]
        self, cells: Tensor, summaries: Tensor, rotation: Rotation, shift: tuple[int, ...], attend: Attend
    ) -> None:
        """Runs the block in place on `cells` [T, h, w, width] and `summaries` [groups, rows, width].

        Only the two groups that a window can touch have their queries, keys and values at a time.
        """
        projected: dict[int, tuple[Tensor, Tensor]] = {}
        times, strips, columns = map(_spans, cells.shape[:3], WINDOW, shift)
        for time in times:
            groups = range(time.start // GROUP_LATENTS, (time.stop - 1) // GROUP_LATENTS + 1)
            projected = {group: projected[group] for group in groups if group in projected}
            for group in groups:
                if group not in projected:  # which is before any of its cells has changed
                    own = cells[group * GROUP_LATENTS :][:GROUP_LATENTS]
                    projected[group] = self._begin_group(own, summaries[group], rotation)
            shared = torch.cat([projected[group][1] for group in groups], dim=1)
            for strip in strips:
                qkv = torch.cat([projected[group][0][:, _within(time, group), strip] for group in groups], 1)
                windows = (qkv[:, :, :, span] for span in columns)
                attended = torch.cat([_attend_window(attend, window, shared) for window in windows], dim=2)
                cells[time, strip] = self._finish(cells[time, strip], attended)

    def _begin_group(self, cells: Tensor, summary: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Returns the queries, keys and values of a group's cells and summary, and updates the summary."""
        rows = cells.flatten(0, 2)
        heads = rows.shape[1] // self.head_dim
        qkv = rows.new_empty(3, len(summary) + len(rows), heads, self.head_dim, dtype=self.dtype)
        stream = torch.cat([summary, rows])
        for start in range(0, len(stream), _ROWS_AT_ONCE):
            part = slice(start, min(start + _ROWS_AT_ONCE, len(stream)))
            qkv[:, part] = torch.cat(self.project(stream[None, part], rotation.part(part)))
        of_summary, of_cells = qkv.split([len(summary), len(rows)], dim=1)
        # Always exact: so few queries would not pay for quantising the group's keys.
        summary[:] = self._finish(summary, _attend(torch_attention, of_summary[0], qkv[1], qkv[2]))
        return of_cells.unflatten(1, cells.shape[:3]), of_summary

    def _finish(self, x: Tensor, attended: Tensor) -> Tensor:
        rows, attended = (tensor.reshape(1, -1, x.shape[-1]) for tensor in (x, attended))
        return self.feed_forward(self.add_attended(rows, attended)).view(x.shape)


class SolDecoder(VideoDecoder):
    block_type = _SolBlock

    def decode_groups(self, latent: Tensor, attend: Attend = torch_attention) -> Iterator[Tensor]:
        """Decodes a [1, 24, T, h, w] latent, and yields each group as [1, 3, 17 or fewer, height, width]."""
        cells = self.as_stream(self.x_embedder(latent[0].movedim(0, -1).to(self.dtype)))
        summary = self.extra_rows(cells)
        summaries = summary.repeat(math.ceil(len(cells) / GROUP_LATENTS), 1, 1)
        shifts = (0, 0, 0), _SHIFT
        rotations = [self._window_rotation(cells, summary.shape[1], shift) for shift in shifts]
        for index, block in enumerate(self.transformer_blocks):
            block(cells, summaries, rotations[index % 2], shifts[index % 2], attend)
        for group in cells.split(GROUP_LATENTS):
            pattern = "t h w (c f y x) -> 1 c (t f) (h y) (w x)"
            yield rearrange(self.patches(group), pattern, c=3, y=CELL, x=CELL)[:, :, FRAMES_PER_CELL - 1 :]

    def _window_rotation(self, cells: Tensor, summary_rows: int, shift: tuple[int, ...]) -> Rotation:
        """Builds the RoPE for a group's summary and cells. A cell's position is its place in its window."""
        sizes = GROUP_LATENTS, *cells.shape[1:3]
        axes = [
            2 * ((torch.arange(size, device="cpu") + offset) % window + 0.5) / window - 1
            for size, offset, window in zip(sizes, shift, WINDOW, strict=True)
        ]
        return self.rotation(F.pad(torch.cartesian_prod(*axes), (0, 0, summary_rows, 0)), cells.device)


def clip_decode_bytes(config: VideoDecoderConfig, latent: torch.Size, value_bytes: int) -> int:
    """Estimates the peak memory of decoding with Sol-H3-VAE.

    That is the clip's stream, two groups' attention, and a group's MLP or pixels.
    """
    length, height, width = latent[2:]
    group = GROUP_LATENTS * height * width
    stream = (max(length, GROUP_LATENTS) * height * width + group) * config.width * torch.float32.itemsize
    strip = GROUP_LATENTS * min(height, WINDOW[1]) * width
    work = max(strip, min(group, _ROWS_AT_ONCE)) * (4 * config.mlp_width + 4 * config.width)
    pixels = 4 * group * 3 * FRAMES_PER_CELL * CELL**2 * torch.float32.itemsize
    return stream + max((6 * group * config.width + work) * value_bytes, pixels)


def _spans(size: int, window: int, shift: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise([0, *range(window - shift, size, window), size])]


def _within(time: slice, group: int) -> slice:
    first = group * GROUP_LATENTS
    return slice(max(time.start - first, 0), time.stop - first)


def _attend_window(attend: Attend, qkv: Tensor, shared: Tensor) -> Tensor:
    """Attends within a window and to the summaries, from [3, t, h, w, heads, head_dim] to [t, h, w, width]."""
    own = qkv.flatten(1, 3)
    keys, values = torch.cat([own[1:], shared[1:]], dim=1)
    return _attend(attend, own[0], keys, values).unflatten(0, qkv.shape[1:4])


def _attend(attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Runs attention on unbatched [rows, heads, head_dim] inputs, and returns [rows, width]."""
    return attend_rows(attend, query[None], key[None], value[None])[0]
