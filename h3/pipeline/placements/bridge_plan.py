"""Plans a bridge: brings its two sources to one format, lays out its frames, and says what was done."""

from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction

from ...base.reporting import H3Error, no_notes
from ...diffusion.geometry import (
    FPS,
    GROUP_FRAMES,
    MAX_FRAMES,
    STILL_FRAMES,
    Canvas,
    ClipShape,
    grid_ceil,
    overlap_of,
)
from ...media.film import Film
from ...media.matching import at_rate, at_size, needs_interpolation
from ...media.pacing import OWN_PACE, describe_pace
from ...media.pictures import Fit
from ...media.soundtrack import resampling_notes
from ...media.video import Video, survey
from ...request.edit import EditSource, film_source, other_track_notes, video_source
from ...request.shot import Placement, Shot
from .bridge import Bridge
from .edit_plan import canvas_for
from .extension import after_film

FIRST, SECOND = "The first clip", "The second clip"
_MOST_STRETCH = 1.05
_CLOCK_ROUNDING = Fraction(1, 500)  # some files count time in whole milliseconds


def bridge_source(given: Film | Video) -> EditSource:
    """Checks one of the two clips to bridge."""
    if isinstance(given, Video):
        source = video_source(given)
        exact = round(source.seconds * source.rate) / source.rate
        return replace(source, seconds=exact) if abs(exact - source.seconds) <= _CLOCK_ROUNDING else source
    given.check_is_whole("bridge")
    given.check_is_sampled("bridge")
    return film_source(given)


@dataclass(frozen=True, eq=False)
class Bridging(Placement):
    """A request for a transition between two clips, before its length is known.

    Fitting it to a shot plans it.
    """

    before: EditSource
    after: EditSource
    shared: int  # the fewest frames that it holds of each
    rounds_up: bool = False  # a length that latents cannot have becomes the next that they can

    def fit(self, shot: Shot) -> Shot:
        overlap_of(self.shared)
        if shot.first_frame is not None or shot.last_frame is not None:
            raise H3Error("A bridge starts and ends on its two clips. Remove the first and the last frame.")
        if shot.sound is not None or shot.pads_sound:
            raise H3Error(
                "A bridge makes its sound from that of its two clips. Remove the soundtrack, and give it to an "
                "edit of the result."
            )
        before, (after, notes) = self.before, _conformed(self.after, self.before, shot.guide_fit)
        canvas = _canvas(before, after, shot)
        pace = OWN_PACE if before.film or after.film else before.pace
        head, new, tail = self._lengths(shot, pace)
        spare = tail - _lead_in(after)
        bridge = Bridge(
            overlap=head,
            start=before.film.frames if before.film else head,
            pace=pace,
            before=replace(before, pace=pace),
            after=replace(after, pace=pace),
            shared=self.shared,
            tail=tail,
            fits_after=not _is_alike(before.size, self.after.size),
        )
        notes[:0] = shot.canvas_notes(canvas, "the film") if before.film or after.film else ()
        shape = ClipShape(canvas, head + new + spare)
        shot = replace(shot, shape=shape, placement=bridge, spare=spare, open_lengths=None)
        notes += _format_notes(bridge, shot) + _sound_notes(bridge, shot)
        return replace(shot, placement=replace(bridge, notes=(_length_note(bridge, shot), *notes)))

    def _lengths(self, shot: Shot, pace: Fraction) -> tuple[int, int, int]:
        """Returns a transition's frame counts: those repeated from the first clip, new, and from the second."""
        head, most_head, most_tail, lead_in = self.shared, MAX_FRAMES, MAX_FRAMES, _lead_in(self.after)
        if self.before.film is not None:
            last = self.before.film.segments[-1]
            head, most_head = after_film(self.before.film, self.shared).overlap, last.overlap + last.new_frames
        if self.after.film is not None:
            most_tail = self.after.film.segments[0].reach
        tail = min(max(self.shared, grid_ceil(lead_in)), most_tail)
        fewest, most = shot.exact_limits

        def held() -> int:
            return head + tail - lead_in

        if shot.exact_seconds is None:
            if shot.shape.frames <= grid_ceil(head) + tail:
                raise H3Error(
                    f"The bridge shares {grid_ceil(head)} frames with the first clip and {tail} with the "
                    f"second, which leaves nothing of its {shot.shape.frames} to make. Use a shorter overlap, "
                    "or more frames."
                )
            return head, shot.shape.frames - held(), tail

        new = max(1, round(shot.exact_seconds * pace))
        odd = (STILL_FRAMES - held() - new) % GROUP_FRAMES
        if self.before.film is None:  # a video can be encoded from any of its frames
            head += odd
        else:
            new = self._in_groups(new, odd, least=grid_ceil(head) - head + lead_in + 1)
        if held() + new > most:
            remedy = "" if most == MAX_FRAMES else ", or set allow_untrained_length"
            raise H3Error(
                f"A bridge of {shot.exact_seconds:g} s is too long: a clip has up to {most} frames, of which "
                f"{held()} are shared with the two clips. Extend the first clip and bridge that{remedy}."
            )
        # A short bridge holds more of its clips, so that the model gets a length that it was trained on.
        while held() + new < fewest:
            can_grow = head + GROUP_FRAMES <= most_head, tail + GROUP_FRAMES <= most_tail
            if can_grow[0] and (head <= tail or not can_grow[1]):
                head += GROUP_FRAMES
            elif can_grow[1]:
                tail += GROUP_FRAMES
            else:
                break
        return head, new, tail

    def _in_groups(self, new: int, odd: int, least: int) -> int:
        """Returns a valid length for a transition that follows a clip in latent form.

        The next valid length is `odd` more than `new`.
        """
        longer = new + odd
        while longer < least:
            longer += GROUP_FRAMES
        if longer != new and not self.rounds_up:
            lengths = [f"{count / FPS:.3f}" for count in (longer - GROUP_FRAMES, longer) if count >= least]
            raise H3Error(
                f"After latents, a bridge's length changes by {GROUP_FRAMES} frames at a time. Use "
                f"{' or '.join(lengths)} s, or decode the first clip and bridge from the video."
            )
        return longer


def _lead_in(source: EditSource) -> int:
    """Counts the hidden frames that begin a film's latents, which a transition into it shows as its last."""
    return 0 if source.film is None else source.film.segments[0].overlap


def _named(size: tuple[int, int]) -> str:
    return f"{size[0]}×{size[1]}"


def _is_alike(one: tuple[int, int], other: tuple[int, int]) -> bool:
    stretch = one[0] * other[1] / (one[1] * other[0])
    return max(stretch, 1 / stretch) <= _MOST_STRETCH


def _canvas(before: EditSource, after: EditSource, shot: Shot) -> Canvas:
    film = before.film or after.film
    if film is None:
        return canvas_for(before.size, shot)
    sizes = f"{FIRST} is {_named(before.size)}, and the second is {_named(after.size)}."
    if before.film and after.film and before.size != after.size:
        raise H3Error(f"{sizes} Refine the smaller to the other's size, or decode both and bridge the videos.")
    if not _is_alike(before.size, after.size):
        raise H3Error(f"{sizes} Latents cannot change their shape, so decode them and bridge the two videos.")
    return film.canvas


def _conformed(after: EditSource, before: EditSource, fit: Fit) -> tuple[EditSource, list[str]]:
    """Brings a second video to the size and frame rate of a first, with a note on each change."""
    video, notes = after.video, []
    if video is None or before.video is None:
        return after, []
    name, colours = video.name, [_colours(each) for each in (before.video, video)]
    if colours[0] != colours[1]:
        raise H3Error(
            f"{FIRST} is {colours[0]}, and the second is {colours[1]}. One file cannot be both, so "
            "export the two alike."
        )
    if after.size != before.size:
        fit = Fit.STRETCH if _is_alike(after.size, before.size) else fit
        how = {Fit.PAD: " and padded", Fit.CROP: " and cropped"}.get(fit, "")
        notes.append(
            f"{name}: scaled{how} from {_named(after.size)} to the first clip's {_named(before.size)}."
        )
        video = at_size(video, before.size, fit)
    seconds = after.seconds
    if after.rate != before.rate:
        rates = f"{float(after.rate):.5g} to the first clip's {float(before.rate):.5g} fps"
        how = "any frames between its own interpolated"
        if not needs_interpolation(video, before.rate):
            how = "the nearest of its own frames"
        notes.append(f"{name}: converted from {rates}, with {how}.")
        video, seconds = (
            at_rate(video, seconds, before.rate),
            max(1, round(seconds * before.rate)) / before.rate,
        )
    bits = [each.inventory.bits if each.inventory else 8 for each in (before.video, video)]
    if bits[1] > bits[0]:
        notes.append(
            f"{name}: it has {bits[1]} bits to a colour, but the codec is chosen for the first's {bits[0]}."
        )
    return replace(before, seconds=seconds, video=video), notes


def _colours(video: Video) -> str:
    """Names a video's colours, where they decide which others it can share a file with."""
    signal = video.inventory.signal if video.inventory else None
    if signal is None or not signal.change:
        return "SDR"
    kind = "HDR" if signal.is_hdr else "wide-gamut"
    return f"{kind} (primaries {signal.primaries}, transfer {signal.transfer})"


def _length_note(bridge: Bridge, shot: Shot) -> str:
    start, rate = bridge.before.seconds, bridge.result_length(shot)[1]
    count = max(1, round(shot.new_frames * rate / bridge.pace))
    return (
        f"The bridge adds {count} frames ({float(count / rate):.2f} s), from {float(start):.2f} to "
        f"{float(start + count / rate):.2f} s. They are frames {bridge.overlap} to {shot.end - 1} of the "
        f"{shot.shape.frames} that the model sees."
    )


def _format_notes(bridge: Bridge, shot: Shot) -> list[str]:
    """Returns notes on how the videos are read, and on the result's format.

    It decodes the ends that the model sees, so that damage shows before any model loads.
    """
    notes: list[str] = []
    for source, frames in (bridge.before, bridge.overlap), (bridge.after, bridge.tail):
        video, seconds = source.video, frames / bridge.pace
        if video is None:
            continue
        part = video.trimmed(max(0.0, float(source.seconds - seconds))) if source is bridge.before else video
        notes += survey(part, round(seconds * FPS), tells_cut=False, tells_rate=False)[0].notes
        own = video.inventory
        if source is bridge.before:
            notes += other_track_notes(video)
        elif own is not None and (own.other_sounds or own.subtitles):
            notes.append(f"{video.name}: its other sound tracks and its subtitles are left out.")
    if not bridge.videos:
        return notes
    own_source = bridge.videos[0]
    assert own_source.video is not None
    if own_source.rate != FPS:
        notes.append(describe_pace(own_source.video, bridge.pace, makes_sound=not bridge.is_silent))
    line = f"The result is {_named(own_source.size)} at {float(own_source.rate):.5g} fps"
    if len(bridge.videos) == 1:
        line += ", as the video is, and the latents are brought to that"
    return [*notes, f"{line}. The model's canvas is {shot.shape.canvas}."]


def _sound_notes(bridge: Bridge, shot: Shot) -> list[str]:
    first, second = bridge.own_soundtracks
    notes = resampling_notes(shot.soundtrack, first, second)
    if first is not None and first.frames_left(bridge.start):
        notes.append("The first clip's soundtrack ends with that clip, and the model makes the bridge's sound.")
    forms = [form for source in bridge.videos for form in _sound_form(source)]
    if len(set(forms)) == 2:
        notes.append(f"{SECOND}'s sound is converted from {forms[1]} to the first clip's {forms[0]}.")
    elif forms and shot.soundtrack and not forms[0].startswith(f"{shot.soundtrack.rate / 1000:g} kHz"):
        notes.append(f"The soundtrack of the latents is converted to the video's {forms[0]}.")
    return notes


def _sound_form(source: EditSource) -> list[str]:
    """Names the sample rate and the channels of a video's sound, if it has any."""
    if source.video is None or source.video.track is None:
        return []
    with closing(source.video.track.blocks(Fraction(0), no_notes)) as blocks:
        block = next(blocks, None)
    return [] if block is None else [f"{block.rate / 1000:g} kHz {block.layout}"]
