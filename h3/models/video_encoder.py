"""The video VAE's encoder: a causal 3D CNN. Its weights are float32."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..diffusion.geometry import VIDEO_CHANNELS
from .video_padding import padded

SPACE_STRIDES = (2, 2, 2, 2, 1, 1)
TIME_STRIDES = (1, 2, 2, 1, 1, 1)


@dataclass(frozen=True)
class VideoEncoderConfig:
    widths: tuple[int, ...]
    blocks_per_level: int
    norm_groups: int = 32
    norm_eps: float = 1e-6
    pruned: tuple[tuple[int, int], ...] = ()  # (level, block) of those that LightVAE cut to their shortcut


def _conv(
    width_in: int, width_out: int, kernel: int = 3, stride: tuple[int, int, int] = (1, 1, 1)
) -> nn.Module:
    return nn.Conv3d(width_in, width_out, kernel, stride=stride, dtype=torch.float32)


def _norm(config: VideoEncoderConfig, width: int) -> nn.GroupNorm:
    return nn.GroupNorm(config.norm_groups, width, eps=config.norm_eps, dtype=torch.float32)


def _shortcut(width_in: int, width: int) -> nn.Module:
    return nn.Identity() if width_in == width else _conv(width_in, width, kernel=1)


class _Pruned(nn.Module):
    def __init__(self, width_in: int, width: int) -> None:
        super().__init__()
        self.nin_shortcut = _shortcut(width_in, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.nin_shortcut(x)


class _Residual(nn.Module):
    def __init__(self, config: VideoEncoderConfig, width_in: int, width: int) -> None:
        super().__init__()
        self.norm1 = _norm(config, width_in)
        self.conv1 = _conv(width_in, width)
        self.norm2 = _norm(config, width)
        self.conv2 = _conv(width, width)
        self.nin_shortcut = _shortcut(width_in, width)

    def forward(self, x: Tensor) -> Tensor:
        update = self.conv1(padded(x, self.norm1))
        update = padded(update, self.norm2)  # apart, so that the one before is freed first
        return self.conv2(update).add_(self.nin_shortcut(x))


class _Downsample(nn.Module):
    def __init__(self, width: int, time_stride: int, space_stride: int) -> None:
        super().__init__()
        self.conv = _conv(width, width, stride=(time_stride, space_stride, space_stride))

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(padded(x, top_left=0))


class _Level(nn.Module):
    def __init__(self, config: VideoEncoderConfig, level: int) -> None:
        super().__init__()
        width = config.widths[level]
        inputs = [config.widths[max(0, level - 1)]] + [width] * (config.blocks_per_level - 1)
        self.block = nn.Sequential()
        for index, width_in in enumerate(inputs):
            is_pruned = (level, index) in config.pruned
            self.block.append(_Pruned(width_in, width) if is_pruned else _Residual(config, width_in, width))
        strides = TIME_STRIDES[level], SPACE_STRIDES[level]
        self.downsample = nn.Identity() if strides == (1, 1) else _Downsample(width, *strides)

    def forward(self, x: Tensor) -> Tensor:
        return self.downsample(self.block(x))


class VideoEncoder(nn.Module):
    def __init__(self, config: VideoEncoderConfig) -> None:
        super().__init__()
        self.conv_in = _conv(3, config.widths[0])
        self.down = nn.Sequential(*(_Level(config, level) for level in range(len(SPACE_STRIDES))))
        self.norm_out = _norm(config, config.widths[-1])
        self.conv_out = _conv(config.widths[-1], 2 * VIDEO_CHANNELS)

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.down(self.conv_in(padded(pixels)))
        return self.conv_out(padded(x, self.norm_out))
