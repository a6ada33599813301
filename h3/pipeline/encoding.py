"""A shot as the sampler needs it: its media as conditions, and the film whose last segment is to be made."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.progress import Progress, no_progress
from ..diffusion.geometry import FPS, SAMPLE_RATE, SAMPLES_PER_LATENT, ClipShape, grid_floor
from ..diffusion.latents import Condition, Latents
from ..media.film import Film, Segment
from ..media.pictures import Picture
from ..media.sound import Sound
from ..media.video import Excerpt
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
    return conditions, Film((*earlier, Segment(latents, overlap)), soundtrack, settings)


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


def _samples(sound: Sound) -> Tensor:
    # Padded here, because a stock VAE would crop both ends instead.
    return F.pad(torch.from_numpy(sound.samples), (0, -len(sound) % SAMPLES_PER_LATENT))
