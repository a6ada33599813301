"""The sampling runs of one render: one for a new clip, and one for each window of an edit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ..base.progress import Note
from ..diffusion.geometry import FPS, PATCH, SOUND_LATENT_RATE, frames_in, latent_at, sound_latent_at
from ..diffusion.latents import Condition, Latents
from ..diffusion.masks import Masks
from ..diffusion.schedule import MAX_SEED
from ..media.film import Film
from ..request.edit import Edit, hidden_frames, loop_frames
from .denoiser import Job
from .timeline import Timeline


class Passes:
    """Gives each job in turn. Hand its result to `finish` before the next, which starts on that result.

    A window's job is all that decides it, so the denoiser finds it again in the store, and an edit resumes.
    """

    def __init__(self, film: Film, edit: Edit | None, job: Job, log: Note) -> None:
        self._timeline, self._edit, self._job, self._log = Timeline(film, _origin(edit)), edit, job, log
        self._windows = [] if edit is None else [n for n in range(len(edit.windows)) if _has_work(edit, n)]
        self._done, self._masks, self._latents = 0, job.masks, film.latents

    @property
    def is_last(self) -> bool:
        return self._done + 1 >= len(self._windows)

    def __iter__(self) -> Iterator[Job]:
        if (edit := self._edit) is None:
            yield self._job
            return
        for number in self._windows:
            if len(self._windows) > 1:
                self._log(f"Window {self._done + 1} of {len(self._windows)}.")
            self._masks, first = _masks(edit, number), edit.first + edit.windows[number]
            # The same noise in every window would make them repeat each other.
            sampler = replace(self._job.sampler, seed=(self._job.sampler.seed + number) % (MAX_SEED + 1))
            conditions = [seen for each in self._job.conditions if (seen := _seen_from(each, edit, first))]
            given = self._timeline.take(edit.windows[number], edit.shape)
            yield Job(sampler, self._job.text, conditions, given, self._masks)

    def finish(self, latents: Latents) -> None:
        if self._edit is None:
            self._latents = latents
        else:
            self._timeline.put(self._edit.windows[self._windows[self._done]], latents, self._masks)
        self._done += 1

    def film(self, settings: dict[str, Any]) -> Film:
        film = self._timeline.film
        if self._edit is None:
            return film.with_latents(self._latents, settings)
        before = {"source": film.settings} if film.settings else {}
        return replace(film, settings=settings | {"edit": self._edit.request.to_json() | before})


def _origin(edit: Edit | None) -> int:
    """Where the edit's stretch starts in the film. One that was encoded from a video is just that stretch."""
    return 0 if edit is None or edit.source.film is None else edit.first + hidden_frames(edit.source)


def _masks(edit: Edit, number: int) -> Masks:
    """What the edit makes in this window, less what the window before has made."""
    start, (*_, latents, _, _), sounds = (
        edit.windows[number],
        edit.shape.video_latent,
        edit.shape.audio_latent[-1],
    )
    video = torch.from_numpy(edit.rows[latent_at(start) :][:latents]) / 255
    audio = torch.from_numpy(edit.sound_mask[sound_latent_at(start) :][:sounds] | edit.frees_sound).float()
    if number:
        before = edit.windows[number - 1]
        video[: latent_at(before) + latents - latent_at(start)] = 0
        audio[: sound_latent_at(before) + sounds - sound_latent_at(start)] = 0
    cells = video.repeat_interleave(PATCH, -2).repeat_interleave(PATCH, -1)
    return Masks(cells[None, None], audio.expand(1, 1, 2, -1)).widened()


def _has_work(edit: Edit, number: int) -> bool:
    video, audio = (mask is None or bool(mask.any()) for mask in _masks(edit, number))
    return video or (audio and not edit.frees_sound)


def _seen_from(condition: Condition, edit: Edit, first: int) -> Condition | None:
    """A guide at a frame of the source, as the window from frame `first` has it. None if it lies outside."""
    if condition.frame is None:
        return condition
    frame = condition.frame - first
    if edit.request.loop:
        frame %= loop_frames(edit.source)
    pictures = 1 if condition.video is None else frames_in(condition.video.shape[2])
    sounds = 0 if condition.audio is None else condition.audio.shape[-1]
    fits = (
        frame + pictures <= edit.shape.frames
        and frame * SOUND_LATENT_RATE / FPS + sounds <= edit.shape.audio_latent[-1]
    )
    return replace(condition, frame=frame) if frame >= 0 and fits else None
