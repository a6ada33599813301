"""Plays a generated transition between the user's own videos, whose frames and samples stay as they are."""

import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from ..base.reporting import no_notes
from ..diffusion.geometry import SAMPLE_RATE
from .container import Stored
from .footage import Footage
from .footage_tracks import Packets, stored_packets
from .sound import Track, stream_sound, track_from_array
from .soundtrack import ease_into
from .video import Frame, Video

_HEARD = Fraction(1, 50)  # seconds of each video's sound beside the film, which is more than easing looks at
_MOST_SHORTFALL = Fraction(1, 10)  # seconds by which a sound may stop early: a few packets of a codec


@dataclass(frozen=True, eq=False, kw_only=True)
class BridgedFootage(Footage):
    """The user's two videos, with the gap between them that a generated transition fills.

    Where the film comes first, nothing of `video` is picked, and it only gives the result its format.
    """

    gap: tuple[Fraction, Fraction]  # in which the film's sound is heard. The second video starts at its end
    after: Footage | None  # the second video, at this one's size and rate

    def end(self, film_frames: int) -> Fraction:
        return self.trimmed_to or self.gap[1] + (self.after.seconds if self.after else 0)

    def has_steady_ends(self) -> bool:
        return super().has_steady_ends() and (self.after is None or self.after.has_steady_ends())

    def own_packets(self) -> Packets:
        later, second = self._later, self._copied_after
        with closing(super().own_packets()) as first:
            yield from takewhile(lambda packet: (packet.pts or 0) * packet.time_base < later, first)
        if second is not None:
            yield from stored_packets(second._replace(origin=second.origin - later))

    def mix(
        self, film_sound: NDArray[np.float32], part: range, rate: int = SAMPLE_RATE, layout: str = "stereo"
    ) -> Generator[NDArray[np.float32], None, None]:
        start, stop = (round(time * rate) for time in self.gap)
        made = track_from_array(self._eased(film_sound, rate, layout), rate, "The new sound", layout)
        stretches = (self._first_track, 0, start), (made, start, stop), (self._second_track, stop, part.stop)
        for track, first, last in stretches:
            begins = max(first, part.start)
            count = min(last, part.stop) - begins
            if count > 0:
                yield from stream_sound(track, Fraction(begins - first, rate), count, rate, layout)

    @property
    def _later(self) -> int:
        """The whole seconds added to the second video's timestamps, so that it plays after the first."""
        return math.ceil(self.video.time_range.start + self.seconds)

    @property
    def _copied_after(self) -> Stored | None:
        """Where the second video is stored, if it can be joined to the first without encoding it again."""
        if self.after is None or self.after.video.inventory is None or self.video.inventory is None:
            return None
        forms = {
            (own.picture.codec, own.profile, own.pixels, own.signal)
            for own in (self.video.inventory, self.after.video.inventory)
        }
        # Two FFV1 files may have other settings in their headers, and encoding it again loses nothing.
        return self.after.video.stored if len(forms) == 1 and forms.pop()[0] != "ffv1" else None

    @property
    def _first_track(self) -> Track | None:
        """The sound track of the video before a transition, or None if it is silent.

        A silent one has a track of which nothing is picked, for its format.
        """
        track = self.video.track
        return track if track is not None and track.time_range.seconds != 0 else None

    @property
    def _second_track(self) -> Track | None:
        return self.after.video.track if self.after else None

    def _eased(self, film_sound: NDArray[np.float32], rate: int, layout: str) -> NDArray[np.float32]:
        """Returns a generated transition's sound, smoothed at both ends to meet the videos without a click."""

        def read(track: Track | None, first: Fraction, count: int) -> NDArray[np.float32]:
            return np.concatenate([*stream_sound(track, first, count, rate, layout)], axis=1)

        start, stop = (round(time * rate) for time in self.gap)
        before, after = min(start, round(_HEARD * rate)), round(_HEARD * rate)
        made = track_from_array(film_sound, self.film_sample_rate, "The new sound") if self.sounds else None
        sound = read(made, Fraction(start - before, rate) - self.origin, before + stop - start + after)
        if before:
            sound[:, :before] = read(self._first_track, Fraction(start - before, rate), before)
            ease_into(sound[:, :-after][:, ::-1], stop - start, rate)
        if self.after is not None:
            sound[:, -after:] = read(self._second_track, Fraction(0), after)
            ease_into(sound[:, before:], stop - start, rate)
        return sound[:, before:-after]

    def _frames(self, film_frames: int) -> Generator[tuple[Fraction, Frame | None], None, None]:
        resumes, half = self.gap[1], 1 / (2 * self.video.rate)
        with closing(super()._frames(film_frames)) as frames:
            yield from takewhile(lambda frame: frame[0] < resumes - half, frames)
        if self.after is None:
            return
        later, is_copied = self._later, self._copied_after is not None
        with closing(self.after.own_frames()) as own:
            for time, frame in own:
                if self.trimmed_to and resumes + time >= self.trimmed_to - half:
                    return
                moved = replace(frame, start=frame.start + later, end=frame.end + later)
                yield resumes + time, replace(moved, is_as_stored=frame.is_as_stored and is_copied)


def sound_end(video: Video, seconds: Fraction) -> Fraction:
    """Finds where a video's sound ends, which may be a little before its picture's `seconds`."""
    if video.track is None:
        return seconds
    zero, end = video.track.time_range.start, Fraction(0)
    with closing(video.track.blocks(zero + seconds - 2 * _MOST_SHORTFALL, no_notes)) as blocks:
        for block in blocks:
            end = block.end - zero
            if end >= seconds:
                return seconds
    return end if seconds - end <= _MOST_SHORTFALL and end > 0 else seconds
