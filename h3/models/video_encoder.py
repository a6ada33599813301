"""The video VAE's encoder: a causal 3D CNN, in float32."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ..geometry import VIDEO_CHANNELS
from .runtime import Layers

SPACE_STRIDES = (2, 2, 2, 2, 1, 1)
TIME_STRIDES = (1, 2, 2, 1, 1, 1)


@dataclass(frozen=True)
class VideoEncoderConfig:
    widths: tuple[int, ...]
    blocks_per_level: int
    norm_groups: int = 32
    norm_eps: float = 1e-6


def _padded(x: Tensor, top_left: int = 1) -> Tensor:
    """Ready for a 3×3×3 convolution: mirrored in space, with two zero frames in front."""
    return F.pad(F.pad(x, (top_left, 1, top_left, 1, 0, 0), mode="reflect"), (0, 0, 0, 0, 2, 0))


def _activated(norm: nn.Module, x: Tensor) -> Tensor:
    """Each frame is normed alone."""
    frames = F.silu(norm(rearrange(x, "b c t h w -> (b t) c h w")))
    return rearrange(frames, "(b t) c h w -> b c t h w", b=len(x))


def _conv(layers: Layers, width_in: int, width_out: int, kernel: int = 3, stride: object = 1) -> nn.Module:
    return layers.Conv3d(width_in, width_out, kernel, stride=stride, dtype=torch.float32)


def _norm(layers: Layers, config: VideoEncoderConfig, width: int) -> nn.Module:
    return layers.GroupNorm(config.norm_groups, width, eps=config.norm_eps, dtype=torch.float32)


class _Residual(nn.Module):
    def __init__(self, config: VideoEncoderConfig, width_in: int, width: int, layers: Layers) -> None:
        super().__init__()
        self.norm1 = _norm(layers, config, width_in)
        self.conv1 = _conv(layers, width_in, width)
        self.norm2 = _norm(layers, config, width)
        self.conv2 = _conv(layers, width, width)
        self.nin_shortcut = nn.Identity() if width_in == width else _conv(layers, width_in, width, kernel=1)

    def forward(self, x: Tensor) -> Tensor:
        update = self.conv1(_padded(_activated(self.norm1, x)))
        return self.conv2(_padded(_activated(self.norm2, update))) + self.nin_shortcut(x)


class _Downsample(nn.Module):
    def __init__(self, width: int, time_stride: int, space_stride: int, layers: Layers) -> None:
        super().__init__()
        self.conv = _conv(layers, width, width, stride=(time_stride, space_stride, space_stride))

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(_padded(x, top_left=0))


class _Level(nn.Module):
    def __init__(self, config: VideoEncoderConfig, level: int, layers: Layers) -> None:
        super().__init__()
        width = config.widths[level]
        inputs = [config.widths[max(0, level - 1)]] + [width] * (config.blocks_per_level - 1)
        self.block = nn.Sequential(*(_Residual(config, width_in, width, layers) for width_in in inputs))
        strides = TIME_STRIDES[level], SPACE_STRIDES[level]
        self.downsample = nn.Identity() if strides == (1, 1) else _Downsample(width, *strides, layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.downsample(self.block(x))


class VideoEncoder(nn.Module):
    def __init__(self, config: VideoEncoderConfig, layers: Layers) -> None:
        super().__init__()
        self.conv_in = _conv(layers, 3, config.widths[0])
        self.down = nn.Sequential(*(_Level(config, level, layers) for level in range(len(SPACE_STRIDES))))
        self.norm_out = _norm(layers, config, config.widths[-1])
        self.conv_out = _conv(layers, config.widths[-1], 2 * VIDEO_CHANNELS)

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.down(self.conv_in(_padded(pixels)))
        return self.conv_out(_padded(_activated(self.norm_out, x)))
