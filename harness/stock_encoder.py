"""The kernel calls of ComfyUI 0.47's video encoder on an NVIDIA card, read from its source, on our weights.

It leaves out `fp16_conv3d`, which ComfyUI takes only when it is asked to accumulate in float16.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from comfyui_h3.h3.diffusion.geometry import GROUP_FRAMES
from comfyui_h3.h3.models.functional import per_channel, repeat_last
from comfyui_h3.h3.models.vae.video import PIXEL_MEAN, PIXEL_STD, VideoVae, encode_tiled

_DROPPED_LATENTS = 3


def stock_encoder(vae: VideoVae, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Gives a function from a video's 8-bit frames to its posterior's mean. `vae` has no decoder."""
    with torch.device("meta"):
        halved = VideoVae(vae.config).requires_grad_(False)
    del halved.decoder
    halved.load_state_dict({name: _cast(weight) for name, weight in vae.state_dict().items()}, assign=True)

    def encode_group(frames: Tensor) -> Tensor:
        signed = (frames.movedim(-1, 0)[None] / 127.5 - 1).half()  # on the CPU, as its VAE class does
        pixels = repeat_last(signed.to(device), GROUP_FRAMES).add(1).mul_(0.5)
        pixels.sub_(per_channel(PIXEL_MEAN, pixels)).div_(per_channel(PIXEL_STD, pixels))
        return encode_tiled(lambda tile: halved.quant_conv(_features(halved.encoder, tile)), pixels)

    def encode(frames: Tensor) -> Tensor:
        moments = torch.cat([encode_group(group) for group in frames.split(GROUP_FRAMES)], dim=2)
        return moments[:, :, :-_DROPPED_LATENTS].float().chunk(2, dim=1)[0]

    return encode


def _cast(weight: Tensor) -> Tensor:
    return weight.half().contiguous(memory_format=torch.channels_last_3d) if weight.ndim == 5 else weight.half()


def _features(encoder: nn.Module, pixels: Tensor) -> Tensor:
    mirrored = nn.functional.pad(pixels, (1, 1, 1, 1, 0, 0), mode="reflect")
    x = encoder.conv_in(nn.functional.pad(mirrored, (0, 0, 0, 0, 2, 0)))
    for level in encoder.down:
        for block in level.block:
            update = block.conv1(_readied(x, block.norm1))
            x = block.conv2(_readied(update, block.norm2)).add_(block.nin_shortcut(x))
        if not isinstance(level.downsample, nn.Identity):
            x = level.downsample.conv(_readied(x, None))
    return encoder.conv_out(_readied(x, encoder.norm_out))


def _readied(x: Tensor, norm: nn.GroupNorm | None) -> Tensor:
    from comfy_kitchen import group_norm_silu_pad3d

    if norm is None:
        return group_norm_silu_pad3d(x, pad=(0, 1, 0, 1, 2), silu=False)
    return group_norm_silu_pad3d(x, norm.weight, norm.bias, norm.num_groups, norm.eps, pad=(1, 1, 1, 1, 2))
