"""Carries a video of any frame rate through the model, which knows only 24 fps, with even motion.

The pace is the number of the model's frames in a second of the video. The model takes them for 24 fps, so the
sound that it hears and makes is stretched to match.
"""

import math
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace
from fractions import Fraction

import av
import av.filter
import numpy as np
from numpy.typing import NDArray

from ..base.reporting import Note
from ..diffusion.geometry import FPS, MAX_FRAMES, SAMPLE_RATE
from .pixels import Pixels, filter_graph
from .sound import Sound, Track, read_sound, stream_sound, track_from_array
from .time_range import MAX_START_SECONDS, WHOLE
from .video import Frame, Video, resample, slot_at, video_seconds

OWN_PACE = Fraction(FPS)
_SLOWEST, _FASTEST = 16, 32  # of the rates that pass frame for frame
_UNHEARD = 0.005  # a change of pitch this small, as for 23.976 fps, is better than cutting the sound up
# atempo's window follows the rate that it is told. This one gives 32 ms, which keeps it within a frame.
_TEMPO_RATE = 24_000
_TEMPO_LEAD, _TEMPO_TAIL = 128, 4096  # samples by which it runs early, and that it may leave out at the end
_INTERPOLATION = "mi_mode=mci:mc_mode=aobmc:me_mode=bidir:scd=none"
_STEPS = 64  # into which the time between two frames is divided


def pace_of(rate: Fraction) -> Fraction:
    """Chooses how many frames the 24 fps model gets for each second of a video, so that motion stays even.

    That is the video's frame rate itself, or a whole fraction or multiple of it near 24.
    """
    if rate < _SLOWEST:
        return rate * round(FPS / rate)
    return rate / math.ceil(rate / _FASTEST)


def describe_pace(video: Video, pace: Fraction, makes_sound: bool) -> str:
    """Returns the note on how a video that is not at 24 fps passes through the model."""
    if pace != pace_of(video.rate):
        return f"{video.name}: resampled from {float(video.rate):.5g} to {float(pace):.5g} fps."
    how = "every frame"
    if pace < video.rate:
        how = f"one frame in {video.rate / pace}, and those between are interpolated"
    elif pace > video.rate:
        how = f"each frame {pace / video.rate} times"
    line = f"{video.name}: at {float(video.rate):.5g} fps, the model takes {how}."
    if makes_sound and abs(pace / FPS - 1) >= _UNHEARD:
        return f"{line} The new sound is played at {float(pace / FPS):.0%} of its speed, at the same pitch."
    return line


def paced_video(video: Video, pace: Fraction, laps: tuple[Fraction, ...] = (Fraction(0),)) -> Video:
    """Returns a video's picture as the model sees it, at 24 fps. It plays once from each time in `laps`.

    Each of the model's frames is the one on display at its moment, and the last stands still for good.
    """

    def placed(since: Fraction, note: Note) -> Generator[Frame, None, None]:
        for lap in laps:
            shift = round(lap * video.rate) * pace / video.rate
            with closing(video.picked_frames(max(since - lap, Fraction(0)), note)) as own:
                for time, frame in own:
                    slot = math.ceil(video.position(time, pace) + shift)
                    yield replace(frame, start=Fraction(slot, FPS), end=Fraction(MAX_START_SECONDS))

    def frames(moment: Fraction, note: Note) -> Generator[Frame, None, None]:
        first = slot_at(moment)
        with closing(placed(first / pace - 1 / video.rate, note)) as own:
            for slot, frame in enumerate(resample(own, Fraction(first, FPS)), start=first):
                yield replace(frame, start=Fraction(slot, FPS), end=Fraction(slot + 1, FPS))

    return replace(video, rate=OWN_PACE, frames=frames, track=None, time_range=WHOLE, stored=None)


def paced_sound(track: Track, frames: int, pace: Fraction) -> Sound:
    """Reads a video's sound for a number of frames, time-stretched to match its 24 fps form."""
    sound = read_sound(track, round(frames * SAMPLE_RATE / pace))
    return replace(sound, samples=stretched(sound.samples, pace / FPS))


def paced_clip(video: Video, pace: Fraction) -> Video:
    """Returns a guide video with its sound, retimed to the 24 fps at which the model works."""
    seen = paced_video(video, pace).trimmed(0, float(video_seconds(video) * pace / FPS))
    notes = (*video.notes, describe_pace(video, pace, makes_sound=False))
    return replace(seen, track=video.track and paced_track(video.track, pace), notes=notes)


def paced_track(track: Track, pace: Fraction) -> Track:
    """Returns a sound track cut to a clip's length, and time-stretched to the model's 24 fps."""
    sound = paced_sound(track, MAX_FRAMES, pace)
    return replace(track_from_array(sound.samples, SAMPLE_RATE, track.name), notes=sound.notes)


def stretched(samples: NDArray[np.float32], factor: Fraction) -> NDArray[np.float32]:
    """Makes [2, samples] of sound at 32 kHz last `factor` times as long, at the same pitch."""
    count = round(samples.shape[1] * factor)
    if factor == 1 or not count:
        return samples
    if abs(factor - 1) < _UNHEARD:
        track = track_from_array(samples, round(SAMPLE_RATE / factor), "The sound")
        return np.concatenate([*stream_sound(track, Fraction(0), count, SAMPLE_RATE, "stereo")], axis=1)
    graph = av.filter.Graph()
    source = graph.add("abuffer", f"sample_rate={_TEMPO_RATE}:sample_fmt=flt:channel_layout=stereo")
    graph.link_nodes(source, graph.add("atempo", str(float(1 / factor))), graph.add("abuffersink")).configure()
    padded = np.pad(samples, ((0, 0), (_TEMPO_LEAD, _TEMPO_TAIL)), "reflect")
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(padded.T).reshape(1, -1), "flt", "stereo")
    frame.sample_rate, frame.pts = _TEMPO_RATE, 0
    graph.push(frame)
    graph.push(None)
    pieces = []
    with suppress(av.EOFError):
        while True:
            pieces.append(graph.pull().to_ndarray().reshape(-1, 2))
    return np.ascontiguousarray(np.concatenate(pieces)[:count].T, np.float32)


def between(before: Pixels, after: Pixels, share: Fraction) -> Pixels:
    """Interpolates the frame that lies `share` of the way from one to the next, by following their motion."""
    if share < Fraction(1, 2):  # the filter makes a frame at every multiple of the share
        before, after, share = after, before, 1 - share
    height, width = before.shape[:2]
    step = min(round(share * _STEPS), _STEPS - 1)
    graph = filter_graph(
        f"video_size={width}x{height}:pix_fmt=yuv444p:time_base=1/{_STEPS}",
        ("minterpolate", f"fps={_STEPS}/{step}:{_INTERPOLATION}"),
    )
    white = np.iinfo(before.dtype).max
    level = np.float32(white / 255)
    # The filter has only 8-bit YUV. What that rounds away is blended in place, so that no banding flickers.
    frames, rest = [], np.zeros(before.shape, np.float32)
    for pixels, weight in (before, 1 - share), (after, share):
        levels = np.ascontiguousarray(np.rint(pixels / level), np.uint8)
        frames.append(av.VideoFrame.from_ndarray(levels, "rgb24").reformat(format="yuv444p"))
        rest += float(weight) * (pixels - level * frames[-1].to_ndarray(format="rgb24"))
    for index, frame in enumerate((*frames, frames[-1])):  # it works one frame behind
        frame.pts = index * _STEPS
        graph.vpush(frame)
    graph.vpull()
    made: Pixels = np.rint(level * graph.vpull().to_ndarray(format="rgb24") + rest).clip(0, white)
    return made.astype(before.dtype)
