"""The frame grid, the canvas rules and the latent shapes that follow from them."""

import math
from dataclasses import dataclass

from ..base.reporting import H3Error

FPS = 24
SAMPLE_RATE = 32_000
SAMPLES_PER_LATENT = 800
SOUND_LATENT_RATE = SAMPLE_RATE // SAMPLES_PER_LATENT
VIDEO_CHANNELS = 24
AUDIO_CHANNELS = 32

CELL = 16  # pixels to a side of one latent cell
PATCH = 2  # cells to a side of one DiT row
CANVAS_STEP = CELL * PATCH
VIDEO_ROW = VIDEO_CHANNELS * PATCH**2  # the values in one row of the picture
MAX_SIDE = 8192
MAX_RATIO = 4
OFFICIAL_SHORT_EDGE = 768
OFFICIAL_AREA = 768 * 1344

LATENT_SPANS = (1, 4, 4, 4, 4)  # frames that each latent of a group covers
GROUP_FRAMES = sum(LATENT_SPANS)
GROUP_LATENTS = len(LATENT_SPANS)
PICTURE_FRAMES = 1  # H3-Image's one length. It has no sound
STILL_FRAMES = 5
DEFAULT_FRAMES = 124
MIN_TRAINED_FRAMES = 107
MAX_TRAINED_FRAMES = 362
MAX_FRAMES = 1450
DEFAULT_OVERLAP = STILL_FRAMES + GROUP_FRAMES  # the frames that a continuation repeats
MAX_OVERLAP = MAX_TRAINED_FRAMES - GROUP_FRAMES


def frames_in(latents: int) -> int:
    """Returns how many frames the first `latents` video latents cover."""
    groups, rest = divmod(latents, GROUP_LATENTS)
    return groups * GROUP_FRAMES + sum(LATENT_SPANS[:rest])


def latent_at(frame: int) -> int:
    """Returns the index of the video latent that covers this frame."""
    groups, rest = divmod(frame, GROUP_FRAMES)
    return groups * GROUP_LATENTS + math.ceil(rest / LATENT_SPANS[-1])


def sound_latent_at(frame: int) -> int:
    """Returns the index of the sound latent that starts nearest to this frame, up to 8 ms away."""
    return round(frame * SOUND_LATENT_RATE / FPS)


def grid_floor(frames: int) -> int:
    return frames - (frames - STILL_FRAMES) % GROUP_FRAMES


def grid_ceil(frames: int) -> int:
    return frames + (STILL_FRAMES - frames) % GROUP_FRAMES


def samples_in(frames: int, rate: int = SAMPLE_RATE) -> int:
    return round(frames * rate / FPS)


def describe_frames(frames: int) -> str:
    return f"{frames} ({frames / FPS:.2f} s)"


def frames_for_seconds(seconds: float) -> int:
    """Returns the smallest frame count on the 17k+5 grid that lasts `seconds`."""
    # Our messages print two decimals, and a duration copied from one must give the same clip back.
    longest = round(MAX_FRAMES / FPS, 2)
    if not 0 < seconds <= longest:
        raise H3Error(f"{seconds:g} seconds is out of range: use more than 0 and at most {longest}.")
    return grid_ceil(math.ceil((seconds - 0.005) * FPS))


def check_grid(frames: int, allow_untrained_length: bool = False) -> None:
    """Refuses a frame count that is out of range or off the 17k+5 grid. Each that it suggests will run."""
    if not STILL_FRAMES <= frames <= MAX_FRAMES:
        raise H3Error(
            f"{frames} frames is out of range: one pass makes {STILL_FRAMES} to {MAX_FRAMES}, and H3 was "
            f"trained on {MIN_TRAINED_FRAMES} to {MAX_TRAINED_FRAMES}."
        )
    if frames == grid_floor(frames):
        return
    if allow_untrained_length or MIN_TRAINED_FRAMES < frames < MAX_TRAINED_FRAMES:
        remedy = f"{describe_frames(grid_floor(frames))} or {describe_frames(grid_ceil(frames))}"
    elif frames < MIN_TRAINED_FRAMES:
        remedy = f"{describe_frames(MIN_TRAINED_FRAMES)}, the shortest clip that H3 was trained on"
    else:
        remedy = f"{describe_frames(MAX_TRAINED_FRAMES)}, the longest clip that H3 was trained on"
    raise H3Error(f"{frames} frames is not on H3's 17k+5 grid: use {remedy}.")


def check_frames(frames: int, allow_untrained_length: bool = False) -> None:
    check_grid(frames, allow_untrained_length)
    trained = frames == STILL_FRAMES or MIN_TRAINED_FRAMES <= frames <= MAX_TRAINED_FRAMES
    if not trained and not allow_untrained_length:
        raise H3Error(
            f"{frames} frames is outside the lengths H3 was trained on: use "
            f"{describe_frames(MIN_TRAINED_FRAMES)} to {describe_frames(MAX_TRAINED_FRAMES)}, or "
            f"{STILL_FRAMES} for a still. To try it anyway, set allow_untrained_length "
            "(--allow-untrained-length on the command line)."
        )


def overlap_of(frames: int, cut: bool = False) -> int:
    """Checks and returns how many frames a join of two clips repeats: the overlap, or 0 for a cut."""
    if cut:
        return 0
    if not STILL_FRAMES <= frames <= MAX_OVERLAP:
        hint = "" if frames else " For a hard cut, set cut (--cut on the command line)."
        raise H3Error(
            f"An overlap of {frames} frames is out of range: use {STILL_FRAMES} to {MAX_OVERLAP}.{hint}"
        )
    if frames != grid_floor(frames):
        raise H3Error(
            f"An overlap of {frames} frames is not on H3's 17k+5 grid: "
            f"use {grid_floor(frames)} or {grid_ceil(frames)}."
        )
    return frames


def check_side(name: str, pixels: int) -> None:
    if not CANVAS_STEP <= pixels <= MAX_SIDE:
        raise H3Error(f"A {name} of {pixels} is out of range: use {CANVAS_STEP} to {MAX_SIDE} pixels.")
    if spare := pixels % CANVAS_STEP:
        below = pixels - spare
        raise H3Error(
            f"A {name} of {pixels} is not a multiple of {CANVAS_STEP}: use {below} or {below + CANVAS_STEP}. "
            "For a file of any size, set size when you save it (--size WxH on the command line)."
        )


def check_ratio(subject: str, width: float, height: float) -> None:
    if not (0 < width <= height * MAX_RATIO < math.inf and height <= width * MAX_RATIO):
        raise H3Error(
            f"{subject} is {width:g}×{height:g}, but H3 takes shapes from 1:{MAX_RATIO} to {MAX_RATIO}:1. "
            "Use one within that range."
        )


def parse_ratio(text: str) -> float:
    try:
        width, height = (float(part) for part in text.split(":"))
    except ValueError:
        raise H3Error(f"{text!r} is not an aspect ratio: write it as width:height, such as 16:9.") from None
    check_ratio("The aspect ratio", width, height)
    return width / height


def nearest_side(pixels: float) -> int:
    return max(CANVAS_STEP, round(pixels / CANVAS_STEP) * CANVAS_STEP)


@dataclass(frozen=True)
class Canvas:
    width: int
    height: int

    def __post_init__(self) -> None:
        check_side("width", self.width)
        check_side("height", self.height)

    def __str__(self) -> str:
        return f"{self.width}×{self.height}"

    def halved(self) -> "Canvas":
        """Returns the picture size with half the width and height, rounded up to whole patches."""
        return Canvas(*(math.ceil(side / 2 / CANVAS_STEP) * CANVAS_STEP for side in (self.width, self.height)))

    @classmethod
    def for_ratio(cls, ratio: float, megapixels: float = 0) -> "Canvas":
        """Returns the canvas of this aspect ratio and area; with no area, H3's own size for the ratio."""
        if not 0 <= megapixels <= MAX_SIDE**2 / 1e6:
            raise H3Error(f"{megapixels:g} megapixels is out of range: use 0 for H3's own size, or about 1.")
        area = megapixels * 1e6 or min(OFFICIAL_AREA, OFFICIAL_SHORT_EDGE**2 * max(ratio, 1 / ratio))
        return cls(nearest_side(math.sqrt(area * ratio)), nearest_side(math.sqrt(area / ratio)))


def choose_canvas(width: int, height: int, ratio: float, megapixels: float = 0) -> Canvas:
    """Returns the checked canvas for a width and a height. A side given as 0 follows `ratio`."""
    if not width and not height:
        return Canvas.for_ratio(ratio, megapixels)
    for name, side in ("width", width), ("height", height):
        if side:
            check_side(name, side)
    canvas = Canvas(width or nearest_side(height * ratio), height or nearest_side(width / ratio))
    if width and height:
        check_ratio("The canvas", width, height)
    return canvas


@dataclass(frozen=True)
class ClipShape:
    canvas: Canvas
    frames: int

    def __post_init__(self) -> None:
        if not self.is_picture:
            check_frames(self.frames, allow_untrained_length=True)

    def __str__(self) -> str:
        if self.is_picture:
            return f"{self.canvas}, a picture"
        return f"{self.canvas}, {self.frames} frames ({self.frames / FPS:.2f} s)"

    @property
    def is_picture(self) -> bool:
        """Whether this is the shape of a still from H3-Image: one latent frame, and no sound latents."""
        return self.frames == PICTURE_FRAMES

    @property
    def video_latent(self) -> tuple[int, int, int, int, int]:
        latents = latent_at(self.frames - 1) + 1
        return 1, VIDEO_CHANNELS, latents, self.canvas.height // CELL, self.canvas.width // CELL

    @property
    def audio_latent(self) -> tuple[int, int, int, int]:
        return 1, AUDIO_CHANNELS, 2, 0 if self.is_picture else sound_latent_at(self.frames)

    @property
    def rows(self) -> int:
        """The number of rows that the clip's own video and audio add to the packed sequence."""
        return math.prod(self.video_latent[2:]) // PATCH**2 + math.prod(self.audio_latent[2:])
