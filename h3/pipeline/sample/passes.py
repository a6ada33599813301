"""The sampling runs of one render: one for each clip that it makes, or for each window of an edit."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...base.progress import Note
from ...diffusion.geometry import (
    FPS,
    PATCH,
    SOUND_LATENT_RATE,
    STILL_FRAMES,
    grid_floor,
    latent_at,
    sound_latent_at,
)
from ...diffusion.latents import NO_MASKS, Condition, Latents, Masks
from ...diffusion.sampler_settings import SamplerSettings
from ...diffusion.schedule import MAX_SEED
from ...media.film import EDIT, SKIPPED, SOURCE, Film
from ...models.dit.network import Text
from ...request.edit import EditPlan, loop_frames
from ...request.shot import Shot
from ..encode.media import ending_of, leading_in
from ..placements.timeline import Timeline
from .denoiser import Job


class Passes(ABC):
    """The sampling jobs of a render, in turn. Hand each result to `finish` first: the next may start on it.

    A job is all that decides its result, so the denoiser finds finished ones again in the store.
    """

    def __init__(self, count: int, sampler: SamplerSettings) -> None:
        self.count, self.done, self._sampler = count, 0, sampler

    @property
    def is_last(self) -> bool:
        return self.done + 1 >= self.count

    @abstractmethod
    def __iter__(self) -> Iterator[Job]: ...

    @abstractmethod
    def finish(self, latents: Latents) -> None: ...

    @abstractmethod
    def film(self, settings: dict[str, Any]) -> Film:
        """Returns the film that the finished passes made, with a record of the settings."""

    def _sampler_of(self, number: int) -> SamplerSettings:
        """Returns a pass's sampler settings, with its own seed: the same noise would make passes repeat."""
        return replace(self._sampler, seed=(self._sampler.seed + number) % (MAX_SEED + 1))


@dataclass(frozen=True, eq=False)
class Take:
    """A clip that is to be sampled, from the latents that its film has for it."""

    index: int
    prompt: str | None
    text: Text
    conditions: Sequence[Condition]
    masks: Masks = NO_MASKS
    awaits_ending: bool = False  # it goes on from a clip of the same render, which guides it once it is made


def passes_for(
    shot: Shot, film: Film, sampler: SamplerSettings, text: Text, conditions: list[Condition], log: Note
) -> Passes:
    """Returns the sampling passes for one shot, from the film and conditions that `encode_shot` gave."""
    if shot.edit is not None:
        return EditPasses(film, shot.edit, Job(sampler, text, conditions, film.latents), log)
    index, masks = (shot.redo.index, _held_ends(shot)) if shot.redo else (len(film.segments) - 1, film.masks)
    return ClipPasses(film, [Take(index, None, text, conditions, masks)], sampler, log)


class ClipPasses(Passes):
    def __init__(self, film: Film, takes: Sequence[Take], sampler: SamplerSettings, log: Note) -> None:
        super().__init__(len(takes), sampler)
        self._film, self._takes, self._log = film, takes, log
        self._made: dict[int, Latents] = {}

    def __iter__(self) -> Iterator[Job]:
        film = self._film
        for number, take in enumerate(self._takes):
            if self.count > 1:
                self._log(f"Clip {take.index + 1} of {len(film.segments)}.")
            segment, conditions = film.segments[take.index], list(take.conditions)
            given = segment.latents
            if take.awaits_ending:
                conditions.insert(0, ending := ending_of(self._made[take.index - 1], segment.overlap))
                given = leading_in(given, ending, film.soundtrack, film.starts[take.index])
            yield Job(self._sampler_of(number), take.text, conditions, given, take.masks)

    def finish(self, latents: Latents) -> None:
        self._made[self._takes[self.done].index] = latents
        self.done += 1

    def film(self, settings: dict[str, Any]) -> Film:
        film = self._film
        for number, take in enumerate(self._takes):
            prompt = {} if take.prompt is None else {"prompt": take.prompt}
            own = prompt | settings | prompt | {"seed": self._sampler_of(number).seed}
            film = film.with_clip(take.index, self._made[take.index], own)
        return film


class EditPasses(Passes):
    def __init__(self, film: Film, edit: EditPlan, job: Job, log: Note) -> None:
        super().__init__(len(edit.sampled), job.sampler)
        self._film, self._edit, self._job, self._log, self._masks = film, edit, job, log, NO_MASKS
        # A film that was encoded from a video is just the edit's stretch.
        self._part = range(len(film.segments)) if edit.scene is None else edit.scene.segments
        scene = Film(film.segments[self._part.start : self._part.stop], loops=film.loops)
        self._timeline = Timeline(scene, 0 if edit.scene is None else edit.first - edit.scene.zero)

    def __iter__(self) -> Iterator[Job]:
        edit = self._edit
        for number in edit.sampled:
            if self.count > 1:
                self._log(f"Window {self.done + 1} of {self.count}.")
            self._masks, first = _masks(edit, number), edit.first + edit.windows[number]
            conditions = [seen for each in self._job.conditions if (seen := _seen_from(each, edit, first))]
            given = self._timeline.take(edit.windows[number], edit.shape)
            yield Job(self._sampler_of(number), self._job.text, conditions, given, self._masks)

    def finish(self, latents: Latents) -> None:
        self._timeline.put(self._edit.windows[self._edit.sampled[self.done]], latents, self._masks)
        self.done += 1

    def film(self, settings: dict[str, Any]) -> Film:
        film, edit, part = self._film, self._edit, self._part
        segments = (*film.segments[: part.start], *self._timeline.film.segments, *film.segments[part.stop :])
        record = edit.request.to_json() | ({SOURCE: film.settings} if film.settings else {})
        if edit.scene is None and len(edit.encoded) < len(edit.windows):
            record[SKIPPED] = len(edit.windows) - len(edit.encoded)
        return replace(film, segments=segments, settings=settings | {EDIT: record})


def _held_ends(shot: Shot) -> Masks:
    """Returns the masks by which a redone clip keeps what it shares with its neighbours, and any soundtrack."""
    assert shot.redo is not None
    (head, tail), shape = shot.redo.held, shot.shape
    video, audio = (torch.zeros(1, 1, *size[2:]) for size in (shape.video_latent, shape.audio_latent))
    video[:, :, latent_at(head) : latent_at(shape.frames - tail) if tail else None] = 1
    if shot.soundtrack is None:
        audio[..., sound_latent_at(head) : audio.shape[-1] - sound_latent_at(tail)] = 1
    return Masks(video, audio).widened()


def _masks(edit: EditPlan, number: int) -> Masks:
    rows, sounds = edit.made_in(number)
    sounds[edit.shared(number)[1] :] |= edit.frees_sound
    cells = (torch.from_numpy(rows) / 255).repeat_interleave(PATCH, -2).repeat_interleave(PATCH, -1)
    return Masks(cells[None, None], torch.from_numpy(sounds).float().expand(1, 1, 2, -1)).widened()


def _seen_from(condition: Condition, edit: EditPlan, first: int) -> Condition | None:
    """Moves and cuts a guide to the edit's window from source frame `first`, or None if it starts outside."""
    if condition.frame is None:
        return condition
    frame, video, audio = condition.frame - first, condition.video, condition.audio
    if edit.request.loop:
        frame %= loop_frames(edit.source)
    if not 0 <= frame < edit.shape.frames:
        return None
    pictures = edit.shape.frames - frame
    sounds = math.floor(edit.shape.audio_latent[-1] - frame * SOUND_LATENT_RATE / FPS)
    if video is not None:
        video = video[:, :, : latent_at(grid_floor(pictures)) if pictures >= STILL_FRAMES else 1]
    audio = None if audio is None or sounds < 1 else audio[..., :sounds]
    return None if video is None and audio is None else Condition(video, audio, frame)
