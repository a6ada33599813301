"""Reads a user's file as a picture, a video or a sound, told apart by its content."""

from pathlib import Path

from ..base.errors import H3Error
from .container import MediaFile, Source
from .pictures import Picture, is_picture, read_picture
from .sound import Track, track_from_file
from .video import Video
from .video_file import Crop, cropped, video_from_file

Media = Picture | Video | Track


def read_media(source: Source, name: str, crop: Crop | None = None) -> Media:
    if is_picture(source, name):
        picture = read_picture(source, name)
        return picture if crop is None else cropped(picture, crop, picture.image.size)
    file = MediaFile(source, name)
    return video_from_file(file, crop) or _track(file)


def read_track(path: Path, name: str) -> Track:
    """Opens the sound of a sound file or of a video, and refuses a file that has none."""
    file = MediaFile(path, name)
    if is_picture(path, name):
        raise H3Error(f"{name}: {file} is a picture, not a sound. Use a file such as WAV or MP3.")
    return _track(file)


def starting_at(media: Media, start: float, setting: str) -> Media:
    """Returns a video or sound from `start` seconds on. `setting` is the user's name for the start time."""
    if not start:
        return media
    if isinstance(media, Picture):
        raise H3Error(f"{media.name} is a picture, so {setting} means nothing for it. Remove it.")
    left = media.time_range.seconds
    if left is not None and start >= left:
        raise H3Error(
            f"{media.name} is trimmed to {float(left):.2f} s, so a {setting} of {start:g} s is past its end. "
            "Choose an earlier start."
        )
    return media.trimmed(start)


def _track(file: MediaFile) -> Track:
    if track := track_from_file(file, file.name):
        return track
    with file.open() as container:
        if container.streams.audio:
            raise H3Error(
                f"{file.name}: {file} opens, but its sound is empty or cannot be decoded. Export it as WAV."
            )
    raise H3Error(f"{file.name}: {file} has no sound track. Use a file that has one, such as WAV or MP3.")
