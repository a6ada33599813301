"""Converts RGB pixels of 8 or 16 bits to and from video frames, and filters, resizes and blends them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import av
import av.filter
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from numpy.typing import NDArray
from PIL import Image

from .colour import FULL, UNTAGGED

Pixels = NDArray[Any]  # [height, width, 3] RGB, as uint8 or uint16

RGB, BT709 = 0, 1  # as tags. BT.709 has one code for primaries, transfer and matrix alike
# By a frame's tag. Untagged SD video is read as BT.601, so what is laid over it must be written so.
MATRICES = {BT709: Colorspace.ITU709, **dict.fromkeys((UNTAGGED, 5, 6), Colorspace.ITU601)}
LUMA = 0.2126, 0.7152, 0.0722  # BT.709's weights of red, green and blue
# The same for each matrix that can be written, by its tag. BT.2020's is 9.
LUMAS = {BT709: LUMA, 9: (0.2627, 0.678, 0.0593), **dict.fromkeys((UNTAGGED, 5, 6), (0.299, 0.587, 0.114))}

# Between RGB and YUV, FFmpeg takes 16-bit white for 255 × 256, which would write it as 943 and not 940.
FFMPEGS_WHITE = 255 * 256


class Size(NamedTuple):
    """The size of a picture in pixels, which unlike a canvas may be any."""

    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}×{self.height}"


def to_frame(pixels: Pixels, stream: av.VideoStream) -> av.VideoFrame:
    """Copies RGB pixels into a frame of the stream's size, format and colours."""
    tags = stream.codec_context
    form = tags.width, tags.height, tags.pix_fmt
    if pixels.dtype == np.uint8 and tags.colorspace == RGB:
        return av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(*form)
    if pixels.dtype == np.uint8 and tags.colorspace in MATRICES:
        return av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(
            *form, dst_colorspace=MATRICES[tags.colorspace], dst_color_range=tags.color_range or ColorRange.MPEG
        )
    if tags.colorspace == RGB:
        frame = av.VideoFrame.from_ndarray(pixels, format="gbrp16le")
    else:
        levels = _yuv_levels(widened(pixels), LUMAS[tags.colorspace], tags.color_range == ColorRange.JPEG)
        frame = av.VideoFrame.from_ndarray(levels, format="yuv444p16le")
    frame.colorspace, frame.color_range = tags.colorspace, tags.color_range
    return frame.reformat(*form)


def _yuv_levels(pixels: Pixels, luma: tuple[float, float, float], is_full_range: bool) -> Pixels:
    blue, red = (np.subtract(np.eye(3)[colour], luma) / (2 - 2 * luma[colour]) for colour in (2, 0))
    spans, black = ((FULL,) * 3, 0) if is_full_range else (np.array((219, 224, 224)) * 256, 16)
    matrix = (np.array([luma, blue, red]).T * spans / FULL).astype(np.float32)
    return _deep(pixels.astype(np.float32) @ matrix + np.array((black, 128, 128), np.float32) * 256)


def bits_of(frame: av.VideoFrame) -> int:
    return max(part.bits for part in frame.format.components)


def to_pixels(frame: av.VideoFrame, format: str) -> Pixels:
    """Converts a video frame to full-range RGB. For 16 bits take a planar `format`: PyAV 16 garbles rgb48."""
    # PyAV 16 heeds the frame's colour tags only if they differ from those asked for.
    return frame.to_ndarray(
        format=format,
        dst_colorspace=Colorspace.FCC,
        src_color_range=frame.color_range,
        dst_color_range=ColorRange.JPEG,
    )


def filter_graph(source: str, *filters: tuple[str, str]) -> av.filter.Graph:
    """Chains FFmpeg's video filters, each a name and its options, for frames that `source` describes."""
    graph = av.filter.Graph()
    steps = [graph.add(*step) for step in (("buffer", source), *filters)]
    graph.link_nodes(*steps, graph.add("buffersink")).configure()
    return graph


def ready_frames(graph: av.filter.Graph) -> Iterator[Any]:
    """Yields the frames of picture or sound that a filter graph can give without more input."""
    with suppress(av.BlockingIOError, av.EOFError):
        while True:
            yield graph.pull()


def deep_pixels(frame: av.VideoFrame) -> Pixels:
    """Converts a video frame to 16-bit RGB pixels, keeping its full depth."""
    pixels = to_pixels(frame, "gbrp16le")
    is_full_range = frame.format.is_rgb or frame.color_range == ColorRange.JPEG
    return pixels if is_full_range else _deep(pixels * np.float32(FULL / FFMPEGS_WHITE))


def widened(pixels: Pixels) -> Pixels:
    """Converts pixels of 8 or 16 bits to 16 bits."""
    return pixels if pixels.dtype == np.uint16 else pixels.astype(np.uint16) * np.uint16(FULL // 255)


def resized(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    if pixels.shape[1::-1] == size:
        return pixels
    if pixels.dtype == np.uint8:
        return np.array(Image.fromarray(pixels).resize(size, Image.Resampling.LANCZOS))
    planes = (Image.fromarray(pixels[..., colour].astype(np.float32)) for colour in range(3))
    return _deep(np.dstack([np.asarray(plane.resize(size, Image.Resampling.LANCZOS)) for plane in planes]))


def filled(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """Scales pixels to fill a size, and crops evenly from the two sides that then stick out."""
    height, width = pixels.shape[:2]
    kept_width, kept_height = kept_part((width, height), size)
    left, top = (width - kept_width) // 2, (height - kept_height) // 2
    return resized(np.ascontiguousarray(pixels[top : top + kept_height, left : left + kept_width]), size)


def kept_part(size: tuple[int, int], shape: tuple[int, int]) -> Size:
    """Returns the size of the largest crop of a picture that has another's aspect ratio."""
    scale = min(size[0] / shape[0], size[1] / shape[1])
    return Size(max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale)))


def blended(over: NDArray[Any], under: NDArray[Any], alpha: Image.Image) -> NDArray[Any]:
    """Blends RGB pixels, or a single plane, over others by an alpha image, which may have any size."""
    weights = np.asarray(alpha.resize(over.shape[1::-1], Image.Resampling.BILINEAR), np.float32) / 255
    weights = weights if over.ndim == 2 else weights[..., None]
    return np.rint(weights * over + (1 - weights) * under).astype(over.dtype)


def pasted(over: NDArray[Any], under: NDArray[Any], corner: tuple[int, int]) -> NDArray[Any]:
    """Writes RGB pixels, or a single plane, into larger ones at this left and top, and returns those."""
    under[corner[1] :, corner[0] :][: over.shape[0], : over.shape[1]] = over
    return under


def _deep(values: NDArray[Any]) -> Pixels:
    return np.rint(values.clip(0, FULL)).astype(np.uint16)
