"""The audio VAE, which converts between stereo at 32 kHz and normalised latents, always in float32."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...diffusion.geometry import AUDIO_CHANNELS, SAMPLES_PER_LATENT
from ..functional import LatentStatistics
from .audio_decoder import AudioDecoder
from .audio_encoder import Bottleneck, audio_encoder

_WINDOW = 160  # the most new latents in a window, so that memory does not grow with the clip
_REACH = 36  # latents to either side that a sample depends on, rounded up


@dataclass(frozen=True)
class AudioVaeConfig:
    encoder_width: int
    feature_width: int
    decoder_width: int
    statistics: LatentStatistics
    heads: int = 8


class AudioVae(nn.Module):
    """The audio VAE. It is mono: left and right go through in turn, which halves its working memory."""

    def __init__(self, config: AudioVaeConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = audio_encoder(config.encoder_width, config.feature_width)
        self.pre_block = Bottleneck(config.feature_width, config.heads)
        self.mean_proj = nn.Conv1d(AUDIO_CHANNELS, AUDIO_CHANNELS, 1)
        self.logs_proj = nn.Conv1d(AUDIO_CHANNELS, AUDIO_CHANNELS, 1)  # in every file; H3 takes the mean
        self.dec_in_proj = nn.Conv1d(AUDIO_CHANNELS, config.feature_width, 1)
        self.decoder = AudioDecoder(config.feature_width, config.decoder_width)

    def encode(self, sound: Tensor) -> Tensor:
        """Encodes [2, samples] of sound to a [1, 32, 2, A] latent."""
        padded = F.pad(sound.float(), (0, -sound.shape[-1] % SAMPLES_PER_LATENT))
        sides = [self.mean_proj(self.pre_block(self.encoder(side[None, None]))) for side in padded]
        return self.config.statistics.normalise(torch.stack(sides, dim=2))

    def decode(self, latent: Tensor) -> Tensor:
        """Decodes a [1, 32, 2, A] latent to [2, samples] of sound."""
        sides = self.config.statistics.restore(latent.float()).unbind(2)
        return torch.stack([self._decode_side(side) for side in sides])

    def _decode_side(self, latent: Tensor) -> Tensor:
        """Decodes one stereo channel in windows, which overlap enough to give the same sound as one pass."""
        length = latent.shape[-1]
        # All of one size, since a backend keeps a plan in memory for each size of each convolution.
        inner = max(1, length - 2 * _REACH)
        step = math.ceil(inner / math.ceil(inner / _WINDOW))
        size = min(length, step + 2 * _REACH)
        sound = latent.new_empty(length * SAMPLES_PER_LATENT)
        for start in range(0, inner, step):
            first = min(start, length - size)
            decoded = self.decoder(self.dec_in_proj(latent[..., first : first + size]))[0, 0]
            # Its end lacks context too, unless it is the clip's: the next window writes over that.
            kept = (start + _REACH if start else 0) * SAMPLES_PER_LATENT
            sound[kept : (first + size) * SAMPLES_PER_LATENT] = decoded[kept - first * SAMPLES_PER_LATENT :]
        return sound
