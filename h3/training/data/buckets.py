"""Gives each clip of a dataset the canvas and the length that are nearest to its own, and conforms it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...base.reporting import H3Error, Note, Progress
from ...diffusion.geometry import (
    DEFAULT_FRAMES,
    MAX_RATIO,
    SAMPLES_PER_LATENT,
    STILL_FRAMES,
    Canvas,
    ClipShape,
    check_frames,
    choose_canvas,
    grid_floor,
    parse_ratio,
)
from ...media.files import read_media, read_track, starting_at
from ...media.pictures import Fit, Picture, fit_to_canvas
from ...media.sound import Track, read_sound
from ...media.video import Excerpt, Video, survey
from ...request.prompt_structure import review_request
from ...request.shot import Shot
from .clips import DatasetClip
from .prompts import blaming, tell_some
from .row_media import KEYFRAME_KEYS, START_KEY

_OWN_KEYFRAMES = {"keyframes": KEYFRAME_KEYS[:1], "first-and-last": KEYFRAME_KEYS}
_SILENCE = 1e-4  # −80 dB


class Limits(NamedTuple):
    """The largest size and length of a training clip. A side or a ratio that is given holds for all clips."""

    width: int = 0
    height: int = 0
    aspect_ratio: str | None = None
    megapixels: float = 0.26  # 512×512
    frames: int = DEFAULT_FRAMES

    def check(self) -> None:
        check_frames(self.frames, allow_untrained_length=True)
        choose_canvas(self.width, self.height, parse_ratio(self.aspect_ratio or "1:1"), self.megapixels)

    def canvas_for(self, width: int, height: int) -> Canvas:
        """Picks a training canvas of about a clip's own shape, and no larger: enlarging would teach blur."""
        own = min(max(width / height, 1 / MAX_RATIO), MAX_RATIO)
        ratio = own if self.aspect_ratio is None else parse_ratio(self.aspect_ratio)
        canvas = choose_canvas(self.width, self.height, ratio, self.megapixels)
        if self.width or self.height or canvas.width * canvas.height <= width * height:
            return canvas
        return Canvas.for_ratio(ratio, width * height / 1e6)


@dataclass(frozen=True)
class Bucketed:
    """A training clip with the size and length chosen for it. It holds no media, and opens them when asked."""

    original: DatasetClip
    shape: ClipShape
    is_still: bool
    own_keyframes: tuple[str, ...] = ()  # those that are taken from the clip itself

    def visual(self) -> Picture | Excerpt:
        media, canvas = _open(self.original), self.shape.canvas
        if isinstance(media, Video) and not self.is_still:
            return Excerpt(media, self.shape.frames, canvas, Fit.CROP)
        return fit_to_canvas(survey(media, 1)[0] if isinstance(media, Video) else media, canvas, Fit.CROP)

    def sound(self) -> NDArray[np.float32] | None:
        """Reads the clip's sound, padded to a whole number of latents. None for a still or a silent clip."""
        track = None if self.is_still else _track(self.original)
        if track is None:
            return None
        length = self.shape.audio_latent[-1] * SAMPLES_PER_LATENT
        samples = read_sound(track, length).samples
        is_silent = np.abs(samples).max(initial=0) < _SILENCE
        return None if is_silent else np.pad(samples, ((0, 0), (0, length - samples.shape[1])))

    def shot(self) -> Shot:
        canvas, frames = self.shape.canvas, self.shape.frames
        size = {"width": canvas.width, "height": canvas.height, "frames": frames, "fit": Fit.CROP}
        if self.own_keyframes and isinstance(excerpt := self.visual(), Excerpt):
            ends = (Picture(excerpt.video.name, image) for image in excerpt.read(step=frames - 1))
            size |= dict(zip(self.own_keyframes, ends, strict=False))
        return self.original.row.shot(size | {"allow_untrained_length": True})


def sort_into_buckets(
    clips: Sequence[DatasetClip], limits: Limits, task: str, note: Note, progress: Progress
) -> list[Bucketed]:
    """Gives each training clip its size and length. Opens all media, to refuse bad ones before weights load."""
    bucketed, notes, silent = [], [], 0
    for original in clips:
        location = original.row.location
        with blaming(location):
            item, changes = _bucketed(original, limits, task)
            shot = item.shot()
            changes += [*review_request(original.row.prompt, shot), *shot.notes]
            silent += not item.is_still and item.sound() is None
        bucketed.append(item)
        notes += [line if line.startswith(location) else f"{location}: {line}" for line in changes]
        progress(len(bucketed), len(clips))

    sizes = Counter(f"{item.shape.canvas} stills" if item.is_still else str(item.shape) for item in bucketed)
    note(f"The dataset has {'; '.join(f'{count} of {size}' for size, count in sizes.most_common())}.")
    if silent + sum(item.is_still for item in bucketed) == len(clips):
        note("Warning: nothing in it has sound. Training on the picture alone can harm the model's sound.")
    elif silent:
        note(f"Silent clips: {silent}. Only their picture is learned.")
    tell_some(notes, note)
    return bucketed


def _bucketed(original: DatasetClip, limits: Limits, task: str) -> tuple[Bucketed, list[str]]:
    media = _open(original)
    first, count = survey(media, limits.frames) if isinstance(media, Video) else (media, 1)
    canvas = limits.canvas_for(*first.image.size)
    is_still = count < STILL_FRAMES
    frames = STILL_FRAMES if is_still else grid_floor(count)
    notes = list(fit_to_canvas(first, canvas, Fit.CROP).notes)
    if is_still and (isinstance(media, Video) or original.sound):
        notes.append(f"{media.name}: with fewer than {STILL_FRAMES} frames, it is a still without sound.")
    elif not is_still and frames < count:
        notes.append(f"{media.name}: the first {frames} of {count} frames are used, to fit the 17k+5 grid.")
    own = () if is_still or original.row.media else _OWN_KEYFRAMES.get(task, ())
    return Bucketed(original, ClipShape(canvas, frames), is_still, own), notes


def _open(original: DatasetClip) -> Picture | Video:
    _, path, start = original.clip
    media = starting_at(read_media(path, path.name), start, START_KEY)
    if isinstance(media, Track):
        raise H3Error(f"{path.name} is a sound without a picture. Give it as the audio of a clip.")
    return media


def _track(original: DatasetClip) -> Track | None:
    """Opens a training clip's sound track. A separate sound file also skips as much as the clip does."""
    # DiffSynth's lists give each clip as its own sound, even a silent one.
    if original.sound is not None and (original.sound.path, original.sound.start) != (original.clip.path, 0):
        _, path, start = original.sound
        return read_track(path, path.name).trimmed(start + original.clip.start)
    media = _open(original)
    return media.track if isinstance(media, Video) else None
