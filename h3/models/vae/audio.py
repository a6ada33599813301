"""The audio VAE, between stereo at 32 kHz and latents: a strided CNN and a BigVGAN vocoder, in float32."""

import math
from collections import OrderedDict
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...base.memory import trim_heap
from ...diffusion.geometry import AUDIO_CHANNELS, SAMPLES_PER_LATENT
from ..functional import LatentStatistics, snake

STRIDES = (2, 4, 4, 5, 5)
_ENCODER_DILATIONS = (1, 3, 9)

# The decoder's.
RATES = (5, 5, 2, 2, 2, 2, 2)
UPSAMPLE_KERNELS = (9, 9, 4, 4, 4, 4, 4)
RESIDUAL_KERNELS = (3, 7, 11)
DILATIONS = (1, 3, 5)
FILTER_TAPS = 12
_EDGE = FILTER_TAPS // 2 - 1

_WINDOW = 160  # the most new latents in a window, so that memory does not grow with the clip
REACH = 36  # latents to either side that a sample depends on, rounded up


class _Snake(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.empty(1, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        alpha = self.alpha.to(x)
        return snake(x, alpha, alpha)


class _Stack(nn.Module):
    """A sequence of layers, optionally residual, nested under `block` as the weight files name them."""

    def __init__(self, *layers: nn.Module, residual: bool = False) -> None:
        super().__init__()
        self.block, self.residual = nn.Sequential(*layers), residual

    def forward(self, x: Tensor) -> Tensor:
        return x + self.block(x) if self.residual else self.block(x)


def audio_encoder(first_width: int, out_width: int) -> nn.Module:
    def unit(width: int, dilation: int) -> nn.Module:
        spread = nn.Conv1d(width, width, 7, dilation=dilation, padding=3 * dilation)
        return _Stack(_Snake(width), spread, _Snake(width), nn.Conv1d(width, width, 1), residual=True)

    def stage(width: int, stride: int) -> nn.Module:
        shorten = nn.Conv1d(width, 2 * width, 2 * stride, stride=stride, padding=math.ceil(stride / 2))
        return _Stack(*(unit(width, dilation) for dilation in _ENCODER_DILATIONS), _Snake(width), shorten)

    last_width = first_width << len(STRIDES)
    return _Stack(
        nn.Conv1d(1, first_width, 7, padding=3),
        *(stage(first_width << index, stride) for index, stride in enumerate(STRIDES)),
        _Snake(last_width),
        nn.Conv1d(last_width, out_width, 3, padding=1),
    )


class _PooledAttention(nn.Module):
    zero_k_bias: Tensor

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.q_bias = nn.Parameter(torch.empty(width))
        self.register_buffer("zero_k_bias", torch.empty(width))
        self.v_bias = nn.Parameter(torch.empty(width))
        self.proj = nn.Linear(AUDIO_CHANNELS, AUDIO_CHANNELS)

    def forward(self, x: Tensor) -> Tensor:
        bias = torch.cat([part.to(x) for part in (self.q_bias, self.zero_k_bias, self.v_bias)])
        query, key, value = (self.qkv(x) + bias).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        averaged = F.scaled_dot_product_attention(query, key, value, is_causal=True).mean(dim=1)
        return self.proj(F.adaptive_avg_pool1d(averaged, AUDIO_CHANNELS))


class _GatedMlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(AUDIO_CHANNELS)
        self.w0 = nn.Linear(AUDIO_CHANNELS, 2 * AUDIO_CHANNELS)
        self.w1 = nn.Linear(AUDIO_CHANNELS, 2 * AUDIO_CHANNELS)
        self.w2 = nn.Linear(2 * AUDIO_CHANNELS, AUDIO_CHANNELS)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        return self.w2(self.w1(normed) * F.gelu(self.w0(normed), approximate="tanh"))


class Bottleneck(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = _PooledAttention(width, heads)
        self.norm3 = nn.LayerNorm(width)
        self.proj = nn.Linear(width, AUDIO_CHANNELS)
        self.norm2 = nn.LayerNorm(AUDIO_CHANNELS)
        self.mlp = _GatedMlp()

    def forward(self, features: Tensor) -> Tensor:
        x = features.mT
        narrow = self.attn(self.norm1(x)) + self.proj(self.norm3(x))
        return (narrow + self.mlp(self.norm2(narrow))).mT


class _Filter(nn.Module):
    filter: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("filter", torch.empty(1, 1, FILTER_TAPS))

    def taps(self, x: Tensor) -> Tensor:
        return self.filter.to(x).expand(x.shape[1], 1, FILTER_TAPS)


class _Double(_Filter):
    def forward(self, x: Tensor) -> Tensor:
        padded = F.pad(x, (_EDGE, _EDGE), mode="replicate")
        return F.conv_transpose1d(padded, 2 * self.taps(x), stride=2, padding=3 * _EDGE, groups=x.shape[1])


class _Halve(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lowpass = _Filter()

    def forward(self, x: Tensor) -> Tensor:
        padded = F.pad(x, (_EDGE, _EDGE + 1), mode="replicate")
        return F.conv1d(padded, self.lowpass.taps(x), stride=2, groups=x.shape[1])


class _LogSnake(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.empty(width))
        self.beta = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return snake(x, self.alpha.to(x).exp()[:, None], self.beta.to(x).exp()[:, None])


def _activation(width: int) -> nn.Module:
    """Builds the Snake activation, run at twice the sample rate so that its harmonics do not alias."""
    return nn.Sequential(OrderedDict(upsample=_Double(), act=_LogSnake(width), downsample=_Halve()))


class _DilatedConvolutions(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()

        def conv(dilation: int) -> nn.Module:
            return nn.Conv1d(width, width, kernel, dilation=dilation, padding=dilation * (kernel // 2))

        self.convs1 = nn.ModuleList(conv(dilation) for dilation in DILATIONS)
        self.convs2 = nn.ModuleList(conv(1) for _ in DILATIONS)
        self.activations = nn.ModuleList(_activation(width) for _ in range(2 * len(DILATIONS)))

    def forward(self, x: Tensor) -> Tensor:
        for index in range(len(DILATIONS)):
            spread = self.convs1[index](self.activations[2 * index](x))
            x = x + self.convs2[index](self.activations[2 * index + 1](spread))
        if x.is_cpu:  # else the holes that these tensors leave in the heap add up, to twice the real peak
            trim_heap()
        return x


class AudioDecoder(nn.Module):
    def __init__(self, in_width: int, width: int) -> None:
        super().__init__()
        self.conv_pre = nn.Conv1d(in_width, width, 7, padding=3)
        self.ups, self.resblocks = nn.ModuleList(), nn.ModuleList()
        for rate, kernel in zip(RATES, UPSAMPLE_KERNELS, strict=True):
            lengthen = nn.ConvTranspose1d(width, width // 2, kernel, rate, padding=(kernel - rate) // 2)
            width //= 2
            self.ups.append(nn.Sequential(lengthen))
            self.resblocks.extend(_DilatedConvolutions(width, size) for size in RESIDUAL_KERNELS)
        self.activation_post = _activation(width)
        self.conv_post = nn.Conv1d(width, 1, 7, padding=3, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv_pre(x)
        branches = len(RESIDUAL_KERNELS)
        for stage, lengthen in enumerate(self.ups):
            x = lengthen(x)
            first, *others = self.resblocks[stage * branches : (stage + 1) * branches]
            x = sum((branch(x) for branch in others), start=first(x)) / branches
        return self.conv_post(self.activation_post(x)).clamp(-1, 1)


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
        inner = max(1, length - 2 * REACH)
        step = math.ceil(inner / math.ceil(inner / _WINDOW))
        size = min(length, step + 2 * REACH)
        sound = latent.new_empty(length * SAMPLES_PER_LATENT)
        for start in range(0, inner, step):
            first = min(start, length - size)
            decoded = self.decoder(self.dec_in_proj(latent[..., first : first + size]))[0, 0]
            # Its end lacks context too, unless it is the clip's: the next window writes over that.
            kept = (start + REACH if start else 0) * SAMPLES_PER_LATENT
            sound[kept : (first + size) * SAMPLES_PER_LATENT] = decoded[kept - first * SAMPLES_PER_LATENT :]
        return sound
