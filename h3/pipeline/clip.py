"""`Clip`: what the Python API gives back. It holds latents, and decodes them on demand."""

import copy
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base.files import AnyPath, user_path
from ..base.options import switch, takes, whole
from ..base.reporting import H3Error, Reporter
from ..base.writing import RESULT_IS_IN, free_name
from ..diffusion.geometry import FPS, SAMPLE_RATE
from ..diffusion.latents import Latents
from ..media import film_clips
from ..media.film import Film, history
from ..media.footage import Footage
from ..media.footage_formats import better_format, describe_losses
from ..media.formats import TIMELINE
from ..media.numbered import is_numbered
from ..request.request import SaveRequest, paths_in
from .components import Components
from .deliver.decoding import film_sound
from .deliver.delivery import film_health, save_film_as
from .deliver.health.meter import HealthReport
from .deliver.latent_file import save_film, saving_notes
from .deliver.outputs import check_latents_output, check_outputs, is_still
from .deliver.playback import Playback
from .parallel import shared_decoder
from .vaes import frame_decoder, sound_decoder, was_approximate


class Clip:
    """A finished render, or a whole film if it extends another. `H3Pipeline`'s methods return it."""

    fps: float = FPS
    sample_rate = SAMPLE_RATE
    width: int
    height: int
    num_frames: int
    seconds: float

    def __init__(self, film: Film, components: Components, reporter: Reporter, inputs: object = ()) -> None:
        self._film, self._components, self._reporter = film, components, reporter
        stored = film.footage and film.footage.video.stored
        paths = paths_in([_traced(inputs), stored.file.path if stored else None])
        self._inputs = list(dict.fromkeys(paths))  # the files that it was made from, and may not replace
        played = Playback(film)
        (self.width, self.height), self.fps = played.size, float(played.rate)
        self.num_frames, self.seconds = played.num_frames, float(played.seconds)
        self.sample_rate = played.sample_rate

    def __repr__(self) -> str:
        return f"<Clip of {self.width}x{self.height}, {self.num_frames} frames>"

    @property
    def latents(self) -> Latents:
        """The clip's `video` and `audio` latents, in float32 on the CPU. A film gives its last clip's."""
        return self._film.latents

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that made the clip, as its saved files record them."""
        return copy.deepcopy(self._film.settings)

    @property
    def notes(self) -> list[str]:
        """A line for each thing done to the media, and for each warning so far."""
        return list(dict.fromkeys(self._reporter.notes))

    @property
    def clips(self) -> list[dict[str, Any]]:
        """A list that describes each clip of the film.

        Each entry has `number` (from 1), `start`, `seconds`, `frames`, `join`, `prompt` and `seed`.
        """
        return film_clips.listing(self._film)

    @cached_property
    def sound(self) -> NDArray[np.float32]:
        """The decoded sound as [2, samples] at `sample_rate`, exactly as long as the picture."""
        if self._film.is_picture:
            raise H3Error("A picture of H3-Image's has no sound. Make a clip with H3 for that.")
        with self._components.working(self._reporter) as context:
            decode = sound_decoder(context, self._components.audio_vae())
            return Playback(self._film).sound(film_sound(decode, self._film, context.note)).numpy()

    @cached_property
    def health(self) -> HealthReport:
        """The clip's report on H3's typical faults. It costs a decode, unless a video was saved first."""
        components, film = self._components, self._film
        with components.working(self._reporter) as context:
            sound = None
            if not film.is_picture:
                sound = film_sound(sound_decoder(context, components.audio_vae()), film, context.note)
            decode = frame_decoder(context, components.video_vae(film.is_picture), was_approximate(film))
            return film_health(Playback(film), decode, sound, context.note, context.stop_if_cancelled)

    def frames(
        self, start: int = 0, stop: int | None = None, *, bits: int = 8, match_color: bool = False
    ) -> Iterator[NDArray[Any]]:
        """Yields the clip's frames as [height, width, 3] RGB, decoding them on demand, 17 at a time.

        Args:
            start, stop: the range, without `stop`. Negative numbers count from the end.
            bits: 8 for uint8, or 16 for uint16.
            match_color: see `save`.
        """
        if whole("bits", bits) not in (8, 16):
            raise H3Error(f"bits is {bits}; it must be 8 or 16.")
        played = Playback(self._film, match_color=match_color)
        start, stop = played.span(whole("start", start), None if stop is None else whole("stop", stop))
        context = replace(self._components.context, note=self._reporter.note)
        decode = frame_decoder(
            context, self._components.video_vae(self._film.is_picture), was_approximate(self._film)
        )
        return self._worked(played.frames(decode, self._reporter.note, start, stop, bits))

    def _worked(self, frames: Iterator[NDArray[Any]]) -> Iterator[NDArray[Any]]:
        for number in count():
            # For each frame, and not across a yield, where the caller's code runs.
            with self._components.working(self._reporter, goes_on=number > 0):
                levels = next(frames, None)
            if levels is None:
                return
            yield levels

    @takes(SaveRequest)
    def save(self, request: SaveRequest) -> dict[str, Any]:
        """Saves the clip to a file, and returns what `--json` says of it: settings, size, length and health."""
        path, components = user_path(request.path), self._components
        check_outputs(path, inputs=self._inputs, delivery=request)
        played, format = Playback.of(self._film, request), request.format_of(path)
        if played.footage is not None and not request.drop_unsupported and not is_still(path):
            self._check_holds(played.footage, path, request)
        with components.working(self._reporter) as context:
            is_video = format.picture is not None and format is not TIMELINE and not is_still(path)
            with (
                context.releasing_memory("Decoding"),
                shared_decoder(components, context, played) if is_video else nullcontext() as decode,
            ):
                health = save_film_as(
                    context,
                    played,
                    components.video_vae(self._film.is_picture),
                    components.audio_vae,
                    path,
                    request,
                    decode,
                )
            for line in health.lines() if health else ():
                context.log(line)
            has_prompt = any("prompt" in made for clip in self._film.clip_settings for made in history(clip))
            if has_prompt and request.metadata:
                context.log(f"Wrote {path}, with the prompt inside. --no-metadata leaves it out.")
            else:
                context.log(f"Wrote {path}.")
        if health and format.picture and format.sound and not (request.trim_to or request.match_color):
            self.health = health
        conversion = played.conversion if format.picture else Playback(self._film, request.trim_to).conversion
        if is_still(path):  # which takes no frame rate
            conversion = replace(conversion, rate=played.rate, steadies=False)
        size = {
            "width": conversion.size.width,
            "height": conversion.size.height,
            "frames": conversion.num_frames,
        }
        return copy.deepcopy(played.settings) | {
            "output": str(path),
            **size,
            "seconds": float(conversion.length(played.seconds)),
            "health": health and health.to_json(),
        }

    def _check_holds(self, footage: Footage, path: Path, request: SaveRequest) -> None:
        """Refuses a format that would lose something of the user's video, after saving in one that does not.

        A script that ends on the error would otherwise lose the render.
        """
        format = request.format_over(path, footage)
        better = better_format(footage, format)
        if better is None:
            return
        spare = free_name(path.with_name(("frames" if is_numbered(path) else path.stem) + better.suffix))
        self.save(**vars(replace(request, path=spare, codec=None)))
        raise H3Error(
            f"{describe_losses(footage, format)} {RESULT_IS_IN} {spare}, as {better.label}. "
            f"To write {path.name} all the same, set drop_unsupported."
        )

    def save_latents(self, path: AnyPath, *, metadata: bool = True) -> None:
        """Saves the clip's latents for `H3Pipeline.load`, `h3 decode`, `h3 extend` and H3 Load Latent.

        Without `metadata`, the file does not hold the prompts and settings.
        """
        path = user_path(path)
        check_latents_output(path, self._inputs)
        save_film(self._film if switch("metadata", metadata) else replace(self._film, settings={}), path)
        for line in saving_notes(self._film):
            self._reporter.note(line)

    def first_clips(self, count: int) -> "Clip":
        """Returns a film of only the first `count` clips."""
        return self._with(film_clips.first(self._film, count, self._reporter.note))

    def only_clip(self, number: int) -> "Clip":
        """Returns the film's clip of this number alone, with its part of the soundtrack."""
        return self._with(film_clips.only(self._film, number, self._reporter.note))

    def without_clip(self, number: int) -> "Clip":
        """Returns the film without the clip of this number, with a cut where that clip was."""
        return self._with(film_clips.without(self._film, number, self._reporter.note))

    def with_clip(self, number: int, other: "Clip") -> "Clip":
        """Returns the film with another clip or film in place of the clip of this number, between cuts."""
        return self._with(film_clips.replaced(self._film, number, _film_of(other), self._reporter.note), other)

    def joined(self, other: "Clip", *, before: int | None = None) -> "Clip":
        """Returns the film with another clip or film cut in: at its end, or `before` that clip number."""
        return self._with(film_clips.joined(self._film, _film_of(other), before, self._reporter.note), other)

    def _with(self, film: Film, *others: "Clip") -> "Clip":
        return Clip(film, self._components, self._reporter, (self, *others))


def _traced(given: object) -> object:
    """Replaces each `Clip` among a caller's arguments with the files that it was made from."""
    if isinstance(given, Clip):
        return given._inputs
    return [_traced(each) for each in given] if isinstance(given, list | tuple) else given


def _film_of(other: object) -> Film:
    if not isinstance(other, Clip):
        raise H3Error(f"{other!r} is not a Clip. Open a latents file with H3Pipeline.load.")
    return other._film
