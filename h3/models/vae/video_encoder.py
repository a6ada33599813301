"""The video VAE's encoder, a causal 3D CNN, with its fused padding and its way to run in float16 on a card."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.func import functional_call

from ...base.reporting import Note
from ...diffusion.geometry import VIDEO_CHANNELS
from .. import kitchen
from ..kitchen import noise, trial

SPACE_STRIDES = (2, 2, 2, 2, 1, 1)
TIME_STRIDES = (1, 2, 2, 1, 1, 1)
_FRAMES_IN_FRONT = 2
_CHANNEL_MULTIPLE = 8  # the padding kernel hands other widths to a fallback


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


class _ResnetBlock(nn.Module):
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


def _level(config: VideoEncoderConfig, level: int) -> nn.Module:
    width = config.widths[level]
    blocks = nn.Sequential()
    for index in range(config.blocks_per_level):
        width_in = width if index else config.widths[max(0, level - 1)]
        if (level, index) in config.pruned:
            blocks.append(nn.Sequential(OrderedDict(nin_shortcut=_shortcut(width_in, width))))
        else:
            blocks.append(_ResnetBlock(config, width_in, width))
    strides = TIME_STRIDES[level], SPACE_STRIDES[level]
    downsample = nn.Identity() if strides == (1, 1) else _Downsample(width, *strides)
    return nn.Sequential(OrderedDict(block=blocks, downsample=downsample))


class VideoEncoder(nn.Module):
    def __init__(self, config: VideoEncoderConfig) -> None:
        super().__init__()
        self.conv_in = _conv(3, config.widths[0])
        self.down = nn.Sequential(*(_level(config, level) for level in range(len(SPACE_STRIDES))))
        self.norm_out = _norm(config, config.widths[-1])
        self.conv_out = _conv(config.widths[-1], 2 * VIDEO_CHANNELS)

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.down(self.conv_in(padded(pixels)))
        return self.conv_out(padded(x, self.norm_out))


def padded(x: Tensor, norm: nn.GroupNorm | None = None, top_left: int = 1) -> Tensor:
    """Pads video features for a 3×3×3 convolution: mirrored in space, with two zero frames in front.

    With a `norm`, each frame is first normed alone, and passed through SiLU.
    """
    if x.dtype == torch.float16 and x.shape[1] % _CHANNEL_MULTIPLE == 0 and fuses_padding(x.device):
        return _in_one_pass(x, norm, top_left)
    return _plainly(x, norm, top_left)


def fuses_padding(device: torch.device) -> bool:
    """Says whether the fused norm-and-pad kernel serves float16 on this device. Its result is channels-last.

    AMD's convolutions would convert that back, and lose more than it saves.
    """
    obstacle = kitchen.nvidia_obstacle() or kitchen.obstacle(device, "group_norm_silu_pad3d")
    return not (obstacle or _padding_trial(device))


def _plainly(x: Tensor, norm: nn.GroupNorm | None, top_left: int) -> Tensor:
    if norm is not None:
        frames = F.silu(norm(rearrange(x, "b c t h w -> (b t) c h w")))
        x = rearrange(frames, "(b t) c h w -> b c t h w", b=len(x))
    mirrored = F.pad(x, (top_left, 1, top_left, 1, 0, 0), mode="reflect")
    return F.pad(mirrored, (0, 0, 0, 0, _FRAMES_IN_FRONT, 0))


def _in_one_pass(x: Tensor, norm: nn.GroupNorm | None, top_left: int) -> Tensor:
    import comfy_kitchen

    sides = top_left, 1, top_left, 1, _FRAMES_IN_FRONT
    if norm is None:
        return comfy_kitchen.group_norm_silu_pad3d(x, None, None, 1, 0.0, sides, silu=False)
    weight, bias = norm.weight.detach(), norm.bias.detach()
    return comfy_kitchen.group_norm_silu_pad3d(x, weight, bias, norm.num_groups, norm.eps, sides, silu=True)


@trial("fused norm and padding")
def _padding_trial(device: torch.device) -> tuple[Tensor, Tensor]:
    # The frames differ in scale, and are small, so that their borders count.
    x = noise(1, 128, 3, 6, 10) * noise(3, 1, 1).exp() + noise(128, 1, 1, 1, seed=1)
    x = x.to(device, torch.float16, memory_format=torch.channels_last_3d)
    norm = nn.GroupNorm(32, 128, device="cpu")
    norm.weight, norm.bias = (nn.Parameter(noise(128, seed=seed).to(x), requires_grad=False) for seed in (2, 3))
    cases = (norm, 1), (None, 0)
    fused = torch.cat([_in_one_pass(x, *case).flatten() for case in cases])
    return fused, torch.cat([_plainly(x, *case).flatten() for case in cases])


class _Overflow(ArithmeticError):
    pass


def encoding_dtype(device: torch.device, frames: int) -> torch.dtype:
    """Chooses the video encoder's dtype: float16 on a card, but float32 for a picture, which costs little."""
    if device.type != "cuda" or frames == 1 or _float16_trial(device):
        return torch.float32
    return torch.float16


def encode_in_range(encode: Callable[[torch.dtype], Tensor], dtype: torch.dtype, note: Note) -> Tensor:
    """Runs the video encoder in `dtype`, and again in float32 if that overflows, which takes more memory."""
    try:
        return encode(dtype)
    except _Overflow:
        note("The video VAE overflowed in float16, so this video is encoded in float32, which is slower.")
    return encode(torch.float32)  # outside the handler, whose traceback holds the float16 weights


def in_float16(encoder: nn.Module, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Returns a function that runs the encoder on float16 copies of its weights, for `encode_in_range`."""
    weights = {name: _as_float16(weight, device) for name, weight in encoder.named_parameters()}

    def encode(pixels: Tensor) -> Tensor:
        features: Tensor = functional_call(encoder, weights, _as_float16(pixels, device))
        # An infinity spoils its frame's next norm, and so reaches the end.
        if features.isfinite().logical_not().any():
            raise _Overflow("The video VAE overflowed in float16.")
        return features.float()

    return encode


def _as_float16(tensor: Tensor, device: torch.device) -> Tensor:
    is_channels_last = tensor.ndim == 5 and fuses_padding(device)
    order = torch.channels_last_3d if is_channels_last else torch.contiguous_format
    return tensor.to(device, torch.float16, memory_format=order)


@trial("float16 convolution", is_pytorchs=True)
def _float16_trial(device: torch.device) -> tuple[Tensor, Tensor]:
    operands = noise(1, 64, 5, 18, 18), noise(64, 64, 3, 3, 3, seed=1) / 40, noise(64, seed=2)
    x, weight, bias = (_as_float16(operand, device) for operand in operands)
    plain = F.conv3d(x.float().contiguous(), weight.float().contiguous(), bias.float())
    return F.conv3d(x, weight, bias), plain
