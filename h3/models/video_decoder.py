"""The video VAE's decoder: a ViT that turns each latent cell into 4 frames of 16×16 pixels.

`dtype` is that of the matrix products. The stream and the norms are float32.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ..geometry import CELL, LATENT_SPANS, VIDEO_CHANNELS
from .functional import Rotation, frequency_ladder, swiglu
from .runtime import torch_attention

FRAMES_PER_CELL = max(LATENT_SPANS)


@dataclass(frozen=True)
class VideoDecoderConfig:
    width: int
    depth: int
    mlp_width: int
    head_dim: int = 64
    registers: int = 4
    rope_theta: float = 100.0
    rope_share: float = 0.75  # of each head's channels
    norm_eps: float = 1e-5


class _Attention(nn.Module):
    def __init__(self, config: VideoDecoderConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.head_dim, self.eps = config.head_dim, config.norm_eps
        self.to_qkv = nn.Linear(config.width, 3 * config.width, dtype=dtype)
        self.to_out = nn.Linear(config.width, config.width, dtype=dtype)

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        *raw, value = self.to_qkv(x).unflatten(-1, (-1, 3, self.head_dim)).unbind(-2)  # stored head by head
        query, key = (
            rotation(F.rms_norm(part.float(), [self.head_dim], eps=self.eps).to(x.dtype)) for part in raw
        )
        return self.to_out(torch_attention(*(part.transpose(1, 2) for part in (query, key, value))))


class _FeedForward(nn.Module):
    def __init__(self, config: VideoDecoderConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.w1 = nn.Linear(config.width, 2 * config.mlp_width, dtype=dtype)
        self.w2 = nn.Linear(config.mlp_width, config.width, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(swiglu(self.w1(x)))


class _Block(nn.Module):
    def __init__(self, config: VideoDecoderConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.norm1 = nn.RMSNorm(config.width, eps=config.norm_eps, dtype=torch.float32)
        self.attn = _Attention(config, dtype)
        self.scale1 = nn.Parameter(torch.empty(config.width, dtype=torch.float32))
        self.norm2 = nn.RMSNorm(config.width, eps=config.norm_eps, dtype=torch.float32)
        self.ff = _FeedForward(config, dtype)
        self.scale2 = nn.Parameter(torch.empty(config.width, dtype=torch.float32))

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        x = x + self.attn(self.norm1(x).to(self.dtype), rotation) * self.scale1.to(x)
        return x + self.ff(self.norm2(x).to(self.dtype)) * self.scale2.to(x)


class VideoDecoder(nn.Module):
    def __init__(self, config: VideoDecoderConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.dtype = config, dtype
        self.x_embedder = nn.Linear(VIDEO_CHANNELS, config.width, dtype=dtype)
        self.register_tokens = nn.Parameter(torch.empty(1, config.registers, config.width, dtype=dtype))
        self.transformer_blocks = nn.ModuleList(_Block(config, dtype) for _ in range(config.depth))
        self.norm_out = nn.LayerNorm(config.width, eps=config.norm_eps, dtype=torch.float32)
        self.proj_out = nn.Linear(config.width, 3 * FRAMES_PER_CELL * CELL**2, dtype=dtype)

    def forward(self, latent: Tensor) -> Tensor:
        batch, _, *grid = latent.shape
        cells = self.x_embedder(rearrange(latent, "b c t h w -> b (t h w) c").to(self.dtype))
        extra = F.pad(self.register_tokens.to(cells), (0, 0, 0, 1))  # the registers, then one zero token
        x = torch.cat([cells, extra.expand(batch, -1, -1)], dim=1).float()

        axes = [2 * (torch.arange(size, device="cpu") + 0.5) / size - 1 for size in grid]
        positions = F.pad(torch.cartesian_prod(*axes), (0, 0, 0, extra.shape[1]))
        pairs_per_axis = int(self.config.head_dim * self.config.rope_share) // (2 * len(grid))
        frequencies = frequency_ladder(pairs_per_axis, self.config.rope_theta)
        rotation = Rotation.at(2 * math.pi * positions, frequencies, like=cells)
        for block in self.transformer_blocks:
            x = block(x, rotation)

        patches = self.proj_out(self.norm_out(x[:, : cells.shape[1]]).to(self.dtype))
        pattern = "b (t h w) (c f y x) -> b c (t f) (h y) (w x)"
        return rearrange(patches, pattern, t=grid[0], h=grid[1], c=3, y=CELL, x=CELL)
