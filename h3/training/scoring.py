"""Scoring finished rollouts: their picture and sound are decoded, and given to each reward."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch

from ..base.errors import H3Error
from ..diffusion.latents import Latents
from ..media.film import Film, Segment
from ..pipeline.context import Context
from ..pipeline.decoding import film_frames, film_sound, to_levels
from ..pipeline.vaes import sound_decoder, window_decoder
from ..weights.parts import AudioVaePart, VideoVaePart
from .iteration import Score
from .reward_opening import open_reward
from .rewards import DecodedClip, RewardChoice
from .rollouts import Rollout
from .rows import Row


class Scorer:
    """Decodes and scores rollouts. Reward models stay loaded; the VAEs leave, to make room for replays."""

    def __init__(
        self,
        context: Context,
        vaes: tuple[VideoVaePart, AudioVaePart],
        choices: Sequence[RewardChoice],
        rows: Sequence[Row],
        keep: Callable[[DecodedClip], None] = lambda clip: None,
    ) -> None:
        self._context, self._vaes, self._rows, self._keep = context, vaes, rows, keep
        self._rewards = {choice: open_reward(choice, context) for choice in choices}

    def __call__(self, rollouts: Sequence[Rollout]) -> list[Score]:
        scores = []
        finished = ((self._rows[rollout.draw.row], rollout.latents) for rollout in rollouts)
        for clip in decode_clips(self._context, self._vaes, finished):
            self._keep(clip)
            scores.append(self.score(clip))
        return scores

    @torch.no_grad()
    def score(self, clip: DecodedClip) -> Score:
        parts = {choice.name: float(reward(clip)) for choice, reward in self._rewards.items()}
        for name, value in parts.items():
            if not math.isfinite(value):
                raise H3Error(
                    f"The reward {name} gave {value} for a clip of {clip.prompt[:60]!r}, so training stopped "
                    "before learning from it. Mend the reward, or leave it out."
                )
        return Score(sum(choice.weight * parts[choice.name] for choice in self._rewards), parts)


@torch.no_grad()
def decode_clips(
    context: Context, vaes: tuple[VideoVaePart, AudioVaePart], finished: Iterable[tuple[Row, Latents]]
) -> Iterator[DecodedClip]:
    video_vae, audio_vae = vaes
    pictures, sounds = window_decoder(context, video_vae), sound_decoder(context, audio_vae)
    for row, latents in finished:
        film = Film((Segment(latents),))
        sound = film_sound(sounds, film, context.note)
        frames = np.empty((film.frames, film.canvas.height, film.canvas.width, 3), np.uint8)
        for index, frame in enumerate(film_frames(pictures, film, note=context.note)):
            frames[index] = to_levels(frame).numpy()
        yield DecodedClip(row.prompt, row.fields, frames, sound.numpy(), latents)
