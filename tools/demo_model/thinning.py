"""Runs the demo's DiT on a random part of a long clip's rows, which teaches nearly as much as all of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from comfyui_h3.h3.diffusion.latents import Condition, Latents, Masks
from comfyui_h3.h3.diffusion.packing import (
    Packed,
    Span,
    audio_from_rows,
    audio_rows,
    pack,
    video_from_rows,
    video_rows,
)
from comfyui_h3.h3.diffusion.schedule import Sigmas
from comfyui_h3.h3.models.dit.network import DiT, Text
from comfyui_h3.h3.models.runtime import Runtime

_SOUND_PER_PICTURE = 3  # latents of each that are kept


class Thinned:
    """A velocity function that runs the DiT on a random subset of a clip, to make training cheaper.

    It runs at most `latents` of the picture's latent frames. The rest get their true velocity.
    """

    def __init__(self, dit: DiT, clean: Latents, generator: np.random.Generator, latents: int) -> None:
        def some(length: int, most: int) -> Tensor:
            return torch.from_numpy(generator.permutation(length) < most)

        self._dit, self._clean = dit, clean
        frames, moments = clean.video.shape[2], clean.audio.shape[-1]
        self._video = some(frames, latents).repeat_interleave(len(video_rows(clean.video)) // frames)
        self._audio = some(moments, _SOUND_PER_PICTURE * latents if latents < frames else moments).repeat(2)
        self.shares = float(self._video.float().mean()), float(self._audio.float().mean())
        self.streams: list[Tensor] = []  # the clip's own rows after each block
        self.positions = torch.empty(0, 3)  # theirs, with time counted from the clip's start

    def __call__(
        self, noisy: Latents, sigmas: Sigmas, text: Text, conditions: Sequence[Condition], masks: Masks
    ) -> Latents:
        packed = self._thinned(pack(text.tags, conditions, noisy, masks))
        start = packed.audio[-1].start
        self.positions = packed.positions[start:] - torch.tensor([len(text.tags), 0, 0])

        def watched(blocks: Iterable[nn.Module]) -> Iterator[nn.Module]:
            for block in blocks:
                with block.register_forward_hook(lambda _, __, rows: self.streams.append(rows[0][start:])):
                    yield block

        runtime = Runtime(fuse=False, blocks=watched)
        refined = self._dit.refine_text(text.states, runtime)
        picture, sound = self._dit.velocity_rows(refined, packed, sigmas, runtime)
        true = Latents(*((x - y) / sigma for x, y, sigma in zip(self._clean, noisy, sigmas, strict=True)))
        return Latents(
            video_from_rows(video_rows(true.video).index_put((self._video,), picture), true.video.shape),
            audio_from_rows(audio_rows(true.audio).index_put((self._audio,), sound)),
        )

    def _thinned(self, whole: Packed) -> Packed:
        (*pictures, picture), (*sounds, sound) = whole.video, whole.audio
        kept = torch.cat([torch.ones(sound.start, dtype=torch.bool), self._audio, self._video])
        sound = Span(sound.start, sound.values[self._audio])
        return replace(
            whole,
            positions=whole.positions[kept],
            roles=whole.roles[kept],
            video=[*pictures, Span(sound.rows.stop, picture.values[self._video])],
            audio=[*sounds, sound],
        )
