"""The audio VAE's encoder: a strided CNN, then causal attention down to the latent's width."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...diffusion.geometry import AUDIO_CHANNELS
from ..functional import snake

STRIDES = (2, 4, 4, 5, 5)
_DILATIONS = (1, 3, 9)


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
        return _Stack(*(unit(width, dilation) for dilation in _DILATIONS), _Snake(width), shorten)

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
