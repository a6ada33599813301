"""Plans an edit: widens its range and mask, lays out its windows, and says what was done."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...base.options import check_choice
from ...base.reporting import H3Error
from ...diffusion.geometry import (
    CANVAS_STEP,
    DEFAULT_OVERLAP,
    FPS,
    GROUP_FRAMES,
    MIN_TRAINED_FRAMES,
    SAMPLE_RATE,
    SOUND_LATENT_RATE,
    STILL_FRAMES,
    Canvas,
    ClipShape,
    frames_in,
    grid_ceil,
    grid_floor,
    latent_at,
    nearest_side,
)
from ...media.footage import FADE_SECONDS
from ...media.pacing import OWN_PACE, describe_pace
from ...media.pictures import Fit, fit_to_canvas
from ...media.sound import Sound, track_from_array
from ...media.video import slot_at, survey
from ...request.edit import KEEP_CHOICES, PICTURE, SOUND, EditSource, Scene, other_track_notes
from ...request.edit_mask import Mask, RowMask, mask_rows
from ...request.shot import NOTHING_TO_PAD, Placement, Shot
from .edit import Edit, Span, sound_latents

LOOP_SECONDS = 0.7  # to either side of the join, unless a range says otherwise: one group of frames
_ROUNDING = 0.005  # our notes print two decimals, and a time copied from one must give the same frame back


@dataclass(frozen=True, eq=False)
class Editing(Placement):
    """A request for an edit, before its windows are laid out. Fitting it to a shot plans it.

    The shot says how much to sample at once.
    """

    source: EditSource
    start_time: float | None = None
    end_time: float | None = None
    mask: Mask | None = None
    keep: str | None = None
    outside: bool = False
    loop: bool = False

    def fit(self, shot: Shot) -> Shot:
        if shot.first_frame is not None or shot.last_frame is not None:
            raise H3Error("An edit takes no first or last frame. Anchor the picture as a guide instead.")
        if shot.exact_seconds is not None:
            raise H3Error(
                "An edit is as long as its source. Unset exact_seconds, or cut the result with trim_to."
            )
        film = self.source.film
        canvas = canvas_for(self.source.size, shot) if film is None else film.canvas
        edit = plan_edit(self, ClipShape(canvas, shot.shape.frames), shot.sound, shot.pads_sound)
        edit = replace(edit, notes=shot.canvas_notes(canvas, "the source") + edit.notes)
        return replace(shot, shape=edit.shape, placement=edit, open_lengths=None, pads_sound=not edit.sounds)

    def to_json(self) -> dict[str, Any]:
        choices = {"keep": self.keep, "outside": self.outside, "loop": self.loop, "mask": self.mask is not None}
        return {"start": self.start_time, "end": self.end_time, **choices}


def canvas_for(size: tuple[int, int], shot: Shot) -> Canvas:
    """Returns the canvas for work on a video of this size: the shot's own, unless the user left that open."""
    if shot.open_megapixels is None:
        return shot.shape.canvas
    width, height = size
    canvas = Canvas.for_ratio(width / height, shot.open_megapixels)
    if not shot.open_megapixels and width * height < canvas.width * canvas.height:
        return Canvas(nearest_side(width), nearest_side(height))  # more pixels would be thrown away
    return canvas


def plan_edit(asked: Editing, shape: ClipShape, soundtrack: Sound | None, pads: bool = False) -> Edit:
    """Plans an edit's masks, windows and notes. `shape` gives the canvas, and the most frames of a window."""
    if asked.keep == PICTURE:  # no frame of the model's is shown, so its sound need not be stretched
        asked = replace(asked, source=replace(asked.source, pace=OWN_PACE))
    source, pace = asked.source, float(asked.source.pace)
    _check_choices(asked, soundtrack is not None)
    spans = _asked_spans(asked)
    mask = None
    if asked.mask is not None:
        size = None if asked.keep == PICTURE else source.size
        part = spans[0][0], spans[-1][1]
        mask = mask_rows(asked.mask, shape.canvas, size, source, part)
        spans = _painted_spans(spans, mask, pace)

    scene = _scene(asked, spans)
    zero, total = _timeline(asked, spans, shape.frames, scene)
    groups = _merged([_in_groups(span, asked, zero, total) for span in spans])
    shape = ClipShape(shape.canvas, min(shape.frames, total))
    starts = _window_starts(groups[0][0], groups[-1][1], total, shape.frames)
    first, frames = zero + starts[0], starts[-1] + shape.frames - starts[0]
    widened = [((zero + start) / pace, (zero + stop) / pace) for start, stop in groups]

    rows = np.zeros((latent_at(frames - 1) + 1, *(side // 2 for side in shape.video_latent[3:])), np.uint8)
    if asked.keep == PICTURE:
        widened = [_in_sound_latents(span, first) for span in spans]
    else:
        for start, stop in groups:
            for latent in range(latent_at(start - starts[0]), latent_at(stop - 1 - starts[0]) + 1):
                covered = first + np.arange(frames_in(latent), frames_in(latent + 1))
                rows[latent] = 255 if mask is None else mask.rows[mask.at(covered)].max(0)

    begins, ends = (scene.start / FPS, scene.stop / FPS) if scene and not asked.loop else (0, math.inf)
    shown = [(max(start, begins), min(stop, ends)) for start, stop in widened]
    notes = [_range_note(asked, spans, shown), *_mask_notes(asked, mask, rows, spans)]
    is_whole = not asked.loop and widened[0][0] <= 0 and widened[0][1] >= source.seconds - _ROUNDING
    makes_sound = _makes_sound(asked, soundtrack is not None, is_whole, notes)
    sounds = tuple(widened) if makes_sound else ()
    if soundtrack is not None:
        heard = len(soundtrack) / SAMPLE_RATE
        sounds = () if pads else _after_soundtrack(asked, widened, heard)
        notes += [*soundtrack.notes, _soundtrack_note(heard, float(source.seconds), bool(sounds))]
    elif pads:
        notes.append(NOTHING_TO_PAD)
    if soundtrack is not None and source.video is not None:
        track = track_from_array(*soundtrack.own or (soundtrack.samples, SAMPLE_RATE), "The soundtrack")
        source = replace(source, video=replace(source.video, track=track))
    is_silent = source.video is not None and source.video.track is None
    windows = tuple(start - starts[0] for start in starts)
    frees_sound = is_silent and not makes_sound
    edit = Edit(source, shape, first, windows, rows, sounds, scene, asked.loop, frees_sound, asked.to_json())
    if not rows.any() and not edit.sound_mask.any():
        raise H3Error("The range lies in the source's last milliseconds, which have no sound latent. Widen it.")
    if source.video is not None and (makes_sound or soundtrack is not None):
        notes += other_track_notes(source.video)
    return replace(edit, notes=(*notes, *_window_notes(edit), *_video_notes(edit)))


def _check_choices(asked: Editing, has_soundtrack: bool) -> None:
    if asked.keep is not None:
        check_choice("stream to keep", asked.keep, KEEP_CHOICES)
    if asked.loop and (asked.mask is not None or asked.outside):
        raise H3Error("A loop retakes whole frames across the join. Remove the mask, and unset outside.")
    if asked.keep == PICTURE and has_soundtrack:
        raise H3Error("With the picture kept and a soundtrack, nothing is left to make. Remove one of them.")
    if asked.keep == PICTURE and asked.mask is not None and asked.mask.count == 1:
        raise H3Error(
            "The picture is kept, so a mask of one picture does nothing. Remove it, or give one for each "
            "frame, which picks the moments whose sound is made."
        )


def _asked_spans(asked: Editing) -> list[Span]:
    seconds = float(asked.source.seconds)
    usual = (seconds - LOOP_SECONDS, LOOP_SECONDS) if asked.loop else (0.0, seconds)
    start = usual[0] if asked.start_time is None else asked.start_time
    end = usual[1] if asked.end_time is None else asked.end_time
    if asked.loop and asked.source.frames < 3 * GROUP_FRAMES:
        least = 2.4 * max(1.0, float(FPS / asked.source.pace))
        raise H3Error(f"The source lasts {seconds:.2f} s, too short to loop. Use one of {least:.1f} s or more.")
    if not (0 <= start < seconds and 0 < end <= seconds + 1 / FPS):
        raise H3Error(
            f"The range from {start:g} to {end:g} s is not within the source, which lasts {seconds:.2f} s."
        )
    if asked.loop:
        if start <= end:
            raise H3Error(
                f"A loop's range runs across the join, and {start:g} to {end:g} s does not. Start it near the "
                "source's end, and end it near the source's start."
            )
        return [(start, max(end + asked.source.lap_seconds, seconds + 1 / FPS))]
    if start >= end:
        raise H3Error(f"The range from {start:g} to {end:g} s is empty. Let it end after it starts.")
    if not asked.outside:
        return [(start, min(end, seconds))]
    if not (spans := [(a, b) for a, b in ((0.0, start), (end, seconds)) if b - a > _ROUNDING]):
        raise H3Error("The range is the whole source, so nothing lies outside it. Give the range to keep.")
    return spans


def _painted_spans(spans: list[Span], mask: RowMask, pace: float) -> list[Span]:
    """Narrows an edit's time spans to the parts in which a moving mask has anything painted."""
    if mask.first is None:
        return spans
    is_painted = np.concatenate([[False], mask.rows.any((1, 2)), [False]])
    runs = ((np.flatnonzero(np.diff(is_painted)) + mask.first) / pace).reshape(-1, 2).tolist()
    parts = [(max(a, start), min(b, stop)) for a, b in spans for start, stop in runs]
    if not (parts := [(start, stop) for start, stop in parts if stop - start > _ROUNDING]):
        raise H3Error("The mask is empty within the range. Paint it there, or choose another range.")
    return parts


def _frames_of(span: Span, pace: Fraction = OWN_PACE) -> tuple[int, int]:
    start = math.floor((span[0] + _ROUNDING) * pace)
    return start, max(start + 1, math.ceil((span[1] - _ROUNDING) * pace))


def _scene(asked: Editing, spans: list[Span]) -> Scene | None:
    """Finds the film's scene that an edit lies in, or None for a video. Latents line up only between cuts."""
    if not (scenes := asked.source.scenes):
        return None
    start, stop = _frames_of(spans[0])[0], min(_frames_of(spans[-1])[1], asked.source.frames)
    scene = [each for each in scenes if each.start <= start][-1]
    if len(scenes) > 1 and asked.loop:
        raise H3Error("A film with cuts cannot be looped from its latents. Decode it, and loop the video.")
    if asked.loop and (scene.spare or (scene.stop - scene.start) % GROUP_FRAMES not in (0, STILL_FRAMES)):
        raise H3Error(
            "A film of an exact length cannot be looped from its latents. Decode it, and loop the video."
        )
    if stop > scene.stop:
        raise H3Error(
            f"The edit runs across the film's cut at {scene.stop / FPS:.2f} s. Give a range that stays within "
            f"{scene.start / FPS:.2f} to {scene.stop / FPS:.2f} s or another scene, or decode the film and "
            "edit the video."
        )
    return scene


def _timeline(asked: Editing, spans: list[Span], window: int, scene: Scene | None) -> tuple[int, int]:
    """Lines an edit up with the VAE's frame groups: returns its first source frame and its usable length.

    The length is the 17k+5 frames that the edit's windows may use.
    """
    source = asked.source
    start, stop = _frames_of((spans[0][0], spans[-1][1]), source.pace)
    start = min(start, source.frames - 1)
    # A film's groups are given. A video's are laid so that one starts with the edit.
    zero = scene.zero if scene else start % GROUP_FRAMES * (start >= GROUP_FRAMES)
    if not asked.loop:
        total = grid_ceil((scene.stop + scene.spare if scene else source.frames) - zero)
        # A short video stands still after its end, so that the model gets a length that it was trained on.
        return zero, total if source.video is None else max(total, min(window, MIN_TRAINED_FRAMES))
    start -= (start - zero) % GROUP_FRAMES
    total = grid_floor(source.lap_frames + STILL_FRAMES)
    spare = (total - STILL_FRAMES - (stop - start)) // GROUP_FRAMES
    if spare < 1 or start < GROUP_FRAMES:
        raise H3Error("The loop's range leaves too little of the source to hold on to. Shorten the range.")
    return start - GROUP_FRAMES * min((spare + 1) // 2, start // GROUP_FRAMES), total


def _in_groups(span: Span, asked: Editing, zero: int, total: int) -> tuple[int, int]:
    start, stop = _frames_of(span, asked.source.pace)
    if not asked.loop and stop >= slot_at(asked.source.seconds, asked.source.pace):
        start, stop = min(start, asked.source.frames - 1), zero + total
    start, stop = start - zero, stop - zero
    return start - start % GROUP_FRAMES, min(stop + -stop % GROUP_FRAMES, total)


def _in_sound_latents(span: Span, first: int) -> Span:
    start, stop = (first / FPS + latent / SOUND_LATENT_RATE for latent in sound_latents(span, first, OWN_PACE))
    return start, stop


def _merged(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged = ranges[:1]
    for start, stop in ranges[1:]:
        if start <= merged[-1][1]:
            start = merged.pop()[0]
        merged.append((start, stop))
    return merged


def _window_starts(start: int, stop: int, total: int, frames: int) -> list[int]:
    """Returns the first frames of an edit's windows: one centred on the edit, or several that overlap."""
    if frames == STILL_FRAMES < total:
        raise H3Error(f"An edit cannot be sampled {frames} frames at a time. Make the shot longer.")
    before = max(1, ((frames - (stop - start)) // GROUP_FRAMES + 1) // 2) * GROUP_FRAMES
    starts, step = [min(max(0, start - before), total - frames)], max(GROUP_FRAMES, frames - DEFAULT_OVERLAP)
    while starts[-1] + frames < min(stop + STILL_FRAMES, total):
        starts.append(min(starts[-1] + step, total - frames))
    return starts


def _makes_sound(asked: Editing, has_soundtrack: bool, is_whole: bool, notes: list[str]) -> bool:
    source, is_asked = asked.source, asked.keep == PICTURE
    if has_soundtrack:
        return False
    if asked.keep == SOUND or (asked.mask is not None and not is_asked):
        return False
    if source.film is not None and source.film.soundtrack is not None:
        if is_asked and not is_whole:
            raise H3Error(
                "These latents carry a soundtrack, which cannot be changed in part. Decode them, and "
                "edit the video."
            )
        notes.append(f"The source's soundtrack is {'replaced' if is_asked else 'kept'}.")
        return is_asked
    return is_asked or is_whole or source.video is None or source.video.track is not None


def _after_soundtrack(asked: Editing, spans: list[Span], heard: float) -> tuple[Span, ...]:
    """Returns the parts of an edit's spans that lie past the end of its soundtrack, whose sound is made."""
    if asked.keep == SOUND or asked.mask is not None or asked.loop:
        return ()
    # The new sound fades in before its span, and must leave the soundtrack's own samples alone.
    start, end = heard + FADE_SECONDS, asked.source.seconds - 1 / FPS
    return tuple((max(first, start), stop) for first, stop in spans if start < min(stop, end))


def _soundtrack_note(heard: float, seconds: float, makes_rest: bool) -> str:
    line = "The soundtrack takes the place of all of the source's sound."
    if heard < seconds - 1 / FPS:
        rest = "only the edit has sound after that, the model's" if makes_rest else "the rest is silent"
        return f"{line} It ends after {heard:.2f} of {seconds:.2f} s, and {rest}."
    return line


def _range_note(asked: Editing, spans: list[Span], widened: list[Span]) -> str:
    seconds, lap = float(asked.source.seconds), asked.source.lap_seconds

    def describe(parts: list[Span]) -> str:
        ends = [(start, stop - lap if asked.loop else min(stop, seconds)) for start, stop in parts]
        shown = " and ".join(f"{start:.2f} to {stop:.2f} s" for start, stop in ends[:3])
        return shown + (f" and {len(ends) - 3} more parts" if len(ends) > 3 else "")

    line = f"The edit covers {describe(widened)}{', across the join' if asked.loop else ''}"
    if describe(spans) == describe(widened):
        return f"{line}."
    unit = "sound latents of 25 ms" if asked.keep == PICTURE else f"groups of {GROUP_FRAMES} frames"
    return f"{line}, widened from {describe(spans)} to whole {unit}."


def _mask_notes(asked: Editing, mask: RowMask | None, rows: NDArray[np.uint8], spans: list[Span]) -> list[str]:
    if mask is None or asked.mask is None:
        return []
    line = f"The mask is read as {mask.reading}."
    if asked.keep == PICTURE:
        return [*asked.mask.notes, f"{line} It picks the frames whose sound is made."]
    edited = np.concatenate([np.arange(*_frames_of(span, asked.source.pace)) for span in spans])
    before, after = mask.areas[mask.at(edited)].mean(), (rows[rows.any((1, 2))] > 0).mean()
    line += (
        f" It covers {_percent(before)} of the picture, and {_percent(after)} in whole rows of "
        f"{CANVAS_STEP}×{CANVAS_STEP} pixels."
    )
    if rows.max() < 255:
        line += f" It is grey, so the edit has at most {rows.max() / 255:.0%} of its strength."
    return [*asked.mask.notes, f"{line} The sound is kept."]


def _percent(share: float) -> str:
    if 0.99 < share < 1:
        return "over 99%"
    return "under 1%" if share < 0.01 else f"{share:.0%}"


def _window_notes(edit: Edit) -> list[str]:
    count, frames = len(edit.sampled), edit.shape.frames
    notes = [f"It is sampled in {count} windows of {frames} frames."] if count > 1 else []
    lost = edit.source.frames - edit.source.lap_frames
    if edit.loops and edit.source.film is not None and lost:
        notes.append(f"The loop starts {lost} frames into the source, since its last frames repeat those.")
    return notes


def _video_notes(edit: Edit) -> list[str]:
    """Returns notes on how the source video is fitted for the model.

    It decodes the edit's stretch, so that damage shows before any model loads.
    """
    video = edit.source.video
    if video is None:
        return []
    pace = edit.source.pace
    stretch, frames = video.trimmed(float(edit.first / pace)), math.ceil(edit.frames * FPS / pace)
    picture, _ = survey(stretch, frames, tells_cut=False, tells_rate=False)
    notes = fit_to_canvas(picture, edit.shape.canvas, Fit.STRETCH).notes
    if video.rate != FPS:
        notes += (describe_pace(video, pace, makes_sound=bool(edit.sounds)),)
    is_as_it_is = video.rate == FPS and not video.is_recoloured
    if edit.source.size == (edit.shape.canvas.width, edit.shape.canvas.height) and is_as_it_is:
        return list(notes)
    width, height = edit.source.size
    return [*notes, f"That is for the model. The result is {width}×{height} at {float(video.rate):.5g} fps."]
