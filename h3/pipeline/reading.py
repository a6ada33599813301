"""Reads a request into its prompts and placed shots, with its media and any film or video to work on."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..base.files import AnyPath, user_path
from ..base.options import number, whole
from ..base.reporting import H3Error, Note, no_notes
from ..diffusion.geometry import DEFAULT_FRAMES, PICTURE_FRAMES, Canvas, ClipShape, overlap_of
from ..media.files import Media, MediaInput, starting_at, to_media, to_picture, to_track
from ..media.film import Film, settings_of_clips
from ..media.film_clips import index_of
from ..media.pictures import Fit, Picture
from ..media.sound import Track
from ..media.video import Video
from ..request.edit import NAME, film_source, video_source
from ..request.edit_mask import read_mask
from ..request.media import Guide, Reference, ReferenceSize, check_total
from ..request.prompt_structure import review_request
from ..request.prompts import check_prompt, read_prompt
from ..request.request import (
    BridgeRequest,
    EditRequest,
    ExtendRequest,
    OneShotRequest,
    RedoRequest,
    RefineRequest,
    Request,
    ShotRequest,
    Trim,
)
from ..request.shot import Placement, Prompted, Shot, plan_picture, plan_shot
from ..weights.tensor_files import is_tensor_file
from .batch.kept_rows import PICTURES, request_of, saving_notes
from .batch.ledger import Ledger
from .clip import Clip
from .deliver.latent_file import load_film
from .drafts import FinishFor, plan_film, plan_rows, plan_video
from .placements.bridge_plan import FIRST, SECOND, Bridging, bridge_source
from .placements.edit_plan import Editing
from .placements.extension import Extension, after_film, after_video
from .placements.new import segment_of
from .placements.redo import Redo
from .placements.widening import Widening

_ANY_SHAPE = ClipShape(Canvas.for_ratio(1), DEFAULT_FRAMES)


def read_shot(
    request: OneShotRequest, note: Note, before: Shot | None = None, is_made: bool = False
) -> Prompted:
    """Turns a request into a shot, by reading its media. `before` is an unsampled shot that it follows.

    The prompt of one that `is_made` already is not checked again.
    """
    prompt = request.prompt
    placement: Placement | None = None
    if isinstance(request, EditRequest | RedoRequest) and request.previous is not None:
        raise H3Error("An edit or a redone clip extends nothing. Remove previous, and extend the result.")
    if isinstance(request, EditRequest):
        placement = _editing(request)
        if request.widen is not None:
            placement = Widening(placement, str(request.widen))
    elif isinstance(request, BridgeRequest):
        placement = _bridging(request)
        if request.seconds is not None:
            request = replace(request, seconds=None, exact_seconds=request.seconds)
    elif isinstance(request, RedoRequest):
        film = _read_film(request.film, "redo")
        keeps_length = not request.has_length and request.exact_seconds is None
        placement = Redo(film, index_of(film, request.clip), keeps_length, request.drop_media)
        if prompt is None and request.prompt_file is None:
            prompt = film.prompt_of(placement.index)
    elif before is not None:
        placement = Extension.after(before, overlap_of(request.overlap, request.cut))
    elif request.previous is not None or isinstance(request, ExtendRequest):
        placement = _extension(request)
    prompt = _prompt(prompt, request.prompt_file, note)
    shot = _shot(request, placement)
    for line in () if is_made else shot.report() + review_request(prompt, shot):
        note(line)
    return Prompted(prompt, shot)


def _extension(request: ShotRequest) -> Extension:
    given, join = request.previous, (request.overlap, not request.new_part_only, request.cut)
    if given is None:
        raise H3Error("There is nothing to extend. Give a clip, a latents file or a video.")
    source = _film_in(given) or to_media(given, "The video to extend")
    if isinstance(source, Film):
        return after_film(source, *join)
    if isinstance(source, Video):
        return after_video(source, *join)
    raise H3Error(
        f"{_name(given, source.name)} is not a video or a latents file. To start from a picture, "
        "make it the first frame (--first-frame)."
    )


def _bridging(request: BridgeRequest) -> Bridging:
    sources = []
    for given, name in (request.previous, FIRST), (request.next, SECOND):
        source = None if given is None else _film_in(given) or to_media(given, name)
        if not isinstance(source, Film | Video):
            raise H3Error(
                f"{_name(given, name)} is not a video or a latents file, so it cannot be bridged. To go from "
                "or to a picture, make it a clip's first or last frame."
            )
        sources.append(bridge_source(source))
    return Bridging(sources[0], sources[1], request.overlap, rounds_up=request.seconds is not None)


def _editing(request: EditRequest) -> Editing:
    given = _film_in(request.source) or to_media(request.source, NAME)
    if isinstance(given, Film):
        source = film_source(given)
    elif isinstance(given, Video):
        source = video_source(given)
    else:
        raise H3Error(
            f"{_name(request.source, NAME)} is not a video or a latents file, so it cannot be edited."
        )
    mask = None if request.mask is None else read_mask(request.mask)
    return Editing(source, request.start, request.end, mask, request.keep, request.outside, request.loop)


def read_refinement(request: RefineRequest, finish_for: FinishFor, note: Note) -> list[Prompted]:
    """Reads the shots that refine a film or a video."""
    kept, made_with = _batch_draft(request, note)
    draft = kept or _film_in(request.film) or to_media(request.film, "The video to refine")
    if not isinstance(draft, Film | Video):
        name = _name(request.film, draft.name)
        raise H3Error(f"{name} is not a video or a latents file, so it cannot be refined.")
    check_total(len(request.references))
    keyframes = _keyframe(request.first_frame, "first"), _keyframe(request.last_frame, "last")
    # The media of the whole, which are conformed only once each clip has its part of them.
    media = Shot(_ANY_SHAPE, *keyframes, _references(request), _guides(request), Fit(request.fit))
    prompt = None
    if request.prompt is not None or request.prompt_file is not None:
        prompt = _prompt(request.prompt, request.prompt_file, note)
    finish = finish_for(any(shot.references for shot in (media, *(each.shot for each in made_with))))
    if isinstance(draft, Film) and made_with:
        return plan_rows(draft, made_with, prompt, finish, note)
    if isinstance(draft, Video):
        return [plan_video(draft, media, prompt, finish, note)]
    return plan_film(draft, media, prompt, finish, note)


def _batch_draft(request: RefineRequest, note: Note) -> tuple[Film | None, list[Prompted]]:
    """Finds the stored latents of a file that a batch wrote, to refine it, and its rows' media if wanted."""
    if not isinstance(request.film, str | os.PathLike):
        return None, []
    path, typed = user_path(request.film).absolute(), request.changed()
    drafts = Ledger(path.parent, "").drafts_in(path)
    if not drafts:
        return None, []
    with_pictures = not request.drop_media and not typed.keys() & PICTURES
    fitting = {name: typed[name] for name in ("fit", "reference_size") if name in typed}
    shots, segments, records = list[Prompted](), [], []
    for row, kept in drafts:
        before = shots[-1].shot if shots else None
        asked = replace(request_of(row, path.parent, with_pictures), **fitting)
        shots.append(read_shot(asked, no_notes, before, is_made=True))
        segments.append(segment_of(shots[-1].shot, kept.latents))
        records.append(kept.settings)
    note(f"{path.name} is from a batch, which has kept its latents and prompt, and knows its media.")
    for line in saving_notes(drafts[-1][0], path.name):
        note(line)
    last = shots[-1].shot
    film = Film(tuple(segments), last.soundtrack, settings_of_clips(records), late=last.late)
    return film, shots if with_pictures else []


def _read_film(given: MediaInput, work: str) -> Film:
    """Reads the latents of a `Clip` or a latents file, for a task that cannot start from a video."""
    film = _film_in(given)
    if film is None:
        raise H3Error(
            f"{_name(given, f'The film to {work}')} is not a latents file or a Clip. Give a file from "
            "--save-latents. A video can be edited instead."
        )
    return film


def _film_in(given: MediaInput) -> Film | None:
    if isinstance(given, Film):
        return given
    if isinstance(given, Clip):
        return given._film
    if isinstance(given, str | os.PathLike) and is_tensor_file(user_path(given)):
        return load_film(user_path(given))
    return None


def _name(given: object, otherwise: str) -> object:
    return given if isinstance(given, str | os.PathLike) else otherwise


def _prompt(prompt: str | None, prompt_file: AnyPath | None, note: Note) -> str:
    """Returns the prompt that was given as text or in a file, and refuses both or neither."""
    if prompt is None and prompt_file is not None:
        path = user_path(prompt_file)
        prompt = read_prompt(path)
        if not prompt:
            note(f"The prompt file {path} is empty.")
    elif not isinstance(prompt, str) or prompt_file is not None:
        raise H3Error("Give either a prompt, as one string, or a prompt_file.")
    check_prompt(prompt)
    return prompt


def _shot(request: ShotRequest, placement: Placement | None) -> Shot:
    """Builds the shot for a request: reads its media, and places it as a new clip, an extension or an edit."""
    is_picture = request.frames == PICTURE_FRAMES
    check_total(len(request.references), is_picture)
    shot = (
        plan_picture(vars(request), request.has_aspect_ratio, request.preset) if is_picture else _clip(request)
    )
    if placement is not None:
        shot = shot.placed(placement)
    return shot.with_references(*_references(request)).with_guides(*_guides(request))


def _clip(request: ShotRequest) -> Shot:
    is_open = not request.has_length and request.exact_seconds is None
    return plan_shot(
        width=request.width,
        height=request.height,
        frames=request.frames if request.has_length else None,
        aspect_ratio=str(request.aspect_ratio),
        megapixels=request.megapixels,
        allow_untrained_length=request.allow_untrained_length,
        first_frame=_keyframe(request.first_frame, "first"),
        last_frame=_keyframe(request.last_frame, "last"),
        fit=Fit(request.fit),
        soundtrack=_soundtrack(request.soundtrack),
        # An edit's length is that of its windows.
        length_from_soundtrack=is_open and not isinstance(request, EditRequest),
        soundtrack_start=request.soundtrack_start,
        pad_soundtrack=request.pad_soundtrack,
        exact_seconds=request.exact_seconds,
        preset=request.preset,
    )


def _soundtrack(given: MediaInput) -> Track | None:
    if isinstance(given, Trim):
        return to_track(given.media, "The soundtrack").trimmed(number("start", given.start))
    return None if given is None else to_track(given, "The soundtrack")


def _keyframe(given: MediaInput, which: str) -> Picture | None:
    return None if given is None else to_picture(_pixels_of(given), f"The {which} frame")


def _pixels_of(given: MediaInput) -> MediaInput:
    """Decodes a `Clip` that is a picture, so that it serves as any other. All else stays as it is."""
    if isinstance(given, Clip) and given._film.is_picture:
        return next(given.frames())
    return given


def _references(request: Request) -> tuple[Reference, ...]:
    size, numbered = ReferenceSize(request.reference_size), enumerate(request.references, start=1)
    return tuple(
        given if isinstance(given, Reference) else Reference(_read("Reference", index, given), size)
        for index, given in numbered
    )


def _guides(request: Request) -> tuple[Guide, ...]:
    guides, all_given = [], list[Any](request.guides)
    for index, given in enumerate(all_given, start=1):
        if isinstance(given, Guide):
            guides.append(given)
            continue
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise H3Error(f"Guide {index} is not a pair. Write guides=[(media, frame), …].")
        guides.append(Guide(_read("Guide", index, given[0]), whole(f"The frame of guide {index}", given[1])))
    return tuple(guides)


def _read(role: str, index: int, given: MediaInput) -> Media:
    source, start = (given.media, number("start", given.start)) if isinstance(given, Trim) else (given, 0)
    name = Path(source).name if isinstance(source, str | os.PathLike) else index
    return starting_at(to_media(_pixels_of(source), f"{role} {name}"), start, "--start")
