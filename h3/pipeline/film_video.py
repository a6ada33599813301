"""A film as an MP4, with its health measured on the way."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..base.memory import releasing_memory
from ..base.progress import Note, Progress, no_notes
from ..diffusion.geometry import FPS, samples_in
from ..media.film import Film
from ..media.footage_mp4 import write_footage
from .decoding import DecodeWindow, film_frames, film_levels, to_levels
from .health.meter import HealthMeter
from .health.report import HealthReport
from .outputs import VIDEO_WRITERS


def write_video(
    file: BinaryIO,
    film: Film,
    decode: DecodeWindow,
    sound: Tensor,
    *,
    crf: int,
    settings: Mapping[str, Any],
    progress: Progress,
    note: Note,
    suffix: str = ".mp4",
) -> HealthReport:
    # What the sound took grows with the clip, and the allocator would keep it under the pictures' peak.
    with releasing_memory("The sound", torch.device("cpu"), no_notes):
        meter = _meter(film, sound)
    if film.footage is not None:

        def frames_from(first: int) -> Iterator[NDArray[np.uint8]]:
            return meter.watch(film_levels(decode, film, note, first))

        write_footage(
            file,
            film.footage,
            frames_from,
            film.frames,
            sound.numpy(),
            crf=crf,
            settings=settings,
            progress=progress,
            note=note,
        )
        return meter.report()
    levels = (to_levels(frame).numpy() for frame in film_frames(decode, film, progress=progress, note=note))
    VIDEO_WRITERS[suffix](file, film.canvas, meter.watch(levels), sound.numpy(), crf, settings, film.loops)
    return meter.report()


def film_health(
    film: Film, decode: DecodeWindow, sound: Tensor, note: Note, stop_if_cancelled: Callable[[], None]
) -> HealthReport:
    """What `write_video` reports, without writing."""
    meter = _meter(film, sound)

    def frames_from(first: int) -> Iterator[NDArray[np.uint8]]:
        return meter.watch(film_levels(decode, film, note, first))

    for _ in frames_from(0) if film.footage is None else film.footage.layers(frames_from, film.frames):
        stop_if_cancelled()
    return meter.report()


def _meter(film: Film, sound: Tensor) -> HealthMeter:
    """A meter that has heard the sound. Over the user's own video, it measures only what the model made."""
    footage = film.footage
    if footage is not None and footage.extends:
        own = round((footage.seconds - footage.origin) * FPS)
        new = tuple(segment for start, segment in zip(film.starts, film.segments, strict=True) if start >= own)
        film, sound = replace(film, segments=new, soundtrack=None), sound[:, samples_in(own) :]
    meter = HealthMeter(film)
    if footage is None or footage.sounds:
        meter.add_sound(sound.numpy())
    return meter
