"""`Clip`: what the Python API gives back. It holds latents, and decodes them on demand."""

import copy
import os
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base.arguments import whole
from ..base.errors import H3Error
from ..base.files import AnyPath, check_writable, user_path
from ..base.progress import Reporter
from ..diffusion.geometry import FPS, SAMPLE_RATE, STILL_FRAMES
from ..diffusion.latents import Latents
from ..media.film import Film
from ..media.in_memory import MediaInput, to_media
from ..media.mp4 import DEFAULT_CRF, check_crf
from ..media.video import Video
from ..request.edit_source import NAME, Source, film_source, video_source
from ..request.extension import Previous, previous_film, previous_video
from ..weights.tensor_files import is_tensor_file
from .components import Components
from .decode_stage import save_still, save_video
from .decoding import film_sound, heard_sound, shown_frames
from .film_video import film_health
from .health.report import HealthReport
from .latent_file import load_film, save_film, saving_notes
from .outputs import check_outputs, is_still
from .vaes import sound_decoder, window_decoder


class Clip:
    """A finished render, or a whole film if it extends another. Get one from `H3Pipeline`."""

    fps: float = FPS
    sample_rate = SAMPLE_RATE
    width: int
    height: int
    num_frames: int
    seconds: float

    def __init__(self, film: Film, components: Components, reporter: Reporter) -> None:
        self._film, self._components, self._reporter = film, components, reporter
        self.width, self.height = film.canvas.width, film.canvas.height
        self.num_frames, self.seconds = film.frames, film.frames / FPS
        if (footage := film.footage) is not None:
            (self.width, self.height), self.fps = footage.size, float(footage.video.rate)
            self.num_frames, self.seconds = footage.count(film.frames), float(footage.end(film.frames))

    def __repr__(self) -> str:
        return f"<Clip of {self.width}x{self.height}, {self.num_frames} frames>"

    @property
    def latents(self) -> Latents:
        """`video` and `audio`, in float32 on the CPU. Of a film, these are its last clip's."""
        return self._film.latents

    @property
    def settings(self) -> dict[str, Any]:
        """What made it, as its files record that."""
        return copy.deepcopy(self._film.settings)

    @property
    def notes(self) -> list[str]:
        """A line for each thing done to the media, and for each warning so far."""
        return list(dict.fromkeys(self._reporter.notes))

    @cached_property
    def sound(self) -> NDArray[np.float32]:
        """[2, samples] at `sample_rate`, exactly as long as the picture."""
        with self._components.working(self._reporter) as context:
            decode = sound_decoder(context, self._components.audio_vae())
            return heard_sound(self._film, film_sound(decode, self._film, context.note)).numpy()

    @cached_property
    def health(self) -> HealthReport:
        """H3's typical faults, measured. It is free after saving an MP4, and before that costs a decode."""
        components, film = self._components, self._film
        with components.working(self._reporter) as context:
            sound = film_sound(sound_decoder(context, components.audio_vae()), film, context.note)
            decode = window_decoder(context, components.video_vae())
            return film_health(film, decode, sound, context.note, context.stop_if_cancelled)

    def frames(self) -> Iterator[NDArray[np.uint8]]:
        """Each frame as [height, width, 3] RGB. They are decoded as they are asked for, 17 at a time."""
        decode = window_decoder(self._components.context, self._components.video_vae())

        frames = shown_frames(decode, self._film, self._reporter.note)
        for number in count():
            # For each frame, and not across a yield, where the caller's code runs.
            with self._components.working(self._reporter, goes_on=number > 0) as context:
                context.stop_if_cancelled()
                if (levels := next(frames, None)) is None:
                    return
            yield levels

    def save(self, path: AnyPath, *, crf: int = DEFAULT_CRF) -> None:
        """Writes an .mp4, or the first frame as a .png. `crf` is H.264's quality, from 1 (best) to 51."""
        check_crf(crf := whole("crf", crf))
        check_outputs(path := user_path(path))
        components, film = self._components, self._film
        components.check_output(path)
        with components.working(self._reporter) as context:
            if is_still(path):
                if self.num_frames > STILL_FRAMES:
                    context.note(f"The PNG is the first of {self.num_frames} frames.")
                save_still(context, film, components.video_vae(), path)
            else:
                with context.releasing_memory("Decoding"):
                    self.health = save_video(
                        context, film, components.video_vae(), components.audio_vae(), path, crf
                    )
                for line in self.health.lines():
                    context.log(line)
            context.log(f"Wrote {path}.")

    def save_latents(self, path: AnyPath) -> None:
        """Writes a file for `H3Pipeline.load`, `h3 decode`, `h3 extend` and H3 Load Latent."""
        check_writable(path := user_path(path))
        self._components.check_output(path)
        save_film(self._film, path)
        for line in saving_notes(self._film):
            self._reporter.note(line)


def read_previous(given: Clip | MediaInput, overlap: int, keep: bool) -> Previous:
    """What a shot is to extend: a clip, a latents file or a video."""
    overlap, is_path = whole("overlap", overlap), isinstance(given, str | os.PathLike)
    if isinstance(given, Clip):
        return previous_film(given._film, overlap, keep)
    if is_path and is_tensor_file(user_path(given)):
        return previous_film(load_film(user_path(given)), overlap, keep)
    if not isinstance(video := to_media(given, "The video to extend"), Video):
        raise H3Error(
            f"{given if is_path else video.name} is not a video or a latents file. To start from a picture, "
            "make it the first frame (--first-frame)."
        )
    return previous_video(video, overlap, keep)


def read_source(given: Clip | MediaInput) -> Source:
    """What a shot is to edit: a clip, a latents file or a video."""
    is_path = isinstance(given, str | os.PathLike)
    if isinstance(given, Clip):
        return film_source(given._film)
    if is_path and is_tensor_file(user_path(given)):
        return film_source(load_film(user_path(given)))
    if not isinstance(video := to_media(given, NAME), Video):
        raise H3Error(f"{given if is_path else NAME} is not a video or a latents file, so it cannot be edited.")
    return video_source(video)
