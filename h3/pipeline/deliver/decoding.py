"""Decodes latents to frames and sound, a window at a time, with any H3 VAE."""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.memory import trim_heap
from ...base.reporting import Note, no_notes
from ...base.scratch import drop_mapped_pages
from ...diffusion.geometry import (
    FPS,
    GROUP_FRAMES,
    GROUP_LATENTS,
    SAMPLE_RATE,
    SAMPLES_PER_LATENT,
    STILL_FRAMES,
    Canvas,
    frames_in,
    samples_in,
)
from ...media.film import Film, Segment
from ...media.pacing import stretched
from ...media.pixels import resized
from ...media.sound import resampled
from ...media.soundtrack import Soundtrack, ease_into, fade_rise
from ...models.functional import repeat_last
from ...models.vae.audio import REACH
from ...models.vae.video import WINDOW_LATENTS, fade_in
from ..placements.timeline import Timeline

# Seven video latents to [22, height, width, 3], nominally in 0 to 1.
DecodeFrames = Callable[[Tensor], Tensor]
# [1, 32, 2, A] to [2, samples].
DecodeSound = Callable[[Tensor], Tensor]

_JOIN_FADE = 2 * SAMPLES_PER_LATENT
_JOIN_FRAMES = 2  # before a join, which that fade reaches into
_LARGE_FRAME_BYTES = 2**22  # such frames leave holes in the heap, which would add up along a clip


class ClipDecoder:
    """A video decoder that takes a whole clip better than a window at a time, as Sol-H3-VAE does."""

    def __init__(self, groups: Callable[[Tensor], Iterator[Tensor]]) -> None:
        self.groups = groups  # from a video latent to its frames, 17 at a time

    def __call__(self, latent: Tensor) -> Tensor:
        return torch.cat(list(self.groups(latent)))


def decoding_windows(latents: int, first: int = 0) -> range:
    """Returns the numbers of the windows that decode a clip of so many latents, from frame `first` on."""
    count = max(1, -(-(frames_in(latents) - STILL_FRAMES) // GROUP_FRAMES))
    return range(min(max(0, first - STILL_FRAMES) // GROUP_FRAMES, count - 1), count)


def decode_frames(decode: DecodeFrames, latent: Tensor, first: int = 0) -> Iterator[Tensor]:
    """Decodes a video latent into [height, width, 3] frames in 0 to 1, from `first` on, a window at a time."""
    if isinstance(decode, ClipDecoder):
        frames = (frame for group in decode.groups(latent) for frame in group)
        yield from (frame.clamp(0, 1) for frame in islice(frames, first, None))
        return
    total, windows = frames_in(latent.shape[2]), decoding_windows(latent.shape[2], first)
    tail = None
    for window in windows:
        part = latent[:, :, window * GROUP_LATENTS :][:, :, :WINDOW_LATENTS]
        pixels = decode(repeat_last(part, WINDOW_LATENTS))
        if tail is not None:
            fade_in(pixels, tail, dim=-4)
        start = window * GROUP_FRAMES
        is_last = window == windows[-1]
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
                if has_warned:
                    frame = frame.nan_to_num(0)
                yield frame if segment.size is None else _scaled(frame, segment.size)
            drop_mapped_pages()


def _scaled(picture: Tensor, size: Canvas) -> Tensor:
    """Scales a picture in 8-bit levels that are rounded down, as H3-Image's reference does."""
    levels = (picture * 255).byte().contiguous().cpu().numpy()
    return torch.from_numpy(resized(levels, (size.width, size.height))) / 255


def film_sound(decode: DecodeSound, film: Film, note: Note, frames: int | None = None) -> Tensor:
    """Decodes the sound of a film's first `frames`, or of all, as [2, samples] at its rate and pace."""
    frames = film.frames if frames is None else frames
    length = samples_in(frames)
    if film.footage is None or film.footage.extends:
        sound = _joined_sound(decode, film, frames)
    elif film.footage.sounds and frames:  # an edit's windows share one grid, so they decode with no joins
        latents = -(-length // SAMPLES_PER_LATENT) + REACH
        sound = _cut(decode(Timeline(film).sound()[..., :latents]), 0, length)
    else:
        return torch.zeros(2, 0)  # none of it is heard
    if broken := int((~sound.isfinite()).sum()):
        note(f"Warning: {broken:,} sound samples decoded to NaN or infinity and were silenced.")
    sound = torch.from_numpy(stretched(sound.nan_to_num_(0, 0, 0).numpy(), FPS / film.pace))
    if film.soundtrack is not None:
        sound = with_soundtrack(sound, film.soundtrack, film)
    return sound[:, : round(frames * film.sample_rate / film.pace)]


def _joined_sound(decode: DecodeSound, film: Film, frames: int) -> Tensor:
    """Decodes and joins the model's sound, in each segment that reaches into the film's first `frames`."""
    starts = [start for start in film.starts if start < frames + _JOIN_FRAMES]
    end = sum(segment.new_frames for segment in film.segments[: len(starts)])
    sound, rise = torch.zeros(2, samples_in(end)), torch.from_numpy(fade_rise())
    is_made = [_has_models_sound(film, *each) for each in zip(film.starts, film.segments, strict=True)]
    lead_of_loop = None
    for index, (start, segment) in enumerate(zip(starts, film.segments, strict=False)):
        if not is_made[index]:
            continue
        # Cut at the film's own positions: rounding each segment's length would drift.
        part = sound[:, samples_in(start) : samples_in(start + segment.new_frames)]
        whole, hidden = decode(segment.latents.audio), samples_in(segment.overlap)
        part[:] = _cut(whole, hidden, part.shape[1])
        lead = _cut(whole, max(0, hidden - _JOIN_FADE), min(hidden, _JOIN_FADE))
        if not index:
            lead_of_loop = lead
        elif film.is_bridge(index) and segment.continues:
            _leave(sound[:, : samples_in(start + segment.new_frames)], samples_in(start), lead)
        elif film.is_bridge(index - 1):
            ease_into(sound.numpy(), samples_in(start), SAMPLE_RATE)
        elif segment.continues:
            _fade_to(sound[:, : samples_in(start)], lead)
        else:
            part[:, : len(rise)] *= rise
        following = index + 1
        if following < len(is_made) and not (film.segments[following].continues and is_made[following]):
            # Its latents may end a little before its last frame does.
            ending = part[:, : whole.shape[1] - hidden][:, -len(rise) :]
            ending *= rise.flip(0)[: ending.shape[1]]
    if film.loops and lead_of_loop is not None and end == film.frames:
        _fade_to(sound, lead_of_loop)
    return sound


def _has_models_sound(film: Film, start: int, segment: Segment) -> bool:
    soundtrack = film.soundtrack
    if soundtrack is None or start < soundtrack.start:
        return True
    return bool(soundtrack.gaps_during(start, segment.new_frames))


def _fade_to(sound: Tensor, lead: Tensor) -> None:
    """Fades the end of a sound into the next segment's hidden repeat of it, which is never exact.

    The fade ends halfway, because a segment's latents may end a little before its last frame does.
    """
    count = min(sound.shape[1], lead.shape[1])
    angles = torch.linspace(0, torch.pi, count).clamp(max=torch.pi / 2)
    sound[:, -count:].lerp_(lead[:, -count:], angles.sin().square())


def _leave(sound: Tensor, join: int, lead: Tensor) -> None:
    """Smooths the start of a transition clip's sound to meet the clip before, whose samples stay as they are.

    That clip's latents may end a little before its last frame does. The bridge's hidden `lead` fills the rest.
    """
    ending = sound[:, :join][:, -lead.shape[1] :]
    missing = int((ending.flip(1).abs().sum(0).cumsum(0) == 0).sum())
    if missing:
        ending[:, -missing:] = lead[:, -missing:]
    ease_into(sound.numpy()[:, ::-1], sound.shape[1] - join + missing, SAMPLE_RATE)


def with_soundtrack(made: Tensor, soundtrack: Soundtrack, film: Film) -> Tensor:
    """Brings the model's sound to the soundtrack's rate, and lays the user's own samples over it."""
    frames, rate = round(made.shape[1] * film.pace / SAMPLE_RATE), soundtrack.rate
    total = round(frames * rate / film.pace)
    if made.any():
        sound = resampled(made.numpy(), SAMPLE_RATE, rate, total)
    else:
        sound = np.zeros((2, total), np.float32)
    soundtrack.lay_over(sound)
    if film.loops and frames == film.frames:
        count = samples_in(1, rate)
        across = np.concatenate([sound[:, -count:], sound[:, :count]], axis=1)
        ease_into(across, count, rate)
        sound[:, -count:] = across[:, :count]
    return torch.from_numpy(sound)


def to_levels(frame: Tensor) -> Tensor:
    """Converts a frame in 0 to 1 to 8-bit levels on the CPU."""
    return (frame * 255).round_().to(torch.uint8).contiguous().cpu()


def _cut(sound: Tensor, start: int, length: int) -> Tensor:
    part = sound[:, start : start + length].to("cpu", torch.float32)
    return F.pad(part, (0, length - part.shape[1]))
