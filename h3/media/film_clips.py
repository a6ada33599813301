"""Lists a film's clips, takes clips out and puts others in. Users count clips from 1."""

import textwrap
from dataclasses import replace
from typing import Any

import numpy as np

from ..base.options import whole
from ..base.reporting import H3Error, Note
from ..diffusion.geometry import FPS
from .film import LATENTS_DIGEST, SPLICED, Film, settings_of_clips
from .soundtrack import Soundtrack, fade_rise, resampling_notes

_PROMPT_WIDTH = 60


def listing(film: Film) -> list[dict[str, Any]]:
    """Lists a film's clips as JSON values. A prompt or seed that the film does not record is None."""
    clips = []
    each_clip = zip(film.starts, film.segments, film.clip_settings, strict=True)
    for index, (start, segment, settings) in enumerate(each_clip):
        join = "continuation" if segment.continues else "cut"
        prompt = settings.get("prompt")
        clips.append(
            {
                "number": index + 1,
                "start": start / FPS,
                "seconds": segment.new_frames / FPS,
                "frames": segment.new_frames,
                "join": join if index else None,
                "prompt": prompt if isinstance(prompt, str) else None,
                "seed": settings.get("seed"),
            }
        )
    return clips


def describe(film: Film) -> list[str]:
    """Describes a film for the user, in a line for the whole and a line for each clip."""
    lines = [f"{film.canvas}, {film.frames} frames ({film.frames / FPS:.2f} s)."]
    for clip in listing(film):
        facts = [f"{clip['start']:.2f} to {clip['start'] + clip['seconds']:.2f} s"]
        if clip["join"]:
            facts.append(f"a {clip['join']}")
        if clip["seed"] is not None:
            facts.append(f"seed {clip['seed']}")
        lines.append(f"Clip {clip['number']}: {', '.join(facts)}. {_opening(clip['prompt'] or '')}".rstrip())
    if film.soundtrack is not None:
        lines.append(f"A soundtrack plays from {film.soundtrack.start / FPS:.2f} s on.")
    return lines


def index_of(film: Film, number: int) -> int:
    """Turns a user's clip number into an index of the film's segments, and refuses a number out of range."""
    film.check_is_whole("work on")
    number, count = whole("The clip's number", number), len(film.segments)
    if not 1 <= number <= count:
        have = "only clip 1" if count == 1 else f"clips 1 to {count}"
        raise H3Error(f"There is no clip {number}: this film has {have}.")
    return number - 1


def first(film: Film, count: int, note: Note) -> Film:
    return _spliced(film, range(index_of(film, count) + 1, len(film.segments)), None, note)


def only(film: Film, number: int, note: Note) -> Film:
    index = index_of(film, number)
    if len(film.segments) == 1:
        return film
    soundtrack = film.soundtrack_of(index)
    if soundtrack is not None:
        soundtrack = soundtrack.since(film.starts[index])
    _note_broken_loop(film, note)
    return Film((film.segments[index],), soundtrack, film.clip_settings[index])


def without(film: Film, number: int, note: Note) -> Film:
    index = index_of(film, number)
    if len(film.segments) == 1:
        raise H3Error("Clip 1 is the film's only clip, so nothing would be left without it.")
    return _spliced(film, range(index, index + 1), None, note)


def replaced(film: Film, number: int, other: Film, note: Note) -> Film:
    index = index_of(film, number)
    return _spliced(film, range(index, index + 1), other, note)


def joined(film: Film, other: Film, before: int | None, note: Note) -> Film:
    film.check_is_whole("work on")
    index = len(film.segments) if before is None else index_of(film, before)
    return _spliced(film, range(index, index), other, note)


def _spliced(film: Film, gone: range, other: Film | None, note: Note) -> Film:
    """Returns the film with `other`'s clips in place of those that are `gone`. No latent changes."""
    if not gone and other is None:
        return film
    own = [(film, index) for index in range(len(film.segments))]
    added = []
    if other is not None:
        _check_fits(film, other)
        added = [(other, index) for index in range(len(other.segments))]
    clips = [*own[: gone.start], *added, *own[gone.stop :]]
    segments = [source.segments[index] for source, index in clips]
    records = [source.clip_settings[index] for source, index in clips]
    for edge in sorted({gone.start, gone.start + len(added)} - {0, len(clips)}):
        if segments[edge].continues:
            segments[edge] = replace(segments[edge], is_cut=True)
            if LATENTS_DIGEST in records[edge]:  # whose record would have it go on from its new neighbour
                records[edge] = records[edge] | {SPLICED: True}
            note(f"Clip {edge + 1} went on from a clip that is not before it now, so it follows a cut.")
    settings = settings_of_clips(records)
    result = Film(tuple(segments), settings=settings)
    result = replace(result, soundtrack=_soundtrack(film, gone, other, result, note))
    _note_broken_loop(film, note)
    _note_other_sound(result, clips, note)
    return result


def _check_fits(film: Film, other: Film) -> None:
    other.check_is_whole("work on")
    if other.canvas != film.canvas:
        raise H3Error(
            f"The film is {film.canvas}, and the clip to put in is {other.canvas}. Make both at one size, or "
            "refine the smaller."
        )
    if not other.latents.video.any():
        raise H3Error("The clip to put in is empty. Take it from a sampler, or from a saved latents file.")


def _soundtrack(film: Film, gone: range, other: Film | None, result: Film, note: Note) -> Soundtrack | None:
    """Returns the soundtrack of a film whose clips were rearranged.

    The film's own plays on unbroken. Where none is playing, that of clips added at the end is taken over.
    """
    starts, soundtrack = result.starts, None
    if film.soundtrack is not None:
        index = film.starts.index(film.soundtrack.start)
        index = index + len(starts) - len(film.segments) if index >= gone.stop else min(index, gone.start)
        soundtrack = replace(film.soundtrack, start=starts[index]) if index < len(starts) else None
    if other is None or other.soundtrack is None or gone.stop < len(film.segments):
        return soundtrack
    theirs = replace(other.soundtrack, start=starts[gone.start] + other.soundtrack.start)
    if soundtrack is None:
        return theirs
    if soundtrack.is_heard(theirs.start, result.frames - theirs.start):
        return soundtrack
    both = soundtrack.followed_by(theirs, is_cut=True)
    for line in resampling_notes(both, soundtrack, theirs):
        note(line)
    return both


def _heard_in(film: Film, index: int) -> Soundtrack | None:
    """Returns the film's soundtrack if any of it plays under this segment."""
    soundtrack = film.soundtrack_of(index)
    if soundtrack is None or not soundtrack.is_heard(film.starts[index], film.segments[index].new_frames):
        return None
    return soundtrack


def _note_other_sound(result: Film, clips: list[tuple[Film, int]], note: Note) -> None:
    moved, unsung, starts = [], [], result.starts
    for index, (source, own) in enumerate(clips):
        now, before = _heard_in(result, index), _heard_in(source, own)
        frames = result.segments[index].new_frames - 1  # two places may round to lengths a sample apart
        if now is None:
            if before is not None:
                unsung.append(index + 1)
        elif before is None or not _is_alike(now, starts[index], before, source.starts[own], frames):
            moved.append(index + 1)
    if moved:
        note(
            f"The soundtrack plays on unbroken, so it is not the sound that {_named(moved)} made against. "
            "Redo any clip whose picture must follow it."
        )
    if unsung:
        note(f"The soundtrack that {_named(unsung)} made against is heard as it passed through the audio VAE.")


def _is_alike(one: Soundtrack, at: int, other: Soundtrack, other_at: int, frames: int) -> bool:
    edge = len(fade_rise())  # which may have been faded at a cut
    parts = one.during(at, frames)[:, edge:], other.during(other_at, frames)[:, edge:]
    length = min(part.shape[1] for part in parts) - 1
    return any(
        np.array_equal(parts[0][:, shift:][:, :length], parts[1][:, other_shift:][:, :length])
        for shift, other_shift in ((0, 0), (0, 1), (1, 0))
    )


def _named(numbers: list[int]) -> str:
    *others, last = map(str, numbers)
    return f"clips {', '.join(others)} and {last} were" if others else f"clip {last} was"


def _note_broken_loop(film: Film, note: Note) -> None:
    if film.loops:
        note("The film was a loop, and is none now. Loop it again.")


def _opening(prompt: str) -> str:
    """Returns the first words that tell a prompt from the others, for the list of clips."""
    words = " ".join(prompt.rpartition("[Shot 1]")[2].split())
    return words if len(words) <= _PROMPT_WIDTH else f"{textwrap.wrap(words, _PROMPT_WIDTH)[0]}…"
