"""Runs our video VAE's decoder, and runs it again in float32 wherever float16 overflows."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from ...base.reporting import Note
from ...models.runtime import Attend, torch_attention
from ...models.vae.video import VideoVae
from ...models.vae.video_decoder import VideoDecoderConfig
from ...models.working_memory import latent_decode_bytes
from .decoding import ClipDecoder, DecodeFrames

_OVERFLOWED = (
    "The video VAE overflowed in float16, so some frames are decoded again in float32, which is slower."
)


@dataclass
class Decoder:
    """A video decoder for the command line, a rank or ComfyUI, which differ in how they ready the network."""

    config: VideoDecoderConfig
    device: torch.device
    dtype: torch.dtype  # of its weights
    ready: Callable[[int], AbstractContextManager[VideoVae]]  # on the device, with room for so many bytes
    attention: Callable[[], Attend]
    note: Note
    _has_told: bool = False

    def frames(self) -> DecodeFrames:
        if self.config.is_image:
            return ClipDecoder(lambda latent: iter([self.still(latent)[None]]))
        return ClipDecoder(self._groups) if self.config.is_sol else self._window

    def still(self, latent: Tensor) -> Tensor:
        return self._in_range(latent, lambda vae, dtype: vae.decode_still(latent.to(self.device), dtype))

    def _window(self, latent: Tensor) -> Tensor:
        return self._in_range(
            latent, lambda vae, dtype: vae.decode_window(latent.to(self.device), self._attend(dtype), dtype)
        )

    def _in_range(self, latent: Tensor, decode: Callable[[VideoVae, torch.dtype], Tensor]) -> Tensor:
        with self._ready_for(latent, self.dtype) as vae:
            pixels = decode(vae, self.dtype)
        if not self._overflowed(latent, pixels):
            return pixels
        del pixels
        with self._ready_for(latent, torch.float32) as vae:
            return decode(vae, torch.float32)

    def _groups(self, latent: Tensor) -> Iterator[Tensor]:
        done = 0
        with closing(self._groups_in(latent, self.dtype)) as groups:
            for pixels in groups:
                if self._overflowed(latent, pixels):
                    break
                yield pixels
                done += 1
            else:
                return
        del pixels
        yield from islice(self._groups_in(latent, torch.float32), done, None)

    def _groups_in(self, latent: Tensor, dtype: torch.dtype) -> Generator[Tensor, None, None]:
        with self._ready_for(latent, dtype) as vae:
            groups = vae.decode_groups(latent.to(self.device), self._attend(dtype), dtype)
        while True:
            # Not across a yield, where the caller's code runs, and may move the network off the device.
            with self._ready_for(latent, dtype):
                pixels = next(groups, None)
            if pixels is None:
                return
            yield pixels

    def _ready_for(self, latent: Tensor, dtype: torch.dtype) -> AbstractContextManager[VideoVae]:
        return self.ready(latent_decode_bytes(self.config, latent.shape, dtype, self.dtype))

    def _attend(self, dtype: torch.dtype) -> Attend:
        return self.attention() if dtype == self.dtype else torch_attention

    def _overflowed(self, latent: Tensor, pixels: Tensor) -> bool:
        """Says whether float32 could mend these pixels, and tells the user the first time."""
        # A sum shows any NaN or infinity, and takes no memory.
        if self.dtype != torch.float16 or math.isfinite(pixels.sum()) or not latent.isfinite().all():
            return False
        if not self._has_told:
            self._has_told = True
            self.note(_OVERFLOWED)
        return True
