"""The video VAE, which converts between pixels in 0 to 1 and normalised latents."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ...base.errors import H3Error
from ...diffusion.geometry import GROUP_FRAMES, GROUP_LATENTS, STILL_FRAMES, VIDEO_CHANNELS
from ..functional import LatentStatistics, per_channel, repeat_last
from ..runtime import Attend, torch_attention
from .tiling import decode_tiled, encode_tiled
from .video_decoder import FRAMES_PER_CELL, VideoDecoder, VideoDecoderConfig
from .video_encoder import VideoEncoder, VideoEncoderConfig, in_float16
from .video_sol import SolDecoder

WINDOW_LATENTS = GROUP_LATENTS + 2  # a group, and the start of the next to fade into it
TILES_AT_ONCE = 4  # when an accelerator decodes: one tile's 1,797 rows are few for it

PIXEL_MEAN = (0.485, 0.456, 0.406)
PIXEL_STD = (0.229, 0.224, 0.225)
_POSTERIOR_SEED = 42
_LOG_VARIANCE_RANGE = (-30.0, 20.0)
_LAST_LATENTS = 2  # of the last group, which in 17k+5 frames has only five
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
    has_encoder: bool = True  # light VAEs also come as a decoder alone
    still_frame: int | None = None  # of a decoder tuned on lone latents: which of their 4 frames to take

    def check_encoder(self) -> None:
        if not self.has_encoder:
            raise H3Error(
                "This video VAE is a decoder alone, so it cannot encode pictures or video. Use H3's own VAE, "
                "and this one only to decode: in H3 Decode, or with --save-latents and then `h3 decode`."
            )


def tiles_at_once(device: torch.device) -> int:
    return 1 if device.type == "cpu" else TILES_AT_ONCE


class VideoVae(nn.Module):
    """The video VAE. `dtype` is that of the decoder's matrix products."""

    def __init__(self, config: VideoVaeConfig, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config = config
        self.encoder = VideoEncoder(config.encoder) if config.has_encoder else nn.Identity()
        if config.has_encoder:
            self.quant_conv = nn.Conv3d(2 * VIDEO_CHANNELS, 2 * VIDEO_CHANNELS, 1, dtype=torch.float32)
        self.post_quant_conv = nn.Conv3d(VIDEO_CHANNELS, VIDEO_CHANNELS, 1, dtype=torch.float32)
        self.decoder = (SolDecoder if config.decoder.is_sol else VideoDecoder)(config.decoder, dtype)

    def posterior(
        self, frames: Tensor, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor]:
        """Encodes [frames, height, width, 3], 8-bit or in 0 to 1, to the posterior's mean and log-variance.

        The frames can stay on the CPU: one tile of one group is on `device` at a time. The encoder computes in
        `dtype`, for which see `encoding_dtype`, and the result is float32.
        """
        self.config.check_encoder()
        is_half = dtype == torch.float16
        encoder = in_float16(self.encoder, device) if is_half else self.encoder

        def encode_tile(length: int, tile: Tensor) -> Tensor:
            pixels = tile.to(device).float() / (255 if tile.dtype == torch.uint8 else 1)
            pixels = (pixels - per_channel(PIXEL_MEAN, pixels)) / per_channel(PIXEL_STD, pixels)
            return self.quant_conv(encoder(repeat_last(pixels, length)))

        *whole, last = frames.movedim(-1, 0)[None].split(GROUP_FRAMES, dim=2)
        moments = [encode_tiled(partial(encode_tile, GROUP_FRAMES), group) for group in whole]
        if len(frames) == 1:
            last_length = 1
        elif is_half:  # the encoder is causal, so later frames would change only the latents that are dropped
            last_length = STILL_FRAMES
        else:
            last_length = GROUP_FRAMES
        ending = encode_tiled(partial(encode_tile, last_length), last[:, :, :last_length])
        kept = torch.cat([*moments, ending[:, :, :_LAST_LATENTS]], dim=2)
        mean, log_variance = kept.chunk(2, dim=1)
        return mean, log_variance.clamp(*_LOG_VARIANCE_RANGE)

    def encode(self, frames: Tensor, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
        """Encodes frames to a normalised latent on the CPU: the reference's fixed sample of the posterior."""
        mean, log_variance = (moment.cpu() for moment in self.posterior(frames, device, dtype))
        noise = torch.randn(mean.shape, generator=torch.Generator("cpu").manual_seed(_POSTERIOR_SEED))
        sample = mean + (log_variance / 2).exp() * noise
        return self.config.statistics.normalise(sample.half().float())

    def decode_window(self, latent: Tensor, attend: Attend = torch_attention) -> Tensor:
        """Decodes seven latents to [22, height, width, 3], not yet clamped: windows blend before that."""
        if self.config.decoder.is_sol:
            return torch.cat(list(self.decode_groups(latent, attend)))
        return self._decode_tiled(latent, _WINDOW_FRAMES, attend)

    def decode_still(self, latent: Tensor) -> Tensor:
        """Decodes one latent to a [height, width, 3] picture.

        Alone it decodes badly, so it goes as a group of copies, unless the decoder was tuned for stills.
        """
        if self.config.still_frame is not None:
            return self._decode_tiled(latent, [self.config.still_frame])[0]
        group = repeat_last(latent, GROUP_LATENTS)
        if self.config.decoder.is_sol:
            return next(self.decode_groups(group))[0]
        return self._decode_tiled(group, _WINDOW_FRAMES[:1])[0]

    def decode_groups(self, latent: Tensor, attend: Attend = torch_attention) -> Iterator[Tensor]:
        """Decodes a whole clip with Sol-H3-VAE, to unclamped [17 or fewer, height, width, 3] at a time."""
        assert isinstance(self.decoder, SolDecoder)
        restored = self.post_quant_conv(self.config.statistics.restore(latent.float()))
        return (_as_frames(pixels.float()) for pixels in self.decoder.decode_groups(restored, attend))

    def _decode_tiled(self, latent: Tensor, frames: list[int], attend: Attend = torch_attention) -> Tensor:
        def decode_tile(tile: Tensor) -> Tensor:
            return self.decoder(self.post_quant_conv(tile), attend)[:, :, frames].float()

        restored = self.config.statistics.restore(latent.float())
        return _as_frames(decode_tiled(decode_tile, restored, tiles_at_once(latent.device)))


def _as_frames(pixels: Tensor) -> Tensor:
    pixels.mul_(per_channel(PIXEL_STD, pixels)).add_(per_channel(PIXEL_MEAN, pixels))
    return pixels[0].movedim(0, -1)
