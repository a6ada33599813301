"""The video VAE's decoder, a ViT: as released, and as Sol-H3-VAE, which decodes a whole clip at once.

`dtype` is that of the matrix products. The stream and the norms are float32, except where int8 products take
them in, which needs one dtype throughout. A call can ask for a wider one, to which each weight is cast as it is
used, so that the network is never in memory twice.

In Sol-H3-VAE, a cell attends to its box of 5×16×16 cells, which odd blocks shift, and to the summary rows of
each group of 5 latents that the box touches. A group's summary rows attend to all of that group.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import cast

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ...diffusion.geometry import CELL, GROUP_LATENTS, LATENT_SPANS, VIDEO_CHANNELS
from ..functional import Rotation, frequency_ladder, swiglu
from ..fusing import Before, Residual, fuses_rotation, linear, norm_and_rotate_
from ..linears import Matrix, prepare_matrix
from ..quant.int8 import PreparedInt8
from ..runtime import Attend, PreparedLinear, PreparedNorm, prepare_resident, torch_attention

FRAMES_PER_CELL = max(LATENT_SPANS)

# Sol-H3-VAE's.
WINDOW = (GROUP_LATENTS, 16, 16)
_SHIFT = (2, 8, 8)
_ROWS_AT_ONCE = 8192


@dataclass(frozen=True)
class VideoDecoderConfig:
    width: int
    depth: int
    mlp_width: int
    head_dim: int = 64
    registers: int = 4
    rope_theta: float = 100.0
    rope_fraction: float = 0.75  # of each head's channels
    norm_eps: float = 1e-5
    is_sol: bool = False  # Sol-H3-VAE's, which takes a whole clip
    is_image: bool = False  # H3-Image's, which makes one frame of one latent and knows no time


def attend_rows(attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Runs attention on [batch, rows, heads, head_dim] inputs, and returns [batch, rows, width]."""
    return attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)).flatten(2)


def _linear(
    layer: nn.Module,
    x: Tensor,
    dtype: torch.dtype,
    before: Before | None = None,
    residual: Residual | None = None,
) -> Tensor:
    like = x.new_empty(0, dtype=dtype)
    with prepare_resident(layer, like) as prepared:
        if isinstance(prepared, PreparedLinear):
            prepared = prepare_matrix(Matrix(prepared.weight, prepared.bias), like)
        return linear(prepared, x, before, residual)


class DecoderBlock(nn.Module):
    def __init__(self, config: VideoDecoderConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.head_dim, self.eps = config.head_dim, config.norm_eps
        width, mlp_width = config.width, config.mlp_width
        layer = partial(nn.Linear, dtype=dtype)
        self.norm1 = nn.RMSNorm(config.width, eps=config.norm_eps, dtype=torch.float32)
        self.attn = nn.ModuleDict({"to_qkv": layer(width, 3 * width), "to_out": layer(width, width)})
        self.scale1 = nn.Parameter(torch.empty(config.width, dtype=torch.float32))
        self.norm2 = nn.RMSNorm(config.width, eps=config.norm_eps, dtype=torch.float32)
        self.ff = nn.ModuleDict({"w1": layer(width, 2 * mlp_width), "w2": layer(mlp_width, width)})
        self.scale2 = nn.Parameter(torch.empty(config.width, dtype=torch.float32))

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        attended = attend_rows(attend, *self.project(x, rotation))
        x = self.add_attended(x, attended)
        del attended
        return self.feed_forward(x, rotation.cos.dtype)

    def project(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        """Computes the queries, keys and values, of which the first two are normed and rotated."""
        dtype = rotation.cos.dtype
        packed = _linear(self.attn["to_qkv"], x, dtype, self._norm(self.norm1, x, dtype))
        query, key, value = packed.unflatten(-1, (-1, 3, self.head_dim)).unbind(-2)  # stored head by head
        angles = rotation.cos.shape[-1]
        if not packed.requires_grad and fuses_rotation(packed.device, packed.dtype, self.head_dim, angles):
            norm = PreparedNorm(packed.new_ones(self.head_dim), self.eps)
            norm_and_rotate_(query, key, norm, norm, rotation)
        else:
            query, key = (
                rotation(F.rms_norm(part.float(), [self.head_dim], eps=self.eps).to(packed.dtype))
                for part in (query, key)
            )
        return query, key, value

    def add_attended(self, x: Tensor, attended: Tensor) -> Tensor:
        return _linear(self.attn["to_out"], attended, attended.dtype, residual=Residual(x, self.scale1.to(x)))

    def feed_forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        hidden = _linear(self.ff["w1"], x, dtype, self._norm(self.norm2, x, dtype))
        return _linear(self.ff["w2"], hidden, dtype, swiglu, Residual(x, self.scale2.to(x)))

    def fuses_stream(self, like: Tensor) -> bool:
        with prepare_resident(self.attn["to_out"], like) as prepared:
            parts = "rms_norm", "residual"
            return isinstance(prepared, PreparedInt8) and all(prepared.fuses(part, like) for part in parts)

    def _norm(self, norm: nn.RMSNorm, x: Tensor, dtype: torch.dtype) -> Before:
        if x.dtype != dtype:
            return lambda x: norm(x).to(dtype)
        return PreparedNorm(norm.weight.to(x), self.eps)


class VideoDecoder(nn.Module):
    block_type = DecoderBlock

    def __init__(self, config: VideoDecoderConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.dtype = config, dtype
        self.x_embedder = nn.Linear(VIDEO_CHANNELS, config.width, dtype=dtype)
        self.register_tokens = nn.Parameter(torch.empty(1, config.registers, config.width, dtype=dtype))
        self.transformer_blocks = nn.ModuleList(self.block_type(config, dtype) for _ in range(config.depth))
        self.norm_out = nn.LayerNorm(config.width, eps=config.norm_eps, dtype=torch.float32)
        frames = 1 if config.is_image else FRAMES_PER_CELL
        self.proj_out = nn.Linear(config.width, 3 * frames * CELL**2, dtype=dtype)

    def forward(
        self, latent: Tensor, attend: Attend = torch_attention, dtype: torch.dtype | None = None
    ) -> Tensor:
        dtype = dtype or self.dtype
        batch, _, *grid = latent.shape
        cells = _linear(self.x_embedder, rearrange(latent, "b c t h w -> b (t h w) c").to(dtype), dtype)
        extra = self.extra_rows(cells)
        x = self.as_stream(torch.cat([cells, extra.expand(batch, -1, -1)], dim=1))

        axes = [2 * (torch.arange(size, device="cpu") + 0.5) / size - 1 for size in grid]
        if self.config.is_image:
            del axes[0]
        rotation = self.rotation(F.pad(torch.cartesian_prod(*axes), (0, 0, 0, extra.shape[1])), x.device, dtype)
        for block in self.transformer_blocks:
            x = block(x, rotation, attend)

        pattern = "b (t h w) (c f y x) -> b c (t f) (h y) (w x)"
        patches = self.patches(x[:, : cells.shape[1]], dtype)
        return rearrange(patches, pattern, t=grid[0], h=grid[1], c=3, y=CELL, x=CELL)

    def extra_rows(self, like: Tensor) -> Tensor:
        """Returns the tokens that the decoder adds to the latent's own: the registers, then one zero token."""
        return F.pad(self.register_tokens.to(like), (0, 0, 0, 1))

    def as_stream(self, x: Tensor) -> Tensor:
        return x if cast(DecoderBlock, self.transformer_blocks[0]).fuses_stream(x) else x.float()

    def rotation(self, positions: Tensor, device: torch.device, dtype: torch.dtype) -> Rotation:
        """Builds the decoder's RoPE for [rows, axes] positions in -1 to 1."""
        pairs_per_axis = int(self.config.head_dim * self.config.rope_fraction) // (2 * positions.shape[1])
        frequencies = frequency_ladder(pairs_per_axis, self.config.rope_theta)
        like = torch.empty(0, device=device, dtype=dtype)
        return Rotation.at(2 * math.pi * positions, frequencies, like)

    def patches(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return _linear(self.proj_out, self.norm_out(x.float()).to(dtype), dtype)


class _SolBlock(DecoderBlock):
    def forward(  # type: ignore[override]
        self, cells: Tensor, summaries: Tensor, rotation: Rotation, shift: tuple[int, ...], attend: Attend
    ) -> None:
        """Runs one transformer block of the Sol-H3-VAE decoder, in place.

        `cells` is [T, h, w, width], and `summaries` is [groups, rows, width]. Only the two groups that a window
        can touch have their queries, keys and values at a time.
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
        """Computes the video decoder's attention inputs for a group of frames, and updates its summary."""
        rows = cells.flatten(0, 2)
        heads = rows.shape[1] // self.head_dim
        qkv = rows.new_empty(3, len(summary) + len(rows), heads, self.head_dim, dtype=rotation.cos.dtype)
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
        return self.feed_forward(self.add_attended(rows, attended), attended.dtype).view(x.shape)


class SolDecoder(VideoDecoder):
    block_type = _SolBlock

    def decode_groups(
        self, latent: Tensor, attend: Attend = torch_attention, dtype: torch.dtype | None = None
    ) -> Iterator[Tensor]:
        """Decodes a [1, 24, T, h, w] latent, and yields each group as [1, 3, 17 or fewer, height, width]."""
        dtype = dtype or self.dtype
        cells = self.as_stream(_linear(self.x_embedder, latent[0].movedim(0, -1).to(dtype), dtype))
        summary = self.extra_rows(cells)
        summaries = summary.repeat(math.ceil(len(cells) / GROUP_LATENTS), 1, 1)
        shifts = (0, 0, 0), _SHIFT
        rotations = [self._window_rotation(cells, summary.shape[1], shift, dtype) for shift in shifts]
        for index, block in enumerate(self.transformer_blocks):
            block(cells, summaries, rotations[index % 2], shifts[index % 2], attend)
        for group in cells.split(GROUP_LATENTS):
            pattern = "t h w (c f y x) -> 1 c (t f) (h y) (w x)"
            yield rearrange(self.patches(group, dtype), pattern, c=3, y=CELL, x=CELL)[
                :, :, FRAMES_PER_CELL - 1 :
            ]

    def _window_rotation(
        self, cells: Tensor, summary_rows: int, shift: tuple[int, ...], dtype: torch.dtype
    ) -> Rotation:
        """Builds the video decoder's RoPE for a group of frames and its summary tokens.

        A cell's position is its place in its window.
        """
        sizes = GROUP_LATENTS, *cells.shape[1:3]
        axes = [
            2 * ((torch.arange(size, device="cpu") + offset) % window + 0.5) / window - 1
            for size, offset, window in zip(sizes, shift, WINDOW, strict=True)
        ]
        return self.rotation(F.pad(torch.cartesian_prod(*axes), (0, 0, summary_rows, 0)), cells.device, dtype)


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
    """Runs the video decoder's windowed attention, which also sees the summary tokens.

    It takes [3, t, h, w, heads, head_dim] to [t, h, w, width].
    """
    own = qkv.flatten(1, 3)
    keys, values = torch.cat([own[1:], shared[1:]], dim=1)
    return _attend(attend, own[0], keys, values).unflatten(0, qkv.shape[1:4])


def _attend(attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Runs attention on unbatched [rows, heads, head_dim] inputs, and returns [rows, width]."""
    return attend_rows(attend, query[None], key[None], value[None])[0]
