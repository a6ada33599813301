"""taeh3, a tiny CNN that decodes H3's video latents roughly, for previews.

Two networks are published under that name: madebyollin's, whose blocks also see the frame before, and Kijai's,
which takes each latent alone. Both are a numbered stack of layers, so the tensors' names give the network.
"""

from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

_LIMIT = 3  # latents are squeezed softly into ± this
_PREFIXES = "decoder.", "taesd_decoder."
_PARTS = "weight", "bias", "conv.weight", "skip.weight"
_BLOCK_PARTS = tuple(f"conv.{index}.{part}" for index in (0, 2, 4) for part in ("weight", "bias"))


class TinyDecoder:
    """A tiny decoder on a device. It raises `ValueError` for the tensors of any other network."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._layers: dict[int, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            if "encoder." in name:
                continue
            for prefix in _PREFIXES:
                name = name.removeprefix(prefix)
            number, _, part = name.partition(".")
            if not number.isdecimal() or int(number) > 2 * len(tensors) or part not in _PARTS + _BLOCK_PARTS:
                raise ValueError(f"{name} is not a tensor of a tiny decoder")
            self._layers.setdefault(int(number), {})[part] = tensor.to(device, dtype)
        self._last = max(self._layers)
        self._is_temporal = any("conv.weight" in layer for layer in self._layers.values())

    def frames(self, video: Tensor) -> Iterator[Tensor]:
        """Yields the last frame of each latent of [1, 24, time, h, w], as [3, 16h, 16w] in about 0 to 1."""
        before: dict[int, Tensor] = {}  # each block's last input
        for latent in video[0].transpose(0, 1):
            x = _LIMIT * torch.tanh(latent[None].to(self._device, self._dtype) / _LIMIT)
            for number in range(1, self._last + 1):
                x = self._layer(number, x, before)
            yield F.pixel_shuffle(x[-1], round((x.shape[1] / 3) ** 0.5))

    def _layer(self, number: int, x: Tensor, before: dict[int, Tensor]) -> Tensor:
        """Runs one layer on [frames, channels, height, width]."""
        layer = self._layers.get(number)
        if layer is None:  # it has no weights
            is_activation = number == 2 or (self._is_temporal and number == self._last - 1)
            return F.relu(x) if is_activation else F.interpolate(x, scale_factor=2)
        if "weight" in layer:
            return _convolve(x, layer, "")
        if "conv.weight" in layer:  # makes one frame or two of each
            return _convolve(x, layer, "conv.").view(-1, *x.shape[1:])
        seen = x
        if self._is_temporal:
            earlier = torch.cat([before.get(number, torch.zeros_like(x[:1])), x[:-1]])
            seen, before[number] = torch.cat([x, earlier], dim=1), x[-1:]
        update = F.relu(_convolve(seen, layer, "conv.0."))
        update = _convolve(F.relu(_convolve(update, layer, "conv.2.")), layer, "conv.4.")
        return F.relu(update + (_convolve(x, layer, "skip.") if "skip.weight" in layer else x))


def _convolve(x: Tensor, layer: Mapping[str, Tensor], name: str) -> Tensor:
    return F.conv2d(x, layer[f"{name}weight"], layer.get(f"{name}bias"), padding="same")
