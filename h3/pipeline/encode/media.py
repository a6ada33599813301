"""Encodes a shot for the sampler: its media as conditions, and the film with a place for its clip."""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.progress import Progress, no_progress
from ...diffusion.geometry import (
    FPS,
    SAMPLE_RATE,
    SAMPLES_PER_LATENT,
    SOUND_LATENT_RATE,
    STILL_FRAMES,
    ClipShape,
    frames_in,
    grid_floor,
    latent_at,
    sound_latent_at,
)
from ...diffusion.latents import NO_MASKS, Condition, Latents
from ...media.film import Film, Segment
from ...media.pictures import Picture
from ...media.sound import Sound
from ...media.soundtrack import Soundtrack
from ...media.video import Excerpt
from ...request.edit import EditPlan
from ...request.extension import PIECE_OVERLAP, Previous
from ...request.redo import Redo
from ...request.shot import Shot
from ..placements.timeline import Timeline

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
    latents, previous, soundtrack = unsampled(shot, encode_sound), shot.previous, shot.soundtrack
    if shot.redo is not None:
        return conditions, _film_to_redo(shot.redo, latents)
    if previous is None:
        return conditions, Film((Segment(latents),), soundtrack)
    film = previous.film or _encode_video(shot, previous, encode_frames, encode_sound)
    if previous.overlap:
        ending = ending_of(film.latents, previous.overlap)
        if previous.video is not None and previous.video.track is None:
            ending = replace(ending, audio=None)
        conditions.insert(0, ending)
        latents = leading_in(latents, ending, soundtrack, shot.first_new_frame)
    earlier, settings = (film.segments, film.settings_as_earlier()) if previous.is_kept else ((), {})
    footage = previous.footage(shot.shape.canvas, shot.previous_fit)
    return conditions, Film((*earlier, Segment(latents, shot.overlap)), soundtrack, settings, footage)


def with_shot(film: Film, shot: Shot, encode_sound: EncodeSound) -> Film:
    """Returns the film with an unsampled segment added for a shot that follows its last, unsampled clip."""
    segments = (*film.segments, Segment(unsampled(shot, encode_sound), shot.overlap))
    return replace(film, segments=segments, soundtrack=shot.soundtrack, settings=film.settings_as_earlier())


def unsampled(shot: Shot, encode_sound: EncodeSound) -> Latents:
    """Returns a shot's latents before sampling: empty, but for its part of any soundtrack."""
    latents = Latents.empty(shot.shape)
    if shot.soundtrack is None:
        return latents
    samples = shot.soundtrack.during(shot.first_new_frame - shot.overlap, shot.shape.frames)
    return latents._replace(audio=_encode_sound(torch.from_numpy(samples), shot.shape, encode_sound))


def leading_in(latents: Latents, ending: Condition, soundtrack: Soundtrack | None, start: int) -> Latents:
    """Puts the previous clip's sound into the overlap, if the soundtrack begins with this clip at `start`."""
    if ending.audio is None or soundtrack is None or soundtrack.start != start:
        return latents
    held = latents.audio.clone()
    held[..., : ending.audio.shape[-1]] = ending.audio
    return latents._replace(audio=held)


def ending_of(latents: Latents, frames: int) -> Condition:
    """Returns a clip's last frames and sound as a guide for the next clip, cut from the latents undecoded."""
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
    edit: EditPlan, encode_frames: EncodeFrames, encode_sound: EncodeSound, progress: Progress
) -> Film:
    """Encodes the part of a video that an edit's windows cover, holding one window's frames at a time."""
    shape, source, loops = edit.shape, edit.source, edit.request.loop
    levels = np.empty((shape.frames, shape.canvas.height, shape.canvas.width, 3), np.uint8)
    encoded: dict[int, Latents] = {}
    for number in edit.encoded:
        start = edit.windows[number]
        for index, image in enumerate(source.pictures(edit.first + start, shape.frames, shape.canvas, loops)):
            levels[index] = np.asarray(image)
        # From a whole latent of the stretch, so that all the windows' sound lies on one grid.
        moment = Fraction(edit.first, FPS) + Fraction(sound_latent_at(start), SOUND_LATENT_RATE)
        samples = source.samples(moment, shape.audio_latent[-1] * SAMPLES_PER_LATENT, loops)
        video, audio = encode_frames(torch.from_numpy(levels)), encode_sound(torch.from_numpy(samples))
        encoded[number] = Latents(video, audio).to("cpu")
        progress(len(encoded), len(edit.encoded))
    return Film(_with_stand_ins(edit, encoded), footage=edit.footage)


def _with_stand_ins(edit: EditPlan, encoded: dict[int, Latents]) -> tuple[Segment, ...]:
    """Returns a segment for each of an edit's windows.

    A window that is never shown stands still, but for what it shares with others.
    """
    segments, latents, covered = [], encoded[0], 0
    for number, start in enumerate(edit.windows):
        video, audio = latents
        still = Latents(video[:, :, -1:].expand_as(video), audio[..., -1:].expand_as(audio))
        segments.append(Segment(latents := encoded.get(number, still), covered - start))
        covered = start + edit.shape.frames
    if len(encoded) == len(segments):
        return tuple(segments)
    timeline = Timeline(Film(tuple(segments)))
    for number in reversed(encoded):
        timeline.put(edit.windows[number], encoded[number], NO_MASKS)
    return tuple((segments if n in encoded else timeline.film.segments)[n] for n in range(len(segments)))


def _film_to_redo(redo: Redo, blank: Latents) -> Film:
    """Returns the film with the starting latents of a clip to redo. Its ends are as its neighbours show."""
    film, old, (head, tail) = redo.film, redo.segment.latents.to("cpu"), redo.held
    soundtrack, is_as_long = film.soundtrack_of(redo.index), old.video.shape == blank.video.shape
    video, audio = (stream.clone() for stream in (old if is_as_long else blank))
    if tail:
        video[:, :, latent_at(frames_in(video.shape[2]) - tail) :] = old.video[:, :, -latent_at(tail) :]
        audio[..., -sound_latent_at(tail) :] = old.audio[..., -sound_latent_at(tail) :]
    latents = Latents(video, audio if soundtrack is None else blank.audio)
    if head:
        ending = ending_of(film.segments[redo.index - 1].latents, head)
        assert ending.video is not None and ending.audio is not None
        video[:, :, : latent_at(head)], audio[..., : ending.audio.shape[-1]] = ending.video, ending.audio
        latents = leading_in(latents, ending, soundtrack, film.starts[redo.index])
    return film.with_clip(redo.index, latents, {})


def _film_to_edit(edit: EditPlan, film: Film, soundtrack: Soundtrack | None, encode_sound: EncodeSound) -> Film:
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
    """Turns a film into a loop. Its last five frames will repeat its first five, so those are hidden."""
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
    """Encodes sound, cut or padded to the clip's own number of latents."""
    return encode(F.pad(samples, (0, shape.audio_latent[-1] * SAMPLES_PER_LATENT - samples.shape[1]))).float()


def _samples(sound: Sound) -> Tensor:
    # Padded here, because a stock VAE would crop both ends instead.
    return F.pad(torch.from_numpy(sound.samples), (0, -len(sound) % SAMPLES_PER_LATENT))
