"""Converting ComfyUI's IMAGE, MASK, VIDEO and AUDIO to the core's pictures, videos and sound tracks."""

from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from comfy_api.latest import InputImpl
from numpy.typing import NDArray
from PIL import Image, ImageChops
from torch import Tensor

from ...h3.base.reporting import H3Error
from ...h3.media.files import Media, read_media
from ...h3.media.pictures import Picture, check_size, picture_from_array, profiled_frames
from ...h3.media.sound import Track, track_from_array
from ...h3.media.video import video_from_pictures

Audio = Mapping[str, Any]

_FILE_FIELD = "_VideoFromFile__"  # the host has no public way to ask for a file's crop
_DECODER_LEVELS = 4  # by which FFmpeg's reading of a file may differ from Pillow's, on average
_THUMBNAIL = 16, 16  # at which their different filters for chroma no longer show


class FileColours(NamedTuple):
    """An IMAGE's pictures, read again from their file and converted by its colour profile."""

    frames: list[Image.Image]
    how: str


def file_colours(image: Tensor, file: Path | None) -> FileColours | None:
    """Reads the file behind an IMAGE with the profile that Load Image drops. None if that changes nothing.

    The IMAGE must hold the file's pixels, as stored or as converted. It is replaced and never converted itself,
    so a host that does apply profiles gives the same result.
    """
    if file is None:
        return None
    frames: list[Image.Image] = []
    how = None
    # The host reads some formats that we refuse.
    with suppress(H3Error), closing(profiled_frames(file, "The picture")) as versions:
        for index, (stored, converted, change) in zip(range(len(image)), versions, strict=False):
            loaded = to_picture(image[..., :3], None, index, "The picture").image
            frame = _lying_as(loaded, stored, converted)
            if frame is None:
                return None
            frames.append(frame)
            how = how or change
    return FileColours(frames, how) if how and len(frames) == len(image) else None


def _lying_as(loaded: Image.Image, stored: Image.Image, converted: Image.Image) -> Image.Image | None:
    """Turns a colour-converted picture to match the orientation in which ComfyUI loaded it.

    Returns None if `loaded` is neither the stored nor the converted picture.

    Load Image misses some orientation tags, and its mask has to fit the result.
    """
    wanted, *versions = (each.resize(_THUMBNAIL, Image.Resampling.BOX) for each in (loaded, stored, converted))
    for turn in None, *Image.Transpose:
        gaps = (np.asarray(ImageChops.difference(_turned(each, turn), wanted)).mean() for each in versions)
        if min(gaps) <= _DECODER_LEVELS and _turned(converted, turn).size == loaded.size:
            return _turned(converted, turn)
    return None


def _turned(image: Image.Image, turn: Image.Transpose | None) -> Image.Image:
    return image if turn is None else image.transpose(turn)


def count_pictures(image: Tensor | None, mask: Tensor | None, name: str) -> int:
    """Counts the pictures of an IMAGE batch. Refuses a bad shape, or a mask without a picture."""
    if image is None:
        if mask is not None:
            raise H3Error(f"{name} has a mask but no picture. Connect the picture that the mask is for.")
        return 0
    if image.ndim != 4 or not image.numel():
        raise H3Error(f"{name} has shape {list(image.shape)}; an IMAGE is batch × height × width × channels.")
    check_size(name, image.shape[1] * image.shape[2])
    return len(image)


def to_picture(
    image: Tensor, mask: Tensor | None, index: int, name: str, colours: FileColours | None = None
) -> Picture:
    """Converts one image of an IMAGE batch, with its mask, to a `Picture`. In a MASK, 1 is transparent."""
    pixels = image[index].detach().float().cpu().numpy()
    if colours is None:
        return picture_from_array(_with_alpha(pixels, image, mask, index, name), name)
    pixels = np.concatenate([np.asarray(colours.frames[index], np.float32) / 255, pixels[..., 3:]], axis=2)
    picture = picture_from_array(_with_alpha(pixels, image, mask, index, name), name)
    return picture.changed(picture.image, colours.how)


def _with_alpha(
    pixels: NDArray[Any], image: Tensor, mask: Tensor | None, index: int, name: str
) -> NDArray[Any]:
    if mask is None or not mask.any():  # for an opaque picture, Load Image gives 64×64 zeros
        return pixels
    masks = mask.reshape(-1, *mask.shape[-2:])
    if masks.shape[1:] != image.shape[1:3] or len(masks) not in (1, len(image)):
        raise H3Error(
            f"{name} is {_batch(image)}, but its mask is {_batch(masks)}. Take both from the same node."
        )
    alpha = 1 - masks[index % len(masks), :, :, None].detach().float().cpu().numpy()
    if pixels.shape[2] in (2, 4):
        pixels, alpha = pixels[..., :-1], np.minimum(alpha, pixels[..., -1:])
    return np.concatenate([pixels, alpha], axis=2)


def first_picture(image: Tensor | None, mask: Tensor | None, name: str, file: Path | None) -> Picture | None:
    count = count_pictures(image, mask, name)
    if image is None:
        return None
    picture = replace(to_picture(image, mask, 0, name, file_colours(image[:1], file)), file=file)
    return picture.changed(picture.image, _first_of(count)) if count > 1 else picture


def to_clip(
    image: Tensor,
    mask: Tensor | None,
    rate: Fraction,
    name: str,
    track: Track | None = None,
    colours: FileColours | None = None,
) -> Media:
    count = count_pictures(image, mask, name)
    return video_from_pictures(
        lambda index: to_picture(image, mask, index, name, colours), count, rate, name, track
    )


def to_video(video: Any, name: str) -> Media:
    """Converts a VIDEO to our media. We stream its file, unless it has an edit that only ComfyUI can apply."""
    edits: dict[str, Any] = {
        field.removeprefix(_FILE_FIELD): value
        for field, value in getattr(video, "__dict__", {}).items()
        if field.startswith(_FILE_FIELD) and isinstance(value, tuple | list | dict) and value
    }
    # One made of tensors, asked for its source, would compress itself.
    if isinstance(video, InputImpl.VideoFromComponents) or edits.keys() - {"crop"}:
        parts = video.get_components()
        track = first_track(parts.audio, f"{name}, its sound")
        return to_clip(parts.images, None, Fraction(parts.frame_rate), name, track)
    source = video.get_stream_source()
    media = read_media(Path(source) if isinstance(source, str) else source, name, edits.get("crop"))
    start, seconds = video.get_active_trim_window()
    return media if isinstance(media, Picture) else media.trimmed(start, seconds or None)


def video_file(video: Any) -> Path | None:
    """Returns the file of a VIDEO that was loaded from one."""
    source = video.get_stream_source() if isinstance(video, InputImpl.VideoFromFile) else None
    return Path(source) if isinstance(source, str) else None


def count_tracks(audio: Audio | None, name: str) -> int:
    if audio is None:
        return 0
    batch = audio["waveform"]
    if batch.ndim != 3 or not len(batch):
        raise H3Error(f"{name} has shape {list(batch.shape)}; an AUDIO is batch × channels × samples.")
    return len(batch)


def to_track(audio: Audio, index: int, name: str) -> Track:
    samples = audio["waveform"][index].detach().cpu()
    samples = samples.float() if samples.is_floating_point() else samples
    return track_from_array(samples.numpy(), int(audio["sample_rate"]), name)


def first_track(audio: Audio | None, name: str, file: Path | None = None) -> Track | None:
    count = count_tracks(audio, name)
    if audio is None:
        return None
    notes = (f"{name}: {_first_of(count)}.",) if count > 1 else ()
    return replace(to_track(audio, 0, name), notes=notes, file=file)


def _first_of(count: int) -> str:
    return f"the first of a batch of {count} is used"


def _batch(pictures: Tensor) -> str:
    return f"{len(pictures)} of {pictures.shape[2]}×{pictures.shape[1]}"
