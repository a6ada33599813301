"""What a sampling pass stores in its clip's settings, beside the sampler's own, so that it can be repeated.

Files are stored by name and digest, and never with their folder.
"""

import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...base.files import user_path
from ...base.identity import (
    content_identity,
    digest,
    file_stamp,
    media_identity,
    pack_identity,
    path_identity,
)
from ...base.version import VERSION
from ...diffusion.geometry import MAX_FRAMES, grid_ceil
from ...media.files import Media
from ...media.film import MEDIA
from ...media.pictures import Picture
from ...media.series import series_files
from ...media.sound import Track
from ...media.time_range import WHOLE
from ...media.video import Video
from ...request.shot import Shot
from ...weights.kinds import Kind
from ...weights.lora.stack import LoraChoice
from ...weights.upscaler import UpscalerPart
from ..placements.bridge import Bridge
from ..placements.edit import Edit
from ..placements.extension import Extension, VideoExtension
from ..placements.media_record import FIRST_FRAME, GUIDE, LAST_FRAME, REFERENCE, MediaRecord, record_media
from ..placements.redo import Redo
from ..placements.refinement import Refinement
from ..placements.video_refinement import VideoRefinement
from ..placements.widening import Widened

PACK_VERSION, TASK, WEIGHTS = "pack_version", "task", "weights"  # among a clip's settings
GENERATE, EXTEND, EDIT, BRIDGE, REDO, REFINE = "generate", "extend", "edit", "bridge", "redo", "refine"
SOUNDTRACK, SOURCE, NEXT, MASK = "soundtrack", "source", "next", "mask"  # the further roles of media
DIGEST_LENGTH = 16

Entry = dict[str, Any]


def record_pass(shot: Shot, weights: Iterable[Entry], mask: object = None) -> Entry:
    """Records a shot's task, its media and the weights that sample it. `mask` is an edit's, as it was given."""
    media = _shot_media(shot) + _sources(shot)
    if isinstance(shot.placement, Edit) and shot.placement.record["mask"]:
        path = user_path(mask) if isinstance(mask, str | os.PathLike) else None
        media.append({"role": MASK} | _file(path))
    return {TASK: _task(shot), MEDIA: media, WEIGHTS: list(weights), PACK_VERSION: pack_version()}


def pack_version() -> str:
    """Returns the pack's version with a digest of its code, since an update need not change the number."""
    return f"{VERSION}+{pack_identity()[:8]}"


def weights_entry(kind: Kind, path: Path) -> Entry:
    """Records one file or folder of weights."""
    return {"role": kind.value, "file": path.name, "digest": weights_digest(path)}


def upscaler_entries(shot: Shot, for_low_res: UpscalerPart | None) -> list[Entry]:
    """Records the latent upscaler of a refinement, or else that of any steps at low resolution."""
    task = shot.placement
    upscaler = task.finish.upscaler if isinstance(task, Refinement | VideoRefinement) else for_low_res
    return [] if upscaler is None else [weights_entry(Kind.UPSCALER, upscaler.weights.path)]


def lora_entry(choice: LoraChoice) -> Entry:
    """Records a LoRA with all that its user chose for it."""
    entry = weights_entry(Kind.LORA, choice.path) | {"strength": choice.strength}
    if choice.qkv_order is not None:
        entry["qkv_order"] = choice.qkv_order
    if choice.skip_adaln:
        entry["skip_adaln"] = True
    return entry


def weights_digest(path: Path) -> str:
    """Returns a digest of samples of a file or folder of weights, which is the same for any copy."""
    return _sampled(path, path_identity(path, file_stamp))[:DIGEST_LENGTH]


@lru_cache(maxsize=1024)  # a batch's rows share their weights
def _sampled(path: Path, stamp: str) -> str:
    return path_identity(path, content_identity)


def media_digest(path: Path) -> str:
    """Returns a digest of a media file or a series of pictures, which is the same for any copy."""
    files = series_files(path) or [path]
    return digest([path_identity(file, media_identity) for file in files])[:DIGEST_LENGTH]


def _file(path: Path | None) -> Entry:
    return {} if path is None else {"file": path.name, "digest": media_digest(path)}


def _origin(media: Media) -> Entry:
    """Records the file that a picture, a video or a sound is from, and the part of it that was picked."""
    if isinstance(media, Picture):
        return _file(media.file)
    path = media.stored and media.stored.file.path
    entry = _file(path or (media.file if isinstance(media, Track) else None))
    if media.time_range != WHOLE:
        start, seconds = media.time_range.start, media.time_range.seconds
        entry["part"] = [float(start), None if seconds is None else float(seconds)]
    if isinstance(media, Video) and media.track is None:
        entry["silent"] = True
    return entry


def _shot_media(shot: Shot) -> MediaRecord:
    """Lists a shot's keyframes, guides, references and soundtrack, each with its origin."""
    keyframes = {FIRST_FRAME: shot.first_frame, LAST_FRAME: shot.last_frame}
    guides, references = iter(shot.guides), iter(shot.references)
    entries = record_media(shot)
    for entry in entries:
        if entry["role"] == GUIDE:
            guide = next(guides)
            entry |= _origin(guide.media)
            if guide.track is not None:
                entry["sound"] = _origin(guide.track)
        elif entry["role"] == REFERENCE:
            reference = next(references)
            entry |= _origin(reference.media) | {"size": reference.size.value}
        elif picture := keyframes[entry["role"]]:
            entry |= _origin(picture)
    if shot.sound_origin is not None:
        entries.append({"role": SOUNDTRACK} | _origin(shot.sound_origin))
    return entries


def _sources(shot: Shot) -> MediaRecord:
    """Lists the videos that a shot works on. Latents need no entry, since their own settings are kept."""
    task = shot.placement
    videos: dict[str, Video | None] = {}
    if isinstance(task, Widened):
        videos[SOURCE] = task.original
    elif isinstance(task, Edit):
        videos[SOURCE] = task.source.video
    elif isinstance(task, VideoExtension):
        videos[SOURCE] = task.original.video
    elif isinstance(task, Bridge):
        videos = {SOURCE: task.before.video, NEXT: task.after.video}
    return [{"role": role} | _origin(video) for role, video in videos.items() if video is not None]


def _task(shot: Shot) -> Entry:
    """Records what kind of pass a shot is, with the options that give its size, its length and its place."""
    task, canvas = shot.placement, shot.shape.canvas
    entry: Entry = {"kind": GENERATE, "width": canvas.width, "height": canvas.height, "fit": shot.fit.value}
    entry["num_frames"] = shot.shape.frames
    if size := shot.picture:  # as it was asked for, which also decides the canvas that it is sampled on
        entry |= {"width": size.width, "height": size.height, "megapixels": size.megapixels}
        entry["aspect_ratio"] = f"{size.ratio!r}:1"
    if shot.exact_seconds is not None:
        entry |= {"exact_seconds": shot.exact_seconds, "num_frames": shot.exact_limits[0]}
    if shot.exact_limits[1] == MAX_FRAMES:
        entry["allow_untrained_length"] = True
    if shot.sound is not None and shot.pads_sound:
        entry["pad_soundtrack"] = True

    if isinstance(task, VideoRefinement):
        finish = task.finish
        entry |= {"kind": REFINE, "width": finish.width, "height": finish.height, "scale": finish.scale}
    elif isinstance(task, Refinement):
        entry |= {"kind": REFINE, "draft": [task.draft.canvas.width, task.draft.canvas.height]}
    elif isinstance(task, Edit):
        entry["kind"] = EDIT
    elif isinstance(task, Extension):
        entry |= {"kind": EXTEND} | ({"overlap": grid_ceil(task.overlap)} if task.overlap else {"cut": True})
        if not task.is_kept:
            entry["new_part_only"] = True
    elif isinstance(task, Bridge):
        clips = [len(film.segments) if film else 0 for film in (task.before.film, task.after.film)]
        entry |= {"kind": BRIDGE, "overlap": task.shared, "clips": clips}
        if shot.exact_seconds is not None:  # which may have been rounded up
            entry["exact_seconds"] = float(shot.new_frames / task.pace)
    elif isinstance(task, Redo):
        records = task.old.clip_settings
        entry |= {"kind": REDO, "clips": len(records)}
        entry["turn"] = 1 + max(map(redo_turn, records))
        entry["keeps_length"] = task.keeps_length
    return entry


def redo_turn(settings: Entry) -> int:
    """Returns a clip's place in the order of its film's redone clips, from 1, or 0 if it was not redone."""
    task = settings.get(TASK)
    turn = task.get("turn") if isinstance(task, dict) else None
    return turn if isinstance(turn, int) else 0
