"""The packed sequence: text, conditions, audio and video as rows, each with a position and a role."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .geometry import FPS, PATCH, SOUND_LATENT_RATE, frames_in
from .latents import NO_MASKS, Condition, Latents, Masks
from .schedule import Sigmas

CONDITION_TIMESTEP = 0.999  # visual conditions carry a trace of noise
_TICKS_PER_FRAME = SOUND_LATENT_RATE / FPS  # the time axis counts audio latents
_SPACE_EXTENT = 32  # the length of a square canvas's side on the y and x axes

CUBE_SIDE = 4
TILE_ROWS = CUBE_SIDE**3
_EMPTY = -1


class Tag(IntEnum):
    VIDEO = 0
    TEXT = 1
    AUDIO = 2


class Clock(IntEnum):
    """The index that says which timestep a token runs on: the video's, the audio's or a condition's."""

    VIDEO = 0
    AUDIO = 1
    VISUAL_CONDITION = 2
    AUDIO_CONDITION = 3


class Clocks(NamedTuple):
    """The values from which each token's timestep is worked out at a given noise level.

    There are usually four timesteps: the video's, the audio's and their conditions'. Masks add more.
    """

    video: tuple[float, ...] = ()  # the picture's mask values below 1
    audio: tuple[float, ...] = (1.0,)  # all of the sound's. The first is `Clock.AUDIO`'s
    conditions: tuple[float, float] = (CONDITION_TIMESTEP, 1.0)  # the least timesteps of pictures and sounds

    @classmethod
    def of(cls, masks: Masks) -> "Clocks":
        video, audio = ([1.0] if rows is None else rows.unique().tolist() for rows in masks.of_rows())
        return cls(tuple(value for value in video if value != 1), tuple(audio))


USUAL_CLOCKS = Clocks()


def timesteps(sigmas: Sigmas, clocks: Clocks = USUAL_CLOCKS) -> tuple[float, ...]:
    """Returns the timesteps for one model call: the video's, the audio's and those of their conditions.

    There is one for each `Clock`, and then one for each level that a mask adds.
    """
    video, audio = 1 - sigmas.video, 1 - sigmas.audio
    conditions = max(video, clocks.conditions[0]), max(audio, clocks.conditions[1])
    pictures = (min(1 - value * sigmas.video, max(video, CONDITION_TIMESTEP)) for value in clocks.video)
    sound, *sounds = (1 - value * sigmas.audio for value in clocks.audio)
    return video, sound, *conditions, *pictures, *sounds


def video_rows(latent: Tensor) -> Tensor:
    return rearrange(latent, "1 c t (h y) (w x) -> (t h w) (c y x)", y=PATCH, x=PATCH)


def video_from_rows(rows: Tensor, shape: Sequence[int]) -> Tensor:
    pattern = "(t h w) (c y x) -> 1 c t (h y) (w x)"
    return rearrange(rows, pattern, t=shape[2], h=shape[3] // PATCH, y=PATCH, x=PATCH)


def audio_rows(latent: Tensor) -> Tensor:
    return rearrange(latent, "1 c side a -> (side a) c")


def audio_from_rows(rows: Tensor) -> Tensor:
    return rearrange(rows, "(side a) c -> 1 c side a", side=2)


class Span(NamedTuple):
    """The tokens of one latent, and their offset in the transformer's input sequence."""

    start: int
    values: Tensor

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + len(self.values))


@dataclass(frozen=True, eq=False)
class Packed:
    positions: Tensor  # [rows, 3] as (t, y, x), on the CPU
    roles: Tensor  # [rows], clock × 3 + tag, on the CPU: picks a row's modulation
    video: list[Span]  # the clip's own comes last
    audio: list[Span]
    clocks: Clocks = USUAL_CLOCKS


def pack(
    text_tags: Tensor, conditions: Sequence[Condition], latents: Latents, masks: Masks = NO_MASKS
) -> Packed:
    """Packs the DiT's sequence: text, anchored conditions, references, and then the clip's audio and video."""
    sequence = _Builder(text_tags)
    references = [condition for condition in conditions if condition.frame is None]
    time = float(len(text_tags))
    clip_start = time + sum(_duration(reference) for reference in references)

    for anchored in conditions:
        if anchored.frame is not None:
            start = clip_start + anchored.frame * _TICKS_PER_FRAME
            sequence.add_video(anchored.video, start, Clock.VISUAL_CONDITION)
            sequence.add_audio(anchored.audio, start, Clock.AUDIO_CONDITION, beside=latents.video)
    for reference in references:
        picture = latents.video if reference.video is None else reference.video
        sequence.add_audio(reference.audio, time, Clock.AUDIO_CONDITION, beside=picture)
        sequence.add_video(reference.video, time, Clock.VISUAL_CONDITION)
        time += _duration(reference)
    sequence.add_audio(latents.audio, clip_start, Clock.AUDIO, beside=latents.video)
    sequence.add_video(latents.video, clip_start, Clock.VIDEO)

    roles = torch.cat(sequence.roles)
    clocks = Clocks.of(masks)
    video, audio = masks.of_rows()
    if video is not None:
        added = len(Clock) + torch.searchsorted(video.new_tensor(clocks.video), video)
        roles[sequence.video[-1].rows] = added.where(video != 1, Clock.VIDEO) * len(Tag) + Tag.VIDEO
    if audio is not None:
        order = torch.searchsorted(audio.new_tensor(clocks.audio), audio)
        added = len(Clock) + len(clocks.video) + order - 1
        roles[sequence.audio[-1].rows] = added.where(order > 0, Clock.AUDIO) * len(Tag) + Tag.AUDIO
    return Packed(torch.cat(sequence.positions).float(), roles, sequence.video, sequence.audio, clocks)


def condition_rows(conditions: Sequence[Condition]) -> int:
    """Returns how many rows these conditions add to the packed sequence at every step."""
    visual = sum(math.prod(c.video.shape[2:]) // PATCH**2 for c in conditions if c.video is not None)
    return visual + sum(math.prod(c.audio.shape[2:]) for c in conditions if c.audio is not None)


def clip_starts(rows: int, latents: Latents) -> tuple[int, int]:
    """Returns where the clip's own audio and video tokens begin, at the end of a sequence of `rows`."""
    picture = rows - condition_rows([Condition(latents.video)])
    return picture - condition_rows([Condition(audio=latents.audio)]), picture


def _duration(reference: Condition) -> float:
    sound = 0 if reference.audio is None else reference.audio.shape[-1]
    if reference.video is None:
        return sound
    latents = reference.video.shape[2]
    return max(sound, 1 if latents == 1 else frames_in(latents) * _TICKS_PER_FRAME)


def _count(length: int) -> Tensor:
    return torch.arange(length, dtype=torch.float64, device="cpu")


def _space_axes(video: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the patches' y and x positions: centred, and scaled so that every canvas has the same area."""
    height, width = video.shape[-2:]
    unit = _SPACE_EXTENT / math.sqrt(height * width)
    y, x = (_SPACE_EXTENT / 2 + unit * (PATCH * _count(side // PATCH) - side / 2) for side in (height, width))
    return y, x


class _Builder:
    def __init__(self, text_tags: Tensor) -> None:
        origin = _count(1)
        self.positions = [torch.cartesian_prod(_count(len(text_tags)), origin, origin)]
        self.roles = [Clock.VIDEO * len(Tag) + text_tags.to("cpu", torch.long)]
        self.video: list[Span] = []
        self.audio: list[Span] = []

    def add_video(self, latent: Tensor | None, start: float, clock: Clock) -> None:
        if latent is not None:
            frames = torch.tensor([frames_in(k) for k in range(latent.shape[2])], device="cpu").double()
            positions = torch.cartesian_prod(start + frames * _TICKS_PER_FRAME, *_space_axes(latent))
            self.video.append(Span(self._append(positions, clock, Tag.VIDEO), video_rows(latent)))

    def add_audio(self, latent: Tensor | None, start: float, clock: Clock, beside: Tensor) -> None:
        """Appends a sound's tokens to the transformer's input, with their positions for RoPE.

        Its two channels lie on the left and right edges of the picture `beside`.
        """
        if latent is not None:
            edges = _space_axes(beside)[1][[0, -1]]
            positions = torch.cartesian_prod(edges, _count(1), start + _count(latent.shape[-1])).flip(1)
            self.audio.append(Span(self._append(positions, clock, Tag.AUDIO), audio_rows(latent)))

    def _append(self, positions: Tensor, clock: Clock, tag: Tag) -> int:
        start = sum(len(roles) for roles in self.roles)
        self.positions.append(positions)
        self.roles.append(torch.full((len(positions),), clock * len(Tag) + tag, device="cpu"))
        return start


class Tiles(NamedTuple):
    """The layout of a sequence's tokens in the tiles of FastH3's sparse attention.

    Each tile's `TILE_ROWS` slots fill from the front.
    """

    rows: Tensor  # [slots], the row in each slot, or any row in an empty one
    empty: Tensor  # the slots that hold no row
    slots: Tensor  # [rows], the slot of each row
    lengths: Tensor  # [tiles], in int32
    prefix: int  # how many tiles come before the picture's

    @classmethod
    def of(cls, packed: Packed, video_shape: Sequence[int]) -> "Tiles":
        frames, height, width = video_shape[2:]
        starts = sorted(span.start for span in (*packed.video, *packed.audio))
        return cls.cut(starts, (frames, height // PATCH, width // PATCH))

    @classmethod
    def cut(cls, starts: Sequence[int], grid: Sequence[int]) -> "Tiles":
        """Groups a sequence's tokens into the tiles that sparse attention keeps or skips whole.

        Its spans after the text begin at `starts`. The last is a picture of `grid`.
        """
        runs = [torch.arange(start, stop, device="cpu") for start, stop in pairwise([0, *starts])]
        prefix = torch.cat([F.pad(run, (0, -len(run) % TILE_ROWS), value=_EMPTY) for run in runs])
        picture = starts[-1] + torch.arange(math.prod(grid), device="cpu").view(*grid)
        padding = [edge for side in reversed(grid) for edge in (0, -side % CUBE_SIDE)]
        cubes = rearrange(
            F.pad(picture, padding, value=_EMPTY),
            "(t a) (h b) (w c) -> (t h w) (a b c)",
            **dict.fromkeys("abc", CUBE_SIDE),
        )
        tiles = torch.cat([prefix.view(-1, TILE_ROWS), cubes])
        lengths = (tiles != _EMPTY).sum(1)
        is_filled = (torch.arange(TILE_ROWS, device="cpu") < lengths[:, None]).flatten()
        in_order = tiles[tiles != _EMPTY]
        rows = torch.zeros_like(tiles).flatten().masked_scatter(is_filled, in_order)
        slots = is_filled.nonzero()[in_order.argsort(), 0]
        return cls(rows, (~is_filled).nonzero()[:, 0], slots, lengths.int(), len(tiles) - len(cubes))

    def to(self, device: torch.device) -> "Tiles":
        rows, empty, slots, lengths = (part.to(device) for part in self[:4])
        return Tiles(rows, empty, slots, lengths, self.prefix)
