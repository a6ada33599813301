"""The latent upscaler, a 3D CNN that enlarges a video latent without a trip through pixels.

Its modules are named as in the published file. `upscaler_slabs.py` runs it in bounded memory.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from ..diffusion.geometry import VIDEO_CHANNELS
from .vae.video import VIDEO_STATISTICS

NORM_GROUPS = 32
Size = tuple[int, int]  # a latent's height and width


@dataclass(frozen=True)
class UpscalerConfig:
    """The upscaler's sizes. The defaults are the published network's."""

    width: int = 512  # a multiple of `NORM_GROUPS`
    in_blocks: int = 12  # residual blocks before the resize
    out_blocks: int = 12  # and after it
    temporal_kernel: int = 5  # 0 for no temporal blocks
    embedding_width: int = 64


def _conv(width_in: int, width_out: int) -> nn.Conv3d:
    return nn.Conv3d(width_in, width_out, 3, padding=1)


class ResidualBlock(nn.Module):
    """Two convolutions, with a norm between them that the factor's embedding scales and shifts."""

    def __init__(self, config: UpscalerConfig) -> None:
        super().__init__()
        width = config.width
        self.in_layers = nn.Sequential(nn.GroupNorm(NORM_GROUPS, width), nn.SiLU(), _conv(width, width))
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(config.embedding_width, 2 * width))
        self.out_norm = nn.GroupNorm(NORM_GROUPS, width)
        self.out_layers = nn.Sequential(nn.SiLU(), nn.Identity(), _conv(width, width))  # where dropout was

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.emb_layers(embedding).view(2, -1, 1, 1, 1)
        return x + self.out_layers(self.out_norm(self.in_layers(x)) * (1 + scale) + shift)


class TemporalBlock(nn.Module):
    """A depthwise convolution in time, and then a mix of the channels."""

    def __init__(self, config: UpscalerConfig) -> None:
        super().__init__()
        width, kernel = config.width, config.temporal_kernel
        self.norm = nn.GroupNorm(NORM_GROUPS, width)
        self.dwconv = nn.Conv3d(width, width, (kernel, 1, 1), padding=(kernel // 2, 0, 0), groups=width)
        self.pwconv = nn.Conv3d(width, width, 1)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        return x + self.pwconv(self.dwconv(F.silu(self.norm(x))))


def _stage(config: UpscalerConfig, depth: int) -> nn.ModuleList:
    blocks = nn.ModuleList()
    for index in range(depth):
        blocks.append(ResidualBlock(config))
        if config.temporal_kernel and index % 2 == 0:
            blocks.append(TemporalBlock(config))
    return blocks


class Upscaler(nn.Module):
    """Blocks at the latent's own size, a resize of the features, and blocks at the new size."""

    def __init__(self, config: UpscalerConfig) -> None:
        super().__init__()
        self.config = config
        hidden = config.embedding_width
        self.conv_in = _conv(VIDEO_CHANNELS, config.width)
        self.embed = nn.Sequential(nn.Linear(1, hidden), nn.SiLU(), nn.Linear(hidden, hidden))
        self.in_blocks = _stage(config, config.in_blocks)
        self.out_blocks = _stage(config, config.out_blocks)
        self.norm_out = nn.GroupNorm(NORM_GROUPS, config.width)
        self.conv_out = _conv(config.width, VIDEO_CHANNELS)

    def embedding(self, latent: Tensor, size: Size) -> Tensor:
        """Embeds how much the latent grows: the mean of its two sides' factors, less 1."""
        factor = (size[0] / latent.shape[3] + size[1] / latent.shape[4]) / 2
        return self.embed(self.conv_in.weight.new_tensor([factor - 1]))

    def forward(self, latent: Tensor, size: Size) -> Tensor:
        """Enlarges normalised latents of [batch, 24, time, height, width], all at once, as in training."""
        embedding = self.embedding(latent, size)
        x = self.conv_in(VIDEO_STATISTICS.normalise(latent))  # a second time, as its author trained it
        for block in self.in_blocks:
            x = block(x, embedding)
        x = F.interpolate(x, (x.shape[2], *size), mode="trilinear")
        for block in self.out_blocks:
            x = block(x, embedding)
        return VIDEO_STATISTICS.restore(self.conv_out(F.silu(self.norm_out(x))))
