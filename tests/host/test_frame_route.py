"""The route that gives a video's frame to paint on."""

from io import BytesIO
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
from PIL import Image

from comfyui_h3.harness.media_files import footage, tag_rotation, write_video


def frame(server, **query):
    with build_opener(ProxyHandler({})).open(
        f"http://{server.address}/h3pack/frame?{urlencode(query)}"
    ) as answer:
        return Image.open(BytesIO(answer.read()))


def test_a_phones_frame_is_upright_and_opaque(server):
    write_video(path := server.base / "input/竖屏.mp4", footage(3))
    tag_rotation(path, 90)
    picture = frame(server, video=path.name, time=0)
    assert (picture.size, picture.mode) == ((64, 96), "RGB")


@pytest.mark.parametrize(
    ("video", "time"),
    [
        *((name, 0) for name in ("../outside.mp4", "absent.mp4", "voice.wav", "subject.png", "")),
        *(("clip.mp4", time) for time in (60, -1, "nan", "soon")),
    ],
)
def test_what_has_no_such_frame_or_lies_outside_comfyuis_folders_is_refused(server, video, time):
    write_video(server.base / "outside.mp4", footage(2))
    with pytest.raises(HTTPError) as refusal:
        frame(server, video=video, time=time)
    with refusal.value as answer:
        assert answer.code == 400
