"""Describes the work of decoding a whole film, or what an edit changes in a video."""

from collections.abc import Iterator

from ...diffusion.geometry import GROUP_FRAMES, STILL_FRAMES, frames_in, latent_at, sound_latent_at
from ...media.film import Film
from ...media.footage import FADE_FRAMES, Footage
from ...models.vae.video import WINDOW_LATENTS
from ...weights.parts import AudioVaePart, VideoVaePart
from ..deliver.decoding import decoding_windows
from ..placements.edit import Edit
from .timings import Work
from .work import decoding_work, sound_decoding_work


def film_decoding_work(film: Film, video: VideoVaePart, audio: AudioVaePart | None) -> Iterator[Work]:
    """Describes decoding a film's picture and sound. Of a video that it extends, only the new part counts."""
    first, config = 0, video.config.decoder
    if film.footage is not None:
        first = round((film.footage.seconds - film.footage.origin) * film.footage.pace)
    for start, segment in zip(film.starts, film.segments, strict=True):
        if audio is not None:
            yield sound_decoding_work(audio, segment.latents.audio.shape[-1])
        skipped, latents = max(0, first - start), segment.latents.video.shape[2]
        if skipped >= segment.new_frames:
            continue
        if config.is_image or config.is_sol:
            yield decoding_work(video, latents, film.canvas)
            continue
        for window in decoding_windows(latents, segment.overlap + skipped):
            if window * GROUP_FRAMES < segment.overlap + segment.new_frames:
                yield decoding_work(video, WINDOW_LATENTS, film.canvas)


def edit_decoding_work(edit: Edit, video: VideoVaePart, audio: AudioVaePart) -> list[Work]:
    """Describes decoding what an edit changes in a video."""
    last = decoding_windows(latent_at(edit.frames - 1) + 1)[-1]
    windows = {min(max(0, window), last) for window in _windows_shown(edit.footage)}
    pieces = [decoding_work(video, WINDOW_LATENTS, edit.shape.canvas)] * len(windows)
    if edit.sounds:
        pieces.append(sound_decoding_work(audio, sound_latent_at(edit.frames)))
    return pieces


def _windows_shown(footage: Footage) -> Iterator[int]:
    if footage.rows is None:
        return
    for latent in footage.rows.any(axis=(1, 2)).nonzero()[0].tolist():
        # A frame at a group's start fades in from the window before.
        yield (frames_in(latent) - FADE_FRAMES - STILL_FRAMES) // GROUP_FRAMES
        yield (frames_in(latent + 1) - 1 + FADE_FRAMES) // GROUP_FRAMES
