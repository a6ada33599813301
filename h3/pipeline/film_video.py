"""A film as an MP4, with its health measured on the way."""

from collections.abc import Mapping
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ..base.memory import releasing_memory
from ..base.progress import Note, Progress, no_notes
from ..media.film import Film
from .decoding import DecodeWindow, film_frames, to_levels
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
    meter = HealthMeter(film)
    # What the sound took grows with the clip, and the allocator would keep it under the pictures' peak.
    with releasing_memory("The sound", torch.device("cpu"), no_notes):
        meter.add_sound(sound.numpy())
    levels = (to_levels(frame).numpy() for frame in film_frames(decode, film, progress=progress, note=note))
    VIDEO_WRITERS[suffix](file, film.canvas, meter.watch(levels), sound.numpy(), crf, settings)
    return meter.report()
