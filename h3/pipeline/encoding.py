"""A shot as the sampler needs it: its media as conditions, and the film whose last segment is to be made."""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.progress import Progress, no_progress
from ..diffusion.geometry import (
    FPS,
    SAMPLE_RATE,
    SAMPLES_PER_LATENT,
    SOUND_LATENT_RATE,
    STILL_FRAMES,
    ClipShape,
    grid_floor,
    sound_latent_at,
)
from ..diffusion.latents import Condition, Latents
from ..media.film import Film, Segment
from ..media.pictures import Picture
from ..media.sound import Sound
from ..media.soundtrack import Soundtrack
from ..media.video import Excerpt
from ..request.edit import Edit
from ..request.extension import PIECE_OVERLAP, Previous
from ..request.shot import Shot

# [frames, height, width, 3] as 8-bit levels, to a normalised latent.
EncodeFrames = Callable[[Tensor], Tensor]
# [2, samples] at 32 kHz, a whole number of latents long, to a normalised latent.
EncodeSound = Callable[[Tensor], Tensor]


def encode_shot(
    shot: Shot, encode_frames: EncodeFrames, encode_sound: EncodeSound, progress: Progress = no_progress
) -> tuple[list[Condition], Film]:
    conditions = encode_conditions(shot, encode_frames, encode_sound, progress)
    if (edit := shot.edit) is not None:
        if edit.source.film is None:
            return conditions, _encode_stretch(edit, encode_frames, encode_sound, progress)
        return conditions, _film_to_edit(edit, edit.source.film, shot.soundtrack, encode_sound)
    latents, previous = Latents.empty(shot.shape), shot.previous
    earlier: tuple[Segment, ...] = ()
    settings, heard = {}, None
    if previous is not None:
        film = previous.film or _encode_video(shot, previous, encode_frames, encode_sound)
        has_sound = previous.video is None or previous.video.track is not None
        ending = ending_of(film.latents, previous.overlap)
        heard = ending.audio if has_sound else None
        conditions.insert(0, replace(ending, audio=heard))
        if previous.is_kept:
            earlier, settings = film.segments, film.settings_as_earlier()

    overlap, soundtrack = shot.overlap, shot.soundtrack
    if soundtrack is not None:
        samples = soundtrack.during(shot.first_new_frame - overlap, shot.shape.frames)
        held = _encode_sound(torch.from_numpy(samples), shot.shape, encode_sound).clone()
        if heard is not None and soundtrack.start == shot.first_new_frame:  # the overlap comes before it
            held[..., : heard.shape[-1]] = heard
        latents = latents._replace(audio=held)
    footage = None if previous is None else previous.footage(shot.shape.canvas, shot.previous_fit)
    return conditions, Film((*earlier, Segment(latents, overlap)), soundtrack, settings, footage)


def ending_of(latents: Latents, frames: int) -> Condition:
    """A clip's last frames and their sound, as a guide for the start of the next. No pixels are involved."""
    shape = latents.clip_shape()
    # Both lengths are 17k+5, so the cut falls between two groups of latents. The sound's is up to 8 ms off.
    video = latents.video[:, :, -ClipShape(shape.canvas, frames).video_latent[2] :]
    audio = latents.audio[..., round((shape.frames - frames) * SAMPLE_RATE / (FPS * SAMPLES_PER_LATENT)) :]
    return Condition(video.float().cpu(), audio.float().cpu(), frame=0)


def encode_conditions(
    shot: Shot,
    encode_frames: EncodeFrames,
    encode_sound: EncodeSound,
    progress: Progress = no_progress,
) -> list[Condition]:
    """Encodes the shot's media as conditions, with one video's frames in memory at a time."""
    conditions = []
    for item in shot.media:
        video = None if item.visual is None else encode_frames(visual_levels(item.visual))
        audio = None if item.sound is None else encode_sound(_samples(item.sound))
        conditions.append(Condition(video, audio, item.frame))
        progress(len(conditions), len(shot.media))
    return conditions


def visual_levels(visual: Picture | Excerpt) -> Tensor:
    if isinstance(visual, Picture):
        return torch.from_numpy(np.array(visual.image))[None]
    excerpt = replace(visual, frames=grid_floor(visual.frames))
    frames = np.empty((excerpt.frames, excerpt.canvas.height, excerpt.canvas.width, 3), np.uint8)
    for index, image in enumerate(excerpt.read()):
        frames[index] = np.asarray(image)
    return torch.from_numpy(frames)


def _encode_video(
    shot: Shot, previous: Previous, encode_frames: EncodeFrames, encode_sound: EncodeSound
) -> Film:
    segments: list[Segment] = []
    for piece in previous.pieces(shot.shape.canvas, shot.previous_fit):
        assert piece.visual is not None
        levels = visual_levels(piece.visual)
        samples = torch.zeros(2, 0) if piece.sound is None else torch.from_numpy(piece.sound.samples)
        audio = _encode_sound(samples, ClipShape(shot.shape.canvas, len(levels)), encode_sound)
        segments.append(Segment(Latents(encode_frames(levels), audio), PIECE_OVERLAP if segments else 0))
        del levels
    return Film(tuple(segments))


def _encode_stretch(
    edit: Edit, encode_frames: EncodeFrames, encode_sound: EncodeSound, progress: Progress
) -> Film:
    """The part of a video that an edit's windows cover, with one window's frames in memory at a time."""
    shape, source, loops = edit.shape, edit.source, edit.request.loop
    levels = np.empty((shape.frames, shape.canvas.height, shape.canvas.width, 3), np.uint8)
    segments, covered = [], 0
    for start in edit.windows:
        for index, image in enumerate(source.pictures(edit.first + start, shape.frames, shape.canvas, loops)):
            levels[index] = np.asarray(image)
        # From a whole latent of the stretch, so that all the windows' sound lies on one grid.
        moment = Fraction(edit.first, FPS) + Fraction(sound_latent_at(start), SOUND_LATENT_RATE)
        samples = source.samples(moment, shape.audio_latent[-1] * SAMPLES_PER_LATENT, loops)
        video, audio = encode_frames(torch.from_numpy(levels)), encode_sound(torch.from_numpy(samples))
        segments.append(Segment(Latents(video, audio).to("cpu"), covered - start))
        covered = start + shape.frames
        progress(len(segments), len(edit.windows))
    return Film(tuple(segments), footage=edit.footage)


def _film_to_edit(edit: Edit, film: Film, soundtrack: Soundtrack | None, encode_sound: EncodeSound) -> Film:
    if edit.sounds:
        film = replace(film, soundtrack=None)
    if edit.request.loop:
        film = _looped(film)
    if soundtrack is None:
        return film
    segments = []
    for start, segment in zip(film.starts, film.segments, strict=True):
        shape = segment.latents.clip_shape()
        samples = torch.from_numpy(soundtrack.during(start - segment.overlap, shape.frames))
        latents = segment.latents._replace(audio=_encode_sound(samples, shape, encode_sound))
        segments.append(replace(segment, latents=latents))
    return replace(film, segments=tuple(segments), soundtrack=soundtrack)


def _looped(film: Film) -> Film:
    """Its last five frames will repeat its first, which are therefore hidden: each frame plays once."""
    first, *rest = film.segments
    if first.overlap:
        return replace(film, loops=True)
    if (soundtrack := film.soundtrack) is not None:
        later = soundtrack.start - STILL_FRAMES
        soundtrack = replace(soundtrack, start=later) if later > 0 else soundtrack.since(STILL_FRAMES)
    return replace(
        film, segments=(replace(first, overlap=STILL_FRAMES), *rest), soundtrack=soundtrack, loops=True
    )


def _encode_sound(samples: Tensor, shape: ClipShape, encode: EncodeSound) -> Tensor:
    """Cut or padded to the clip's own number of latents."""
    return encode(F.pad(samples, (0, shape.audio_latent[-1] * SAMPLES_PER_LATENT - samples.shape[1]))).float()


def _samples(sound: Sound) -> Tensor:
    # Padded here, because a stock VAE would crop both ends instead.
    return F.pad(torch.from_numpy(sound.samples), (0, -len(sound) % SAMPLES_PER_LATENT))
