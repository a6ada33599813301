"""One clip of a finished film, to be made again in its place."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..base.errors import H3Error
from ..base.progress import Note
from ..diffusion.geometry import FPS
from ..diffusion.sampler_settings import SamplerSettings
from ..media.sound import Sound
from ..media.soundtrack import lay

if TYPE_CHECKING:  # the command line plans a shot before it imports torch
    from ..media.film import Film, Segment


@dataclass(frozen=True, eq=False)
class Redo:
    film: "Film"
    index: int
    notes: tuple[str, ...] = ()

    @property
    def segment(self) -> "Segment":
        return self.film.segments[self.index]

    @property
    def held(self) -> tuple[int, int]:
        """How many frames at the clip's start and at its end are shared with its neighbours, and must stay."""

        def shared(index: int) -> int:
            segment = self.film.segments[index]
            is_joined = segment.continues if index else self.film.loops
            return segment.overlap if is_joined else 0

        return shared(self.index), shared((self.index + 1) % len(self.film.segments))

    def check(self, frames: int, has_first_frame: bool, has_last_frame: bool, sound: Sound | None) -> None:
        name, tail, hidden = f"Clip {self.index + 1}", self.held[1], self.segment.overlap
        if not self.film.latents.video.any():
            raise H3Error("The film to redo is empty. Take it from a sampler, or from a saved latents file.")
        if hidden + tail >= frames:
            raise H3Error(
                f"{name} shares {hidden} frames with the clip before and {tail} with the next, which leaves "
                f"nothing of its {frames} to make. Make it longer."
            )
        if has_first_frame and hidden:
            raise H3Error(f"{name} starts on another clip's end. Remove the first frame.")
        if has_last_frame and tail:
            raise H3Error(f"{name} must end as it does, since the next goes on from it. Remove the last frame.")
        own = self.film.soundtrack
        if sound is not None and (own is None or lay(own, sound, self.film.frames) is not own):
            raise H3Error(
                "A clip is redone against the film's own soundtrack, if it has one, and this is another sound. "
                "Remove the soundtrack."
            )

    def report(self, frames: int) -> list[str]:
        """Returns the lines that tell the user what redoing the clip at this length does to the film."""
        start, segment, (head, tail) = self.film.starts[self.index], self.segment, self.held
        stop = start + frames - segment.overlap
        lines = [
            *self.notes,
            f"Clip {self.index + 1} is made again, from {start / FPS:.2f} to {stop / FPS:.2f} s.",
        ]
        if head:
            lines.append("It goes on from the clip before.")
        if tail:
            lines.append(f"Its last {tail} frames stay as they are, since the next clip goes on from them.")
        is_last = self.index == len(self.film.segments) - 1
        if (longer := stop - start - segment.new_frames) and not is_last:
            moved = f"The clips after it start {abs(longer) / FPS:.2f} s {'later' if longer > 0 else 'earlier'}"
            is_sung = self.film.soundtrack_of(self.index) is not None
            lines.append(f"{moved}{', under another part of the soundtrack' if is_sung else ''}.")
        return lines

    def review(self, prompt: str | None, sampler: SamplerSettings, frames: int, note: Note) -> None:
        """Checks a redo against the sampler's settings, and notes if the clip may come out the same."""
        if sampler.denoise < 1 and frames != self.segment.latents.clip_shape().frames:
            raise H3Error(f"A denoise of {sampler.denoise:g} starts from the old clip. Keep the clip's length.")
        old = self.film.clip_settings[self.index]
        if (old.get("prompt"), old.get("seed")) == (prompt, sampler.seed):
            note(f"This prompt and seed made clip {self.index + 1}, so it may come out the same.")
