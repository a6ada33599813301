"""Decodes latents to frames and sound, a window at a time, with any H3 VAE."""

from collections.abc import Callable, Iterator
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.memory import trim_heap
from ...base.reporting import Note, no_notes
from ...diffusion.geometry import (
    GROUP_FRAMES,
    GROUP_LATENTS,
    SAMPLES_PER_LATENT,
    STILL_FRAMES,
    frames_in,
    samples_in,
)
from ...media.film import Film
from ...media.sound import CUT_FADE, CUT_RISE
from ...models.functional import repeat_last
from ...models.vae.audio import REACH
from ...models.vae.video import WINDOW_LATENTS, fade_in
from ..placements.timeline import Timeline

# Seven video latents to [22, height, width, 3], nominally in 0 to 1.
DecodeFrames = Callable[[Tensor], Tensor]
# [1, 32, 2, A] to [2, samples].
DecodeSound = Callable[[Tensor], Tensor]

_LOOP_FADE = 2 * SAMPLES_PER_LATENT
_LARGE_FRAME_BYTES = 2**22  # such frames leave holes in the heap, which would add up along a clip


class ClipDecoder:
    """A video decoder that takes a whole clip better than a window at a time, as Sol-H3-VAE does."""

    def __init__(self, groups: Callable[[Tensor], Iterator[Tensor]]) -> None:
        self.groups = groups  # from a video latent to its frames, 17 at a time

    def __call__(self, latent: Tensor) -> Tensor:
        return torch.cat(list(self.groups(latent)))


def decode_frames(decode: DecodeFrames, latent: Tensor, first: int = 0) -> Iterator[Tensor]:
    """Decodes a video latent into [height, width, 3] frames in 0 to 1, from `first` on, a window at a time."""
    if isinstance(decode, ClipDecoder):
        frames = (frame for group in decode.groups(latent) for frame in group)
        yield from (frame.clamp(0, 1) for frame in islice(frames, first, None))
        return
    total = frames_in(latent.shape[2])
    windows = max(1, -(-(total - STILL_FRAMES) // GROUP_FRAMES))
    tail = None
    for window in range(min(max(0, first - STILL_FRAMES) // GROUP_FRAMES, windows - 1), windows):
        part = latent[:, :, window * GROUP_LATENTS :][:, :, :WINDOW_LATENTS]
        pixels = decode(repeat_last(part, WINDOW_LATENTS))
        if tail is not None:
            fade_in(pixels, tail, dim=-4)
        start = window * GROUP_FRAMES
        is_last = window == windows - 1
        for frame in range(max(first, start), total if is_last else start + GROUP_FRAMES):
            yield pixels[frame - start].clamp(0, 1)
            if pixels.is_cpu and pixels[0].nbytes > _LARGE_FRAME_BYTES:
                trim_heap()
        tail = pixels[GROUP_FRAMES:].clone()
        del pixels


def film_frames(decode: DecodeFrames, film: Film, first: int = 0, note: Note = no_notes) -> Iterator[Tensor]:
    """Decodes a film's frames from `first` on, without each segment's overlap and spare frames."""
    has_warned = False
    for start, segment in zip(film.starts, film.segments, strict=True):
        skipped = max(0, first - start)
        if skipped < segment.new_frames:
            frames = decode_frames(decode, segment.latents.video, segment.overlap + skipped)
            for number, frame in enumerate(islice(frames, segment.new_frames - skipped), start=start + skipped):
                if not has_warned and frame.isnan().any():
                    has_warned = True
                    note(
                        f"Warning: from frame {number} on, some pixels decoded to NaN and are black. The "
                        "latent or the video VAE is damaged, or a VAE from ComfyUI's own loader overflowed."
                    )
                yield frame.nan_to_num(0) if has_warned else frame


def film_sound(decode: DecodeSound, film: Film, note: Note, frames: int | None = None) -> Tensor:
    """Decodes the sound of a film's first `frames`, or of all, as [2, samples] on the CPU."""
    frames = film.frames if frames is None else frames
    length = samples_in(frames)
    if film.footage is None or film.footage.extends:
        sound = _joined_sound(decode, film, frames)[:, :length]
    elif film.footage.sounds and frames:  # an edit's windows share one grid, so they decode with no joins
        latents = -(-length // SAMPLES_PER_LATENT) + REACH
        sound = _cut(decode(Timeline(film).sound()[..., :latents]), 0, length)
    else:
        sound = torch.zeros(2, length)  # none of it is heard
    if broken := int((~sound.isfinite()).sum()):
        note(f"Warning: {broken:,} sound samples decoded to NaN or infinity and were silenced.")
    return sound.nan_to_num_(0, 0, 0)


def _joined_sound(decode: DecodeSound, film: Film, frames: int) -> Tensor:
    """Decodes and joins the sound of each segment that starts within the film's first `frames`."""
    starts = [start for start in film.starts if start < frames]
    end = sum(segment.new_frames for segment in film.segments[: len(starts)])
    sound = torch.empty(2, samples_in(end))
    cuts, rise = {film.starts[scene.start] for scene in film.scenes[1:]}, torch.from_numpy(CUT_RISE)
    for start, segment in zip(starts, film.segments, strict=False):
        # Cut at the film's own positions: rounding each segment's length would drift.
        stop = start + segment.new_frames
        part = sound[:, samples_in(start) : samples_in(stop)]
        if film.soundtrack is not None and start >= film.soundtrack.start:
            part[:] = torch.from_numpy(film.soundtrack.during(start, segment.new_frames))
            continue
        whole, hidden = decode(segment.latents.audio), samples_in(segment.overlap)
        part[:] = _cut(whole, hidden, part.shape[1])
        if start in cuts:
            part[:, :CUT_FADE] *= rise
        if stop in cuts:  # its latents may end a little before its last frame does
            part[:, : whole.shape[1] - hidden][:, -CUT_FADE:] *= rise.flip(0)
    if film.soundtrack is not None and film.soundtrack.start in cuts.intersection(starts):
        sound[:, samples_in(film.soundtrack.start) :][:, :CUT_FADE] *= rise
    if film.loops and film.soundtrack is None and end == film.frames:
        # A lap is no whole number of latents, so its end fades into the hidden sound that leads to its start.
        first = film.segments[0]
        lead = _cut(decode(first.latents.audio), samples_in(first.overlap) - _LOOP_FADE, _LOOP_FADE)
        sound[:, -_LOOP_FADE:].lerp_(lead, torch.linspace(0, 2, _LOOP_FADE).clamp(max=1))
    return sound


def to_levels(frame: Tensor) -> Tensor:
    """Converts a frame in 0 to 1 to 8-bit levels on the CPU."""
    return (frame * 255).round_().to(torch.uint8).contiguous().cpu()


def _cut(sound: Tensor, start: int, length: int) -> Tensor:
    part = sound[:, start : start + length].to("cpu", torch.float32)
    return F.pad(part, (0, length - part.shape[1]))
