"""Reads how to show a video from its first frame: the rotation and the colour profile."""

from io import BytesIO

import av
import av.filter
import numpy as np
from av.sidedata.sidedata import Type
from PIL import Image

from .container import MediaFile
from .picture_headers import png_profile

_SIDE_DATA_KINDS = 48  # FFmpeg 8.1 has 32


def turns_and_profile(
    file: MediaFile, index: int, frame: av.VideoFrame
) -> tuple[list[Image.Transpose], bytes | None]:
    with file.open() as container:
        stream = container.streams[index]
        assert stream.codec_context is not None
        codec = stream.codec_context.name
        if codec not in ("png", "apng"):
            tags = _side_data(frame, Type.DISPLAYMATRIX, Type.ICC_PROFILE)
            return _turns(tags.get(Type.DISPLAYMATRIX)), tags.get(Type.ICC_PROFILE)
        packet = BytesIO(bytes(next(container.demux(stream))))
    with file.read() as whole:
        profile = png_profile(whole if codec == "apng" else packet)
    return _turns(_side_data(frame, Type.DISPLAYMATRIX).get(Type.DISPLAYMATRIX)), profile


def _side_data(frame: av.VideoFrame, *kinds: Type) -> dict[Type, bytes]:
    """Returns a frame's side data of the given kinds.

    FFmpeg first removes all other kinds: PyAV raises on those that it has no name for, such as EXIF, and a
    PNG's profile crashes the process.
    """
    others = set(range(_SIDE_DATA_KINDS)) - {kind.value for kind in kinds}
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add("buffer", f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"),
        *(graph.add("sidedata", f"delete:type={other}") for other in others),
        graph.add("buffersink"),
    ).configure()
    graph.vpush(frame)
    found = graph.vpull().side_data
    return {kind: bytes(data) for kind in kinds if (data := found.get(kind.name)) is not None}


def _turns(matrix: bytes | None) -> list[Image.Transpose]:
    """Returns the transposes that a display matrix asks for: quarter turns, and a front camera's mirroring."""
    if matrix is None:
        return []
    xx, xy, _, yx, yy = np.frombuffer(matrix, np.int32)[:5].tolist()
    is_sideways = abs(xy) > abs(xx)
    asked = {
        Image.Transpose.TRANSPOSE: is_sideways,
        Image.Transpose.FLIP_LEFT_RIGHT: (yx if is_sideways else xx) < 0,
        Image.Transpose.FLIP_TOP_BOTTOM: (xy if is_sideways else yy) < 0,
    }
    return [turn for turn, is_asked in asked.items() if is_asked]
