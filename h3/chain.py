"""A shot as the sampler needs it: its conditions, and the film whose last segment is still to be made."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .conditioning import EncodeFrames, EncodeSound, encode_conditions, visual_levels
from .extension import PIECE_OVERLAP, Previous
from .film import Film, Segment
from .geometry import FPS, SAMPLE_RATE, SAMPLES_PER_LATENT, ClipShape
from .latents import Condition, Latents
from .progress import Progress, unwatched
from .shot import Shot


def encode_shot(
    shot: Shot, encode_frames: EncodeFrames, encode_sound: EncodeSound, progress: Progress = unwatched
) -> tuple[list[Condition], Film]:
    conditions = encode_conditions(shot, encode_frames, encode_sound, progress)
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
            earlier, settings = film.segments, {"earlier": _settings_so_far(film)}

    overlap, soundtrack = shot.overlap, shot.soundtrack
    if soundtrack is not None:
        samples = soundtrack.during(shot.first_new_frame - overlap, shot.shape.frames)
        held = _encode_sound(torch.from_numpy(samples), shot.shape, encode_sound).clone()
        if heard is not None and soundtrack.start == shot.first_new_frame:  # the overlap comes before it
            held[..., : heard.shape[-1]] = heard
        latents = latents._replace(audio=held)
    return conditions, Film((*earlier, Segment(latents, overlap)), soundtrack, settings)


def ending_of(latents: Latents, frames: int) -> Condition:
    """A clip's last frames and their sound, as a guide for the start of the next. No pixels are involved."""
    shape = latents.clip_shape()
    # Both lengths are 17k+5, so the cut falls between two groups of latents. The sound's is up to 8 ms off.
    video = latents.video[:, :, -ClipShape(shape.canvas, frames).video_latent[2] :]
    audio = latents.audio[..., round((shape.frames - frames) * SAMPLE_RATE / (FPS * SAMPLES_PER_LATENT)) :]
    return Condition(video.float().cpu(), audio.float().cpu(), frame=0)


def _encode_video(
    shot: Shot, previous: Previous, encode_frames: EncodeFrames, encode_sound: EncodeSound
) -> Film:
    segments: list[Segment] = []
    for piece in previous.pieces(shot.shape.canvas, shot.guide_fit):
        assert piece.visual is not None
        levels = visual_levels(piece.visual)
        samples = torch.zeros(2, 0) if piece.sound is None else torch.from_numpy(piece.sound.samples)
        audio = _encode_sound(samples, ClipShape(shot.shape.canvas, len(levels)), encode_sound)
        segments.append(Segment(Latents(encode_frames(levels), audio), PIECE_OVERLAP if segments else 0))
        del levels
    return Film(tuple(segments))


def _encode_sound(samples: Tensor, shape: ClipShape, encode: EncodeSound) -> Tensor:
    """Cut or padded to the clip's own number of latents."""
    return encode(F.pad(samples, (0, shape.audio_latent[-1] * SAMPLES_PER_LATENT - samples.shape[1]))).float()


def _settings_so_far(film: Film) -> list[object]:
    last = dict(film.settings)
    before = last.pop("earlier", [])
    return [*before, last] if isinstance(before, list) else [last]
