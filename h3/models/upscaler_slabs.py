"""Runs the latent upscaler a slab of frames at a time, with the result that the whole clip at once gives.

Every norm spans the whole clip, so each layer finishes all its slabs before the next begins. Features are
[time, channels, height, width], which makes a slab one run of memory.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base.reporting import Progress, no_progress
from .upscaler import NORM_GROUPS, ResidualBlock, Size, TemporalBlock, Upscaler, UpscalerConfig
from .vae.video import VIDEO_STATISTICS

SLAB_CELLS = 1 << 16  # 4 frames at 2560×1440
MOST_FEATURE_BYTES = 4 << 30  # on the device. Larger features wait in RAM
_FLOAT = 4

Step = Callable[[Tensor], Tensor]


def upscaling_work_bytes(config: UpscalerConfig, frames: int, size: Size, dtype: torch.dtype) -> int:
    """Estimates the peak memory on the device, weights aside: any features there, and a slab's copies."""
    features = _feature_bytes(config, frames, size, dtype)
    halos = 2 * max(1, config.temporal_kernel // 2)
    slab = (min(frames, _slab_frames(size)) + halos) * math.prod(size) * config.width
    return (features if features <= MOST_FEATURE_BYTES else 0) + slab * (_FLOAT + 4 * dtype.itemsize)


@torch.no_grad()
def upscale_in_slabs(network: Upscaler, latent: Tensor, size: Size, progress: Progress = no_progress) -> Tensor:
    """Enlarges a normalised latent of [1, 24, time, height, width], and returns it in float32 on the CPU."""
    weight, frames = network.conv_in.weight, latent.shape[2]
    is_large = _feature_bytes(network.config, frames, size, weight.dtype) > MOST_FEATURE_BYTES
    before = 1 + _layer_count(network.in_blocks)
    after = 2 + _layer_count(network.out_blocks)
    cells = frames * (before * math.prod(latent.shape[3:]) + after * math.prod(size))
    run = _Run(weight, torch.device("cpu") if is_large else weight.device, cells, progress)

    embedding = network.embedding(latent, size)
    x = _Features(VIDEO_STATISTICS.normalise(latent.float())[0].transpose(0, 1).to(weight.dtype))
    x = run.layer(x, _itself, [network.conv_in])
    for block in network.in_blocks:
        x = run.block(block, x, embedding)
    x = run.resize(x, size)
    for block in network.out_blocks:
        x = run.block(block, x, embedding)
    x = run.layer(x, x.activation(network.norm_out), [network.conv_out])
    return VIDEO_STATISTICS.restore(x.values.to("cpu", torch.float32).transpose(0, 1)[None].contiguous())


class _Features:
    """The upscaler's feature maps for a whole clip, with each frame's statistics for the next norm."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self._moments: list[tuple[Tensor, Tensor]] = []

    def put(self, frames: range, slab: Tensor) -> None:
        self.values[frames.start : frames.stop] = slab
        if slab.shape[1] % NORM_GROUPS == 0:  # all but the result
            groups = slab.float().reshape(len(slab), NORM_GROUPS, -1)
            self._moments.append(torch.var_mean(groups, dim=2, correction=0))

    def activation(self, norm: nn.Module, scale: Tensor | float = 0, shift: Tensor | float = 0) -> Step:
        """Returns the upscaler's norm and SiLU for a few frames, using the statistics of the whole clip."""
        norm = cast(nn.GroupNorm, norm)
        variances, means = (torch.cat(each) for each in zip(*self._moments, strict=True))
        # The variance within frames plus that between them: a mean of squares would cancel badly.
        variance = variances.mean(0) + means.var(0, correction=0)
        per_group = norm.num_channels // NORM_GROUPS
        mean = means.mean(0).repeat_interleave(per_group)
        gain = (variance + norm.eps).rsqrt().repeat_interleave(per_group) * norm.weight.float() * (1 + scale)
        bias = norm.bias.float() * (1 + scale) + shift

        def activate(slab: Tensor) -> Tensor:
            normed = (slab - mean[:, None, None]).mul_(gain[:, None, None]).add_(bias[:, None, None])
            return F.silu(normed, inplace=True).to(slab.dtype)

        return activate


class _Run:
    """The state of one clip's pass through the latent upscaler, a few frames at a time.

    Layers run where `weight` is, and features wait at `home`.
    """

    def __init__(self, weight: Tensor, home: torch.device, cells: int, progress: Progress) -> None:
        self._device, self._dtype, self._home = weight.device, weight.dtype, home
        self._done, self._cells, self._progress = 0, cells, progress

    def block(self, block: nn.Module, x: _Features, embedding: Tensor) -> _Features:
        if isinstance(block, TemporalBlock):
            return self.layer(x, x.activation(block.norm), [block.dwconv, block.pwconv], residual=x)
        assert isinstance(block, ResidualBlock)
        scale, shift = block.emb_layers(embedding).float().chunk(2)
        h = self.layer(x, x.activation(block.in_layers[0]), [block.in_layers[2]])
        return self.layer(h, h.activation(block.out_norm, scale, shift), [block.out_layers[2]], residual=x)

    def layer(
        self, x: _Features, activate: Step, layers: Sequence[nn.Module], residual: _Features | None = None
    ) -> _Features:
        """Activates and convolves features, and adds any `residual`, which it may overwrite."""
        convs = cast(Sequence[nn.Conv3d], layers)
        length, _, height, width = x.values.shape
        if residual is None or residual is x:  # whose frames the next slab's halo still needs
            result = self._empty(length, convs[-1].out_channels, (height, width))
        else:
            result = _Features(residual.values)
        for frames in self._slabs(length, (height, width)):
            slab = self._convolved(x, frames, activate, convs)
            if residual is not None:
                slab += self._fetch(residual, frames)
            result.put(frames, slab)
        return result

    def resize(self, x: _Features, size: Size) -> _Features:
        """Resizes the upscaler's features frame by frame, as a trilinear resize of the same length does."""
        resized = partial(F.interpolate, size=size, mode="bilinear")
        result = self._empty(len(x.values), x.values.shape[1], size)
        for frames in self._slabs(len(x.values), size):
            result.put(frames, resized(self._fetch(x, frames)))
        return result

    def _convolved(self, x: _Features, frames: range, activate: Step, convs: Sequence[nn.Conv3d]) -> Tensor:
        halo = sum(conv.kernel_size[0] // 2 for conv in convs)
        start, stop = frames.start - halo, frames.stop + halo
        known = range(max(start, 0), min(stop, len(x.values)))
        slab = activate(self._fetch(x, known)).transpose(0, 1)[None]
        slab = F.pad(slab, (0, 0, 0, 0, known.start - start, stop - known.stop))
        for conv in convs:
            padding = 0, conv.kernel_size[1] // 2, conv.kernel_size[2] // 2
            slab = F.conv3d(slab, conv.weight, conv.bias, padding=padding, groups=conv.groups)
        return slab[0].transpose(0, 1).contiguous()

    def _fetch(self, x: _Features, frames: range) -> Tensor:
        return x.values[frames.start : frames.stop].to(self._device)

    def _empty(self, length: int, channels: int, size: Size) -> _Features:
        return _Features(torch.empty(length, channels, *size, dtype=self._dtype, device=self._home))

    def _slabs(self, length: int, size: Size) -> Iterator[range]:
        step = _slab_frames(size)
        for start in range(0, length, step):
            frames = range(start, min(start + step, length))
            yield frames
            self._done += len(frames) * math.prod(size)
            self._progress(self._done, self._cells)


def _itself(slab: Tensor) -> Tensor:
    return slab


def _layer_count(blocks: nn.ModuleList) -> int:
    return sum(2 if isinstance(block, ResidualBlock) else 1 for block in blocks)


def _slab_frames(size: Size) -> int:
    return max(1, SLAB_CELLS // math.prod(size))


def _feature_bytes(config: UpscalerConfig, frames: int, size: Size, dtype: torch.dtype) -> int:
    """Counts the bytes of the two whole-clip feature maps that an upscaler's layer needs."""
    return 2 * frames * math.prod(size) * config.width * dtype.itemsize
