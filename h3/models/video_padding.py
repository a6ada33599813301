"""Readies the input of the video encoder's convolutions: a norm, SiLU and padding, in one pass if it can."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from . import kitchen
from .kitchen import noise, trial

_FRAMES_IN_FRONT = 2
_CHANNEL_MULTIPLE = 8  # other widths would be handed to a fallback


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
    return not (obstacle or _trial(device))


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
def _trial(device: torch.device) -> tuple[Tensor, Tensor]:
    # The frames differ in scale, and are small, so that their borders count.
    x = noise(1, 128, 3, 6, 10) * noise(3, 1, 1).exp() + noise(128, 1, 1, 1, seed=1)
    x = x.to(device, torch.float16, memory_format=torch.channels_last_3d)
    norm = nn.GroupNorm(32, 128, device="cpu")
    norm.weight, norm.bias = (nn.Parameter(noise(128, seed=seed).to(x), requires_grad=False) for seed in (2, 3))
    cases = (norm, 1), (None, 0)
    fused = torch.cat([_in_one_pass(x, *case).flatten() for case in cases])
    return fused, torch.cat([_plainly(x, *case).flatten() for case in cases])
