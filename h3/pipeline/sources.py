"""Reads what the Python API is given as the film or the video to work on."""

import os

from ..base.arguments import whole
from ..base.errors import H3Error
from ..base.files import user_path
from ..media.film import Film
from ..media.in_memory import MediaInput, to_media
from ..media.video import Video
from ..request.edit_source import NAME, EditSource, film_source, video_source
from ..request.extension import Previous, previous_film, previous_video
from ..weights.tensor_files import is_tensor_file
from .clip import Clip
from .deliver.latent_file import load_film


def read_previous(given: Clip | MediaInput, overlap: int, keep: bool, cut: bool) -> Previous:
    """Reads what a shot is to extend: a clip, a latents file or a video."""
    overlap = whole("overlap", overlap)
    if (film := _film_in(given)) is not None:
        return previous_film(film, overlap, keep, cut)
    if not isinstance(video := to_media(given, "The video to extend"), Video):
        raise H3Error(
            f"{_name(given, video.name)} is not a video or a latents file. To start from a picture, "
            "make it the first frame (--first-frame)."
        )
    return previous_video(video, overlap, keep, cut)


def read_source(given: Clip | MediaInput) -> EditSource:
    """Reads what a shot is to edit: a clip, a latents file or a video."""
    if (film := _film_in(given)) is not None:
        return film_source(film)
    if not isinstance(video := to_media(given, NAME), Video):
        raise H3Error(f"{_name(given, NAME)} is not a video or a latents file, so it cannot be edited.")
    return video_source(video)


def read_film(given: object, work: str) -> Film:
    """Reads the film in a `Clip` or a latents file, for work that a video will not do for."""
    if (film := _film_in(given)) is None:
        raise H3Error(
            f"{_name(given, f'The film to {work}')} is not a latents file or a Clip. Give a file from "
            "--save-latents. A video can be edited instead."
        )
    return film


def _film_in(given: object) -> Film | None:
    if isinstance(given, Clip):
        return given._film
    if isinstance(given, str | os.PathLike) and is_tensor_file(path := user_path(given)):
        return load_film(path)
    return None


def _name(given: object, otherwise: str) -> object:
    return given if isinstance(given, str | os.PathLike) else otherwise
