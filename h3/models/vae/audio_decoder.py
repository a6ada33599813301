"""The audio VAE's decoder: a BigVGAN vocoder."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...base.memory import trim_heap
from ..functional import snake

RATES = (5, 5, 2, 2, 2, 2, 2)
UPSAMPLE_KERNELS = (9, 9, 4, 4, 4, 4, 4)
RESIDUAL_KERNELS = (3, 7, 11)
DILATIONS = (1, 3, 5)
FILTER_TAPS = 12
_EDGE = FILTER_TAPS // 2 - 1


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
