"""Opening the rewards that the user named, and scoring the decoded rollouts with them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import torch

from ...base.files import user_path
from ...base.reporting import H3Error
from ...diffusion.latents import Latents
from ...media.film import Film, Segment
from ...pipeline.context import Context
from ...pipeline.deliver.decoding import film_frames, film_sound, to_levels
from ...pipeline.vaes import frame_decoder, sound_decoder
from ...weights.parts import AudioVaePart, VideoVaePart
from ..data.prompts import Row
from . import built_in
from .iteration import Rollout, Score
from .rewards import ENTRY_POINTS, HUB, MEASURES, MODELS, DecodedClip, RewardChoice

_HUB_FILES = ["*.json", "*.txt", "*.safetensors"]  # no code, and no pickle

# Higher is better.
Reward = Callable[[DecodedClip], float]
# What an entry point names. It gets the folder that the user gave, if any.
MakeReward = Callable[[Path | None, Context], Reward]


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
        finished = ((self._rows[rollout.plan.row], rollout.latents) for rollout in rollouts)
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
    pictures, sounds = frame_decoder(context, video_vae), sound_decoder(context, audio_vae)
    for row, latents in finished:
        film = Film((Segment(latents),))
        sound = film_sound(sounds, film, context.note)
        frames = np.empty((film.frames, film.canvas.height, film.canvas.width, 3), np.uint8)
        for index, frame in enumerate(film_frames(pictures, film, note=context.note)):
            frames[index] = to_levels(frame).numpy()
        yield DecodedClip(row.prompt, row.fields, frames, sound.numpy(), latents)


def open_reward(choice: RewardChoice, context: Context) -> Reward:
    if choice.name in MEASURES:
        return getattr(built_in, choice.name)
    if choice.name in MODELS:
        match = built_in.SoundMatch if choice.name == "clap" else built_in.PictureMatch
        # A wrong name on the hub could be a model of a hundred gigabytes.
        match.check_family(_folder(choice, ["config.json"]))
        return match(_folder(choice, _HUB_FILES), context)
    try:
        make: MakeReward = entry_points(group=ENTRY_POINTS)[choice.name].load()
    except (ImportError, AttributeError) as error:
        raise H3Error(f"The reward {choice.name} cannot be loaded ({error}). Reinstall its package.") from None
    return make(_folder(choice, _HUB_FILES) if choice.source else None, context)


def _folder(choice: RewardChoice, hub_files: list[str]) -> Path:
    if choice.source.startswith(HUB):
        from huggingface_hub import snapshot_download

        try:
            return Path(snapshot_download(choice.source.removeprefix(HUB), allow_patterns=hub_files))
        except Exception as error:  # its HTTP client, and so its exceptions, change between versions
            cause = str(error).strip().partition("\n")[0]
            raise H3Error(
                f"Cannot download {choice.source} ({cause}). Check the name, or give a folder."
            ) from None
    return local_folder(choice)


def local_folder(choice: RewardChoice) -> Path:
    """Returns the folder of a reward's model that is not on the hub, and refuses a missing one."""
    folder = user_path(choice.source)
    if not folder.is_dir():
        raise H3Error(
            f"The reward {choice.name} names {folder}, which is not a folder. To download a model, "
            f"write {choice.name}={HUB}OWNER/NAME."
        )
    return folder
