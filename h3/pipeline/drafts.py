"""Plans a refinement: reads the film, batch clip or video to be enlarged, and builds a shot for each clip."""

from collections.abc import Callable, Sequence
from typing import Any

from ..base.reporting import H3Error, Note
from ..media.film import EDIT, Film
from ..media.formats import settings_text
from ..media.video import Video
from ..request.prompt_structure import review_request
from ..request.shot import Prompted, Shot
from .deliver.health.video_file import parse_settings
from .placements.finish import Finish
from .placements.media_record import REFERENCE, fewer_notes, listed, missing_media, not_given
from .placements.regeneration import NO_MEDIA, refinement_of
from .placements.video_refinement import refining_video

# Settles a refinement's options for the model that takes references, or for the one that does not.
FinishFor = Callable[[bool], Finish]


def plan_film(film: Film, media: Shot, prompt: str | None, finish: Finish, note: Note) -> list[Prompted]:
    """Plans the refinement of each clip of a film. `media` are the whole film's, and not yet conformed."""
    _check_media(media, finish)
    canvas = finish.canvas(film.canvas, film.clip_settings[0], note)
    return refinement_of(film, finish).plan(media, canvas, prompt, note)


def plan_rows(
    film: Film, rows: Sequence[Prompted], prompt: str | None, finish: Finish, note: Note
) -> list[Prompted]:
    """Plans the refinement of each clip of a batch's film, with the media of the row that made it."""
    if finish.is_2k and any(row.shot.media for row in rows):
        note(NO_MEDIA)
    canvas = finish.canvas(film.canvas, film.clip_settings[0], note)
    clips = refinement_of(film, finish).match(rows, canvas, note)
    if prompt is not None:
        clips = [Prompted(prompt, clip.shot) for clip in clips]
    for clip in clips:
        for line in clip.shot.report() + ([] if prompt is None else review_request(prompt, clip.shot)):
            note(line)
    return clips


def plan_video(video: Video, media: Shot, prompt: str | None, finish: Finish, note: Note) -> Prompted:
    """Plans the shot that refines a video. One that we made has its own prompt."""
    _check_media(media, finish)
    settings = _settings_in(video, note)
    if media.first_frame is not None or media.last_frame is not None:
        raise H3Error("A video has its first and last frames already. Anchor a picture as a guide instead.")
    is_typed = prompt is not None
    if prompt is None:
        prompt = settings.get("prompt")
        if not isinstance(prompt, str) or _is_of_parts(settings):
            raise H3Error(f"{video.name} does not record one prompt for all of it. Give a prompt.")
        note(f"{video.name}: the prompt is the one stored in it.")
    shot = refining_video(video, media, finish, settings)
    missing = {} if finish.is_2k else missing_media(settings, shot)
    if REFERENCE in missing and not finish.drops_media:
        raise not_given(0, {REFERENCE: missing[REFERENCE]}, "refine")
    if missing:
        note(f"{video.name}: it is refined without what it was made with: {listed(missing)}.")
    if _edit_in(settings).get("loop"):
        note(f"Warning: {video.name} is a loop, and its refined ends may not meet. Loop the result again.")
    doubts = review_request(prompt, shot) if is_typed and not finish.is_2k else []
    doubts += fewer_notes(0, settings, shot)
    for line in shot.report() + doubts:
        note(line)
    return Prompted(prompt, shot)


def _check_media(media: Shot, finish: Finish) -> None:
    if finish.is_2k and (media.first_frame or media.last_frame or media.references or media.guides):
        raise H3Error(f"{NO_MEDIA} Remove them.")


def _is_of_parts(settings: dict[str, Any]) -> bool:
    """Says whether a video's stored prompt is only that of its last clip, or of a range that was edited."""
    edit = _edit_in(settings)
    return "earlier" in settings or edit.get("start") is not None or edit.get("end") is not None


def _edit_in(settings: dict[str, Any]) -> dict[str, Any]:
    edit = settings.get(EDIT)
    return edit if isinstance(edit, dict) else {}


def _settings_in(video: Video, note: Note) -> dict[str, Any]:
    if video.stored is None:
        return {}
    with video.stored.file.open() as container:
        return parse_settings(settings_text(container.metadata), note) or {}
