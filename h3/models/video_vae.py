"""The video VAE, between pixels in 0 to 1 and normalised latents."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..diffusion.geometry import GROUP_FRAMES, GROUP_LATENTS, VIDEO_CHANNELS
from .functional import LatentStatistics, per_channel, repeat_last
from .tiling import decode_tiled, encode_tiled
from .video_decoder import FRAMES_PER_CELL, VideoDecoder, VideoDecoderConfig
from .video_encoder import VideoEncoder, VideoEncoderConfig

WINDOW_LATENTS = GROUP_LATENTS + 2  # a group, and the start of the next to fade into it
TILES_AT_ONCE = 4  # when an accelerator decodes: one tile's 1,797 rows are few for it

_PIXEL_MEAN = (0.485, 0.456, 0.406)
_PIXEL_STD = (0.229, 0.224, 0.225)
_POSTERIOR_SEED = 42
_LOG_VARIANCE_RANGE = (-30.0, 20.0)
_SURPLUS_LATENTS = 3  # what padding 17k+5 frames to whole groups adds
# A group's first latent stands for one frame, the last of the four that it decodes to.
_WINDOW_FRAMES = [
    frame
    for frame in range(WINDOW_LATENTS * FRAMES_PER_CELL)
    if frame % (GROUP_LATENTS * FRAMES_PER_CELL) >= FRAMES_PER_CELL - 1
]


@dataclass(frozen=True)
class VideoVaeConfig:
    encoder: VideoEncoderConfig
    decoder: VideoDecoderConfig
    statistics: LatentStatistics


def tiles_at_once(device: torch.device) -> int:
    return 1 if device.type == "cpu" else TILES_AT_ONCE


class VideoVae(nn.Module):
    """The video VAE. `dtype` is that of the decoder's matrix products; encoding is float32."""

    def __init__(self, config: VideoVaeConfig, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config = config
        self.encoder = VideoEncoder(config.encoder)
        self.quant_conv = nn.Conv3d(2 * VIDEO_CHANNELS, 2 * VIDEO_CHANNELS, 1, dtype=torch.float32)
        self.post_quant_conv = nn.Conv3d(VIDEO_CHANNELS, VIDEO_CHANNELS, 1, dtype=torch.float32)
        self.decoder = VideoDecoder(config.decoder, dtype)

    def posterior(self, frames: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        """Mean and log-variance of [frames, height, width, 3], as 8-bit levels or floats in 0 to 1.

        The frames can stay on the CPU: one tile of one group is on `device` at a time.
        """

        def encode_tile(tile: Tensor) -> Tensor:
            pixels = tile.to(device).float() / (255 if tile.dtype == torch.uint8 else 1)
            pixels = (pixels - per_channel(_PIXEL_MEAN, pixels)) / per_channel(_PIXEL_STD, pixels)
            return self.quant_conv(
                self.encoder(pixels if len(frames) == 1 else repeat_last(pixels, GROUP_FRAMES))
            )

        groups = frames.movedim(-1, 0)[None].split(GROUP_FRAMES, dim=2)
        moments = torch.cat([encode_tiled(encode_tile, group) for group in groups], dim=2)
        kept = moments if len(frames) == 1 else moments[:, :, :-_SURPLUS_LATENTS]
        mean, log_variance = kept.chunk(2, dim=1)
        return mean, log_variance.clamp(*_LOG_VARIANCE_RANGE)

    def encode(self, frames: Tensor, device: torch.device) -> Tensor:
        """The latent that conditions the DiT: the reference's fixed posterior sample, on the CPU."""
        mean, log_variance = (moment.cpu() for moment in self.posterior(frames, device))
        noise = torch.randn(mean.shape, generator=torch.Generator("cpu").manual_seed(_POSTERIOR_SEED))
        sample = mean + (log_variance / 2).exp() * noise
        return self.config.statistics.normalise(sample.half().float())

    def decode_window(self, latent: Tensor) -> Tensor:
        """Seven latents to [22, height, width, 3], not yet clamped: windows blend before that."""

        def decode_tile(tile: Tensor) -> Tensor:
            return self.decoder(self.post_quant_conv(tile))[:, :, _WINDOW_FRAMES].float()

        restored = self.config.statistics.restore(latent.float())
        pixels = decode_tiled(decode_tile, restored, tiles_at_once(latent.device))
        pixels.mul_(per_channel(_PIXEL_STD, pixels)).add_(per_channel(_PIXEL_MEAN, pixels))
        return pixels[0].movedim(0, -1)
