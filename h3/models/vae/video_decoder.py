"""The video VAE's decoder: a ViT that turns each latent cell into 4 frames of 16×16 pixels.

`dtype` is that of the matrix products. The stream and the norms are float32, except where int8 products take
them in, which needs one dtype throughout.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ...diffusion.geometry import CELL, LATENT_SPANS, VIDEO_CHANNELS
from ..functional import Rotation, frequency_ladder, swiglu
from ..fusing import Before, Residual, linear
from ..norms import fuses_rotation, norm_and_rotate_
from ..quant.int8 import PreparedInt8
from ..runtime import Attend, PreparedNorm, prepare_resident, torch_attention

FRAMES_PER_CELL = max(LATENT_SPANS)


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


def attend_rows(attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Runs attention on [batch, rows, heads, head_dim] inputs, and returns [batch, rows, width]."""
    return attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)).flatten(2)


class DecoderBlock(nn.Module):
    def __init__(self, config: VideoDecoderConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.head_dim, self.eps = dtype, config.head_dim, config.norm_eps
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
        return self.feed_forward(x)

    def project(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        """Computes the queries, keys and values, of which the first two are normed and rotated."""
        packed = self._linear(self.attn["to_qkv"], x, self._norm(self.norm1, x))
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
        return self._linear(self.attn["to_out"], attended, residual=Residual(x, self.scale1.to(x)))

    def feed_forward(self, x: Tensor) -> Tensor:
        hidden = self._linear(self.ff["w1"], x, self._norm(self.norm2, x))
        return self._linear(self.ff["w2"], hidden, swiglu, Residual(x, self.scale2.to(x)))

    def fuses_stream(self, like: Tensor) -> bool:
        with prepare_resident(self.attn["to_out"], like) as prepared:
            parts = "rms_norm", "residual"
            return isinstance(prepared, PreparedInt8) and all(prepared.fuses(part, like) for part in parts)

    def _norm(self, norm: nn.RMSNorm, x: Tensor) -> Before:
        if x.dtype != self.dtype:
            return lambda x: norm(x).to(self.dtype)
        return PreparedNorm(norm.weight.to(x), self.eps)

    def _linear(
        self, layer: nn.Module, x: Tensor, before: Before | None = None, residual: Residual | None = None
    ) -> Tensor:
        with prepare_resident(layer, x.new_empty(0, dtype=self.dtype)) as prepared:
            return linear(prepared, x, before, residual)


class VideoDecoder(nn.Module):
    block_type = DecoderBlock

    def __init__(self, config: VideoDecoderConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.dtype = config, dtype
        self.x_embedder = nn.Linear(VIDEO_CHANNELS, config.width, dtype=dtype)
        self.register_tokens = nn.Parameter(torch.empty(1, config.registers, config.width, dtype=dtype))
        self.transformer_blocks = nn.ModuleList(self.block_type(config, dtype) for _ in range(config.depth))
        self.norm_out = nn.LayerNorm(config.width, eps=config.norm_eps, dtype=torch.float32)
        self.proj_out = nn.Linear(config.width, 3 * FRAMES_PER_CELL * CELL**2, dtype=dtype)

    def forward(self, latent: Tensor, attend: Attend = torch_attention) -> Tensor:
        batch, _, *grid = latent.shape
        cells = self.x_embedder(rearrange(latent, "b c t h w -> b (t h w) c").to(self.dtype))
        extra = self.extra_rows(cells)
        x = self.as_stream(torch.cat([cells, extra.expand(batch, -1, -1)], dim=1))

        axes = [2 * (torch.arange(size, device="cpu") + 0.5) / size - 1 for size in grid]
        rotation = self.rotation(F.pad(torch.cartesian_prod(*axes), (0, 0, 0, extra.shape[1])), x.device)
        for block in self.transformer_blocks:
            x = block(x, rotation, attend)

        pattern = "b (t h w) (c f y x) -> b c (t f) (h y) (w x)"
        patches = self.patches(x[:, : cells.shape[1]])
        return rearrange(patches, pattern, t=grid[0], h=grid[1], c=3, y=CELL, x=CELL)

    def extra_rows(self, like: Tensor) -> Tensor:
        """Returns the tokens that the decoder adds to the latent's own: the registers, then one zero token."""
        return F.pad(self.register_tokens.to(like), (0, 0, 0, 1))

    def as_stream(self, x: Tensor) -> Tensor:
        return x if cast(DecoderBlock, self.transformer_blocks[0]).fuses_stream(x) else x.float()

    def rotation(self, positions: Tensor, device: torch.device) -> Rotation:
        """Builds the decoder's RoPE for [rows, 3] positions in -1 to 1."""
        pairs_per_axis = int(self.config.head_dim * self.config.rope_fraction) // (2 * positions.shape[1])
        frequencies = frequency_ladder(pairs_per_axis, self.config.rope_theta)
        like = torch.empty(0, device=device, dtype=self.dtype)
        return Rotation.at(2 * math.pi * positions, frequencies, like)

    def patches(self, x: Tensor) -> Tensor:
        return self.proj_out(self.norm_out(x.float()).to(self.dtype))
