"""The file formats that a result can be written in: their containers, codecs and tags of settings."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..base.reporting import H3Error
from ..base.writing import Kind

DEFAULT_CRF = 18
MIN_CRF, MAX_CRF = 1, 51  # 0 needs a lossless profile that browsers do not play
SETTINGS_KEY = "h3pack"
_VERSION_KEY, _VERSION = "h3pack_format_version", "1"
_COMMENT, _IN_COMMENT = "comment", f"{SETTINGS_KEY}="
# To a sample. With more, as mono has, PyAV 19's default coder can loop for ever on a tone after silence.
_MOST_AAC_BITS = 3
_VIDEO = Kind.starting_with("a video", rb"....(ftyp(?!M4A|hei|mif1|avif)|moov|mdat|wide|free)|\x1aE\xdf\xa3")
_SOUND = Kind.starting_with("a WAV or FLAC sound", rb"(RIFF|RF64)....WAVE|fLaC")
_PICTURES = {
    "png": Kind.starting_with("a PNG picture", rb"\x89PNG"),
    "jpeg": Kind.starting_with("a JPEG picture", rb"\xff\xd8\xff"),
    "webp": Kind.starting_with("a WebP picture", rb"RIFF....WEBP"),
}
_TIMELINE = Kind.starting_with("a timeline", rb'\{\s*"OTIO_')


@dataclass(frozen=True)
class PictureCodec:
    encoder: str
    pixels: str
    bits: int
    options: Mapping[str, str] = field(default_factory=dict)
    has_crf: bool = False
    pixels_if_odd: str | None = None  # where `pixels` cannot hold a side of odd length


@dataclass(frozen=True)
class SoundCodec:
    encoder: str
    samples: str
    bit_rate: int = 0  # for two channels
    rates: tuple[int, ...] = ()  # all that it has, if it does not have any

    def configure(self, encoder: Any, rate: int) -> None:
        """Gives this codec's settings to an encoder of PyAV's, which has its layout already."""
        encoder.format, channels = self.samples, encoder.layout.nb_channels
        if self.bit_rate:
            encoder.bit_rate = self.bit_rate * max(2, channels) // 2
        if self.encoder == "aac" and encoder.bit_rate > _MOST_AAC_BITS * rate * channels:
            encoder.options = {"aac_coder": "twoloop"}


@dataclass(frozen=True)
class FileFormat:
    name: str  # as `codec` takes it
    label: str
    suffix: str
    container: str
    picture: PictureCodec | None
    sound: SoundCodec | None
    copies: tuple[str, ...] = ()  # the codecs of a user's video that it takes as they are

    @property
    def bits(self) -> int:
        return 8 if self.picture is None else self.picture.bits

    @property
    def kind(self) -> Kind:
        """The kind of existing file that saving in this format is allowed to overwrite."""
        if self is TIMELINE:
            return _TIMELINE
        if self.picture is None:
            return _SOUND
        return _PICTURES[self.name] if self.sound is None else _VIDEO


_AAC_RATES = 8000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000, 64_000, 88_200, 96_000
_AAC = SoundCodec("aac", "fltp", 192_000, _AAC_RATES)
_OPUS = SoundCodec("libopus", "flt", 160_000, (48_000,))
_PCM = SoundCodec("pcm_s24le", "s32")
FLOAT_PCM = SoundCodec("pcm_f32le", "flt")
_FLAC = SoundCodec("flac", "s32")  # of which it keeps 24 bits

# Each frame of lookahead is memory, so x264 gets half of its own choice. Unless it is
# "cpu-independent", what was in the memory that it allocates can change its bytes.
_X264_OPTIONS = {"rc-lookahead": "20", "x264-params": "cpu-independent=1"}
_X264 = PictureCodec("libx264", "yuv420p", 8, _X264_OPTIONS, has_crf=True, pixels_if_odd="yuv444p")
_X265 = PictureCodec(
    "libx265", "yuv420p10le", 10, {"x265-params": "log-level=error"}, has_crf=True, pixels_if_odd="yuv444p10le"
)
_PRORES = PictureCodec("prores_ks", "yuv422p10le", 10, {"profile": "hq", "vendor": "apl0"})
_FFV1 = PictureCodec("ffv1", "gbrp16le", 16, {"level": "3", "g": "1"})
_VP9 = PictureCodec("libvpx-vp9", "yuv420p", 8, {"b": "0", "cpu-used": "3", "row-mt": "1"}, has_crf=True)

# Not Opus, whose start is trimmed in another way in each kind of file.
_MP4_SOUNDS = "aac", "mp3", "ac3", "eac3", "flac", "alac"
H264 = FileFormat(
    "h264", "H.264", ".mp4", "mp4", _X264, _AAC, ("h264", "hevc", "av1", "vp9", "mpeg4", *_MP4_SOUNDS)
)
NUMBERED = FileFormat("png", "numbered frames", ".png", "", PictureCodec("png", "rgb24", 8), None)
STILLS = (  # besides a .png with no number in its name
    replace(NUMBERED, name="jpeg", label="still", suffix=".jpg"),
    replace(NUMBERED, name="jpeg", label="still", suffix=".jpeg"),
    replace(NUMBERED, name="webp", label="still", suffix=".webp"),
)
PRORES = FileFormat("prores", "ProRes 422 HQ", ".mov", "mov", _PRORES, _PCM)
WAV = FileFormat("pcm", "sound alone", ".wav", "wav", None, _PCM)
TIMELINE = replace(PRORES, name="otio", label="timeline, with ProRes shots", suffix=".otio")
# A suffix alone gives the first that has it.
FORMATS = (
    H264,
    replace(H264, name="hevc", label="HEVC 10-bit", picture=_X265, copies=_MP4_SOUNDS),
    PRORES,
    FileFormat("ffv1", "FFV1, lossless", ".mkv", "matroska", _FFV1, _FLAC),
    FileFormat("vp9", "VP9", ".webm", "webm", _VP9, _OPUS),
    NUMBERED,
    WAV,
    FileFormat("flac", "sound alone", ".flac", "flac", None, _FLAC),
    TIMELINE,
    *STILLS,
)


def check_picture_format(format: FileFormat) -> None:
    if format.sound is not None:
        raise H3Error(
            f"H3-Image makes one picture with no sound, which is not for a {format.suffix}. Save it as a .png, "
            "a .jpg or a .webp: on the canvas, with H3 Decode Image or H3 Export."
        )


def check_crf(crf: int) -> None:
    if not MIN_CRF <= crf <= MAX_CRF:
        raise H3Error(
            f"A crf of {crf} is out of range: use {MIN_CRF} (best) to {MAX_CRF}; {DEFAULT_CRF} is usual."
        )


def settings_tags(settings: Mapping[str, Any]) -> dict[str, str]:
    return {SETTINGS_KEY: json.dumps(settings), _VERSION_KEY: _VERSION} if settings else {}


def as_comment(tags: Mapping[str, str]) -> dict[str, str]:
    """Packs a clip's settings into a comment tag, for a WAV file, which has a fixed set of tags."""
    return {_COMMENT: _IN_COMMENT + tags[SETTINGS_KEY]} if SETTINGS_KEY in tags else {}


def settings_text(tags: Mapping[Any, Any]) -> str | None:
    """Returns the settings' JSON from a file's tags, or None. Matroska writes tag names in capitals."""
    named = {str(key).lower(): text for key, text in tags.items() if isinstance(text, str)}
    comment = named.get(_COMMENT, "")
    in_comment = comment.removeprefix(_IN_COMMENT) if comment.startswith(_IN_COMMENT) else None
    return named.get(SETTINGS_KEY, in_comment)
