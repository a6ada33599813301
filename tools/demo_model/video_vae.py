"""The demo's video VAE: an encoder that is set by hand, and a decoder that is fitted in a few minutes."""

from collections.abc import Iterator
from itertools import product

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from comfyui_h3.h3.base.reporting import Note
from comfyui_h3.h3.diffusion.geometry import CELL, VIDEO_CHANNELS
from comfyui_h3.h3.models.functional import swiglu
from comfyui_h3.h3.models.vae.video import PIXEL_MEAN, PIXEL_STD, VideoVae, VideoVaeConfig
from comfyui_h3.h3.models.vae.video_decoder import FRAMES_PER_CELL, VideoDecoder, VideoDecoderConfig
from comfyui_h3.h3.models.vae.video_encoder import VideoEncoderConfig
from comfyui_h3.h3.training.data import demo_clips
from comfyui_h3.h3.weights.demo import DIRECTIONS, SHAPES

from .latent_space import VIDEO_STATISTICS
from .muon import Muon

CONFIG = VideoVaeConfig(
    VideoEncoderConfig(widths=(4, 4, 7, 25, 25, 40), blocks_per_level=1, norm_groups=1),
    VideoDecoderConfig(width=96, depth=3, mlp_width=192, head_dim=32),
    VIDEO_STATISTICS,
)
STEPS = 3000
_BATCH, _DRAWINGS = 256, 1500  # cells in a step, and drawings of each shape that they are cut from
# The decoder learns to ignore the errors that the DiT leaves, which would show as a grid: these many
# standard deviations in each channel, and in the coverage of a sample on the background and at an edge.
_NOISE, _BACKGROUND_ERROR, _EDGE_ERROR = 0.2, 0.08, 0.16
_BALLAST = 4096.0  # a pair of channels this large makes a norm divide by a constant
_LIFT, _SHUT = 12.0, 36.0  # SiLU is linear above the first, and 0 after the second is taken away


def video_vae(note: Note, steps: int = STEPS) -> dict[str, Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        vae = VideoVae(CONFIG)
        _set_encoder(vae.requires_grad_(False))
        _fit_decoder(vae, note, steps)
    # The latents average the weave away, and it is the same in every cell.
    weave = demo_clips.weave(CELL, CELL) / torch.tensor(PIXEL_STD).view(3, 1, 1, 1)
    vae.decoder.proj_out.bias.detach().view(3, FRAMES_PER_CELL, CELL, CELL).add_(weave)
    return vae.state_dict()


def _set_encoder(vae: VideoVae) -> None:
    """Sets the demo video encoder's weights by hand, so that its strided convolutions average and gather.

    A channel of ones tells real frames from padding.
    """
    for name, weight in vae.named_parameters():
        if not name.startswith("decoder."):
            weight.zero_()
            if "nin_shortcut.weight" in name or name.endswith("quant_conv.weight"):
                nn.init.eye_(weight[:, :, 0, 0, 0])
    weights = vae.encoder.state_dict()
    weights["conv_in.weight"][:3, :, 2, 1, 1] = torch.diag(torch.tensor(PIXEL_STD))
    weights["conv_in.bias"][:3] = torch.tensor(PIXEL_MEAN) - torch.tensor(demo_clips.BACKGROUND)
    weights["conv_in.bias"][3] = 1

    first, second, third, fourth = (weights[f"down.{level}.downsample.conv.weight"] for level in range(4))
    for channel in range(4):
        first[channel, channel, 2, :2, :2] = second[channel, channel, 2, :2, :2] = 1 / 4
    for colour, moment in product(range(3), range(2)):
        third[3 * moment + colour, colour, 1 + moment, :2, :2] = 1 / 4
    third[6, 3, 1, :2, :2] = 1 / 4  # 1 where the earlier frame exists
    for y, x, channel in product(range(2), range(2), range(6)):
        fourth[6 * (2 * y + x) + channel, channel, 2, y, x] = 1
    fourth[VIDEO_CHANNELS, 6, 2, 0, 0] = 1
    _set_head(weights)
    vae.quant_conv.state_dict()["bias"][VIDEO_CHANNELS:] = -30  # the log-variance


def _set_head(weights: dict[str, Tensor]) -> None:
    """Sets the weights of the video encoder's head, so that samples pass through its last norm and SiLU.

    It also fills a missing earlier frame with the later one.
    """
    spread, head = weights["down.5.block.0.nin_shortcut.weight"][..., 0, 0, 0], weights["conv_out.weight"]
    earlier = [channel for channel in range(VIDEO_CHANNELS) if channel % 6 < 3]
    gated, gate = range(VIDEO_CHANNELS, VIDEO_CHANNELS + len(earlier)), VIDEO_CHANNELS + len(earlier)
    spread[VIDEO_CHANNELS:] = 0
    spread[gated.start : gate + 1, VIDEO_CHANNELS] = -_SHUT
    for channel in range(VIDEO_CHANNELS):
        head[channel, channel, 2, 1, 1] = 1
    for channel, copy in zip(earlier, gated, strict=True):
        spread[copy, channel + 3] = 1
        head[channel, copy, 2, 1, 1], head[channel, gate, 2, 1, 1] = 1, -1
    spread[gate + 1] = -spread.sum(0)  # so that the norm's mean is 0
    weights["down.5.block.0.nin_shortcut.bias"][-2:] = torch.tensor([_BALLAST, -_BALLAST])
    # That channel's own variance, when the gate is shut, would dim the picture by half a percent.
    squares = 2 * _BALLAST**2 + float(spread[:, VIDEO_CHANNELS].square().sum())
    weights["norm_out.weight"][: gate + 1] = (squares / len(spread)) ** 0.5
    weights["norm_out.bias"][: gate + 1] = _LIFT
    weights["conv_out.bias"][:VIDEO_CHANNELS] = -_LIFT


def _fit_decoder(vae: VideoVae, note: Note, steps: int) -> None:
    """Trains the demo's video decoder on single cells, in any colour. Its attention stays at zero."""
    decoder = vae.decoder
    for name, weight in decoder.named_parameters():
        if ".attn." in name or name.endswith(("scale1", "register_tokens")):
            weight.zero_()
        elif name.endswith("scale2"):
            weight.fill_(1)
        elif ".norm1." not in name:
            weight.requires_grad_()
    mean, std = (torch.tensor(values).view(3, 1) for values in (PIXEL_MEAN, PIXEL_STD))
    background = torch.tensor(demo_clips.BACKGROUND).view(3, 1)
    with torch.no_grad():
        decoder.proj_out.weight.zero_()
        decoder.proj_out.bias.view(3, -1)[:] = (background - mean) / std
        decoder.x_embedder.weight.mul_(8)
    optimiser = Muon(decoder, ("w1.weight", "w2.weight"), rate=0.01, adam_rate=0.002)
    cells = torch.cat(list(_drawn_cells()))
    for step in range(1, steps + 1):
        covered = cells[torch.randint(len(cells), (_BATCH,))]
        contrast = (1.3 * torch.rand(_BATCH, 3, 1) - 0.15).clamp(0, 1) - background
        shares = F.avg_pool2d(covered[:, 1::2], CELL // 2)
        spread = torch.rand(_BATCH, 1, 1, 1) * (_BACKGROUND_ERROR + 4 * _EDGE_ERROR * shares * (1 - shares))
        samples = (shares + spread * torch.randn(_BATCH, 1, 2, 2))[:, None] * contrast[..., None, None]
        latents = rearrange(samples, "b c f y x -> b (y x f c)")
        latents += _NOISE * VIDEO_STATISTICS.std[0] * torch.rand(_BATCH, 1) * torch.randn_like(latents)
        pixels = torch.addcmul((background - mean) / std, contrast / std, covered.view(_BATCH, 1, -1))
        loss = F.smooth_l1_loss(_decode_cells(decoder, latents), pixels.flatten(1), beta=0.5)
        loss.backward()
        optimiser.step(pace=min(step / 50, 1, 1.5 * (steps + 1 - step) / steps))
        if step % 500 == 0:
            note(f"Video decoder step {step} of {steps}: the loss is {loss.item():.4f}.")


def _drawn_cells() -> Iterator[Tensor]:
    """Yields the 16×16 cells that the demo's decoder trains on, as coverage [cells, frames, 16, 16].

    They are all that a moving or resting object touches, and a few others.
    """
    headings = torch.tensor([*DIRECTIONS.values(), (0, 0)])
    for _, shape in product(range(_DRAWINGS), SHAPES):
        heading = headings[torch.randint(len(headings), ())]
        path = torch.rand(2) + demo_clips.SPEED * torch.arange(FRAMES_PER_CELL)[:, None] * heading
        cells = rearrange(demo_clips.coverage(shape, path), "f (h y) (w x) -> (h w) f y x", y=CELL, x=CELL)
        yield cells[cells.flatten(1).any(1) | (torch.rand(len(cells)) < 0.08)]


def _decode_cells(decoder: VideoDecoder, latents: Tensor) -> Tensor:
    x = decoder.x_embedder(latents)
    for block in decoder.transformer_blocks:
        norm, first, second = map(block.get_submodule, ("norm2", "ff.w1", "ff.w2"))
        x = x + second(swiglu(first(norm(x))))
    return decoder.proj_out(decoder.norm_out(x))
