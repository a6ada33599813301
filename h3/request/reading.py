"""Turns the arguments of `H3Pipeline.generate` into a prompt and a shot, reading the media on the way."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..base.arguments import listed, number, whole
from ..base.errors import H3Error
from ..base.files import AnyPath, user_path
from ..base.progress import Note
from ..diffusion.geometry import DEFAULT_FRAMES, ClipShape, frames_for_seconds
from ..diffusion.sampler_settings import check_choice
from ..media.files import Media, starting_at
from ..media.in_memory import MediaInput, to_media, to_picture, to_track
from ..media.pictures import Fit, Picture
from .edit import EditScope
from .edit_mask import read_mask
from .edit_source import EditSource
from .extension import Previous
from .guides import Guide
from .prompts import check_prompt, read_prompt
from .redo import Redo
from .references import Reference, ReferenceSize, check_total
from .shot import Shot, plan_shot


@dataclass(frozen=True, eq=False)
class Trim:
    """A reference's or a guide's video or sound, with its first `start` seconds skipped."""

    media: MediaInput
    start: float


def choose_prompt(prompt: str | None, prompt_file: AnyPath | None, note: Note) -> str:
    if prompt is None and prompt_file is not None:
        prompt, prompt_file = read_prompt(path := user_path(prompt_file)), None
        if not prompt:
            note(f"The prompt file {path} is empty.")
    if not isinstance(prompt, str) or prompt_file is not None:
        raise H3Error("Give either a prompt, as one string, or a prompt_file.")
    check_prompt(prompt)
    return prompt


def read_shot(
    *,
    width: int,
    height: int,
    aspect_ratio: str,
    megapixels: float,
    frames: int | None,
    seconds: float | None,
    allow_untrained_length: bool,
    first_frame: MediaInput,
    last_frame: MediaInput,
    fit: str,
    references: Sequence[MediaInput],
    reference_size: str,
    guides: Sequence[tuple[MediaInput, int]],
    soundtrack: MediaInput,
    previous: Previous | None,
    edit: EditScope | None = None,
    redo: Redo | None = None,
) -> Shot:
    _check_media_choices(fit, reference_size, references)
    shot = plan_shot(
        width=whole("width", width),
        height=whole("height", height),
        frames=choose_frames(frames, seconds),
        aspect_ratio=str(aspect_ratio),
        megapixels=number("megapixels", megapixels),
        allow_untrained_length=allow_untrained_length,
        first_frame=_keyframe(first_frame, "first"),
        last_frame=_keyframe(last_frame, "last"),
        fit=Fit(fit),
        soundtrack=None if soundtrack is None else to_track(soundtrack, "The soundtrack"),
        length_from_soundtrack=frames is None and seconds is None and edit is None,
    )
    if previous is not None:
        shot = shot.extending(previous)
    if edit is not None:
        shot = shot.editing(edit)
    if redo is not None:
        shot = shot.redoing(redo, keeps_length=frames is None and seconds is None)
    return shot.with_references(*_references(references, reference_size)).with_guides(*_guides(guides))


def read_film_media(
    shape: ClipShape,
    *,
    first_frame: MediaInput,
    last_frame: MediaInput,
    fit: str,
    references: Sequence[MediaInput],
    reference_size: str,
    guides: Sequence[tuple[MediaInput, int]],
) -> Shot:
    """Reads the media of a whole film into a shot for `plan_refinement`, without conforming any of them."""
    _check_media_choices(fit, reference_size, references)
    keyframes = _keyframe(first_frame, "first"), _keyframe(last_frame, "last")
    return Shot(shape, *keyframes, _references(references, reference_size), _guides(guides), Fit(fit))


def read_edit(
    source: EditSource,
    start: float | None,
    end: float | None,
    mask: MediaInput,
    keep: str | None,
    outside: bool,
    loop: bool,
) -> EditScope:
    start = None if start is None else number("start", start)
    end = None if end is None else number("end", end)
    region = None if mask is None else read_mask(mask, source.rate)
    return EditScope(source, start, end, region, keep, bool(outside), bool(loop))


def choose_frames(frames: int | None, seconds: float | None) -> int:
    if seconds is None:
        return DEFAULT_FRAMES if frames is None else whole("num_frames", frames)
    if frames is not None:
        raise H3Error("num_frames and seconds both set the length. Give one.")
    return frames_for_seconds(number("seconds", seconds))


def _check_media_choices(fit: str, reference_size: str, references: Sequence[MediaInput]) -> None:
    check_choice("fit", fit, [choice.value for choice in Fit])
    check_choice("reference size", reference_size, [choice.value for choice in ReferenceSize])
    check_total(len(listed("references", references)))


def _keyframe(given: MediaInput, which: str) -> Picture | None:
    return None if given is None else to_picture(given, f"The {which} frame")


def _references(references: Sequence[MediaInput], size: str) -> tuple[Reference, ...]:
    media = (_read("Reference", *numbered) for numbered in enumerate(references, start=1))
    return tuple(Reference(item, ReferenceSize(size)) for item in media)


def _guides(guides: Sequence[tuple[MediaInput, int]]) -> tuple[Guide, ...]:
    return tuple(_guide(*numbered) for numbered in enumerate(listed("guides", guides), start=1))


def _guide(index: int, given: Any) -> Guide:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise H3Error(f"Guide {index} is not a pair. Write guides=[(media, frame), …].")
    return Guide(_read("Guide", index, given[0]), whole(f"The frame of guide {index}", given[1]))


def _read(role: str, index: int, given: MediaInput) -> Media:
    source, start = (given.media, number("start", given.start)) if isinstance(given, Trim) else (given, 0)
    name = Path(source).name if isinstance(source, str | os.PathLike) else index
    return starting_at(to_media(source, f"{role} {name}"), start, "--start")
