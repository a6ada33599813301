"""Draws the contact sheet by which to choose a seed: one picture, with a strip of frames for each clip."""

from collections.abc import Mapping
from contextlib import closing
from fractions import Fraction
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from ...base.files import whole_file
from ...base.progress import no_notes
from ...media.files import read_media
from ...media.pictures import Picture
from ...media.video import Video, video_seconds

_STRIP, _STILLS_ACROSS = 5, 4
_LONGEST_SIDE, _LABEL, _GAP = 320, 24, 6  # pixels
_GROUND, _INK = "#181818", "#f0f0f0"


def write_contact_sheet(path: Path, clips: Mapping[int, Path]) -> None:
    """Writes a PNG contact sheet of `clips`, which are videos or stills of one shape, keyed by seed."""
    strips = {seed: _strip(clip) for seed, clip in clips.items()}
    first = next(iter(strips.values()))
    across = min(_STILLS_ACROSS, len(strips)) if len(first) == 1 else 1
    step, height = first[0].width + _GAP, first[0].height + _LABEL + _GAP
    size = across * len(first) * step + _GAP, -(-len(strips) // across) * height + _GAP
    sheet, font = Image.new("RGB", size, _GROUND), ImageFont.load_default(16)
    for index, (seed, strip) in enumerate(strips.items()):
        left, top = _GAP + index % across * step, _GAP + index // across * height
        ImageDraw.Draw(sheet).text((left, top), f"seed {seed}", _INK, font)
        for place, frame in enumerate(strip):
            sheet.paste(frame, (left + place * step, top + _LABEL))
    with whole_file(path) as file:
        sheet.save(file, "PNG")


def _strip(path: Path) -> list[Image.Image]:
    """Returns thumbnails from a clip's first frame to its last, read from its file to spare the VAE."""
    media = read_media(path, path.name)
    if isinstance(media, Picture):
        return [_scaled(media)]
    assert isinstance(media, Video)
    last = video_seconds(media) - Fraction(1, 2) / media.rate
    moments = [last * index / (_STRIP - 1) for index in range(_STRIP)]
    strip: list[Image.Image] = []
    with closing(media.frames(Fraction(0), no_notes)) as frames:
        for frame in frames:
            strip += [_scaled(frame.load()) for moment in moments[len(strip) :] if moment < frame.end]
    return strip


def _scaled(picture: Picture) -> Image.Image:
    scale = _LONGEST_SIDE / max(picture.image.size)
    return picture.image.resize((round(picture.image.width * scale), round(picture.image.height * scale)))
