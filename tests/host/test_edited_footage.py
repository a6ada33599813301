"""What an edited video keeps on the canvas, through a stock Save Video and through H3 Export."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from comfyui_h3.harness.colour_files import BT2020, HLG, write_coded
from support import ffprobe
from support.compare import told
from support.stages import call, our_clip_and_vaes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("comfyui")]


@pytest.fixture
def edit(tiny, tmp_path):
    """The inputs for decoding an edit of HDR footage with a timecode, subtitles and two sound tracks."""
    from comfy_api.latest import InputImpl

    picture = write_coded(
        tmp_path / "hdr.mp4", np.full((32, 64, 3), 0.5), BT2020, (BT2020, BT2020, HLG), 10, 22
    )
    (words := tmp_path / "words.srt").write_text("1\n00:00:00,200 --> 00:00:00,600\nHello\n")
    options = "-f lavfi -i sine=d=0.9 -map 0 -map 1 -map 2 -map 2 -c:v copy -c:s mov_text -timecode 10:00:00:00"
    ffprobe.ffmpeg("-i", picture, "-i", words, *options.split(), source := tmp_path / "in.mov")
    clip, vae, audio_vae = our_clip_and_vaes(tiny)
    shot = call("shot.NewShot", num_frames=22, allow_untrained_length=True)[0]
    shot = call("placements.Edit", shot=shot, video=InputImpl.VideoFromFile(str(source)))[0]
    text = call("conditioning.TextEncode", clip=clip, shot=shot, prompt="Rain.")[0]
    samples = call("conditioning.Conditioning", text=text, vae=vae, audio_vae=audio_vae)[1]
    return {"samples": samples, "vae": vae, "audio_vae": audio_vae}


def form_of(path):
    (picture,) = ffprobe.streams(path, "video")
    tracks = len(ffprobe.streams(path, "audio") + ffprobe.streams(path, "subtitle"))
    tags = ffprobe.ffprobe(path)["format"]["tags"]
    return picture["codec_name"], picture["color_transfer"], tags["timecode"], tracks


@pytest.mark.parametrize(("drops", "picture"), [(False, ("hevc", "arib-std-b67")), (True, ("h264", "bt709"))])
def test_save_video_gets_the_hdr_the_timecode_and_every_track(edit, tmp_path, drops, picture):
    call("decode.Decode", **edit, drop_unsupported=drops)[0].save_to(str(tmp_path / "out.mp4"))
    assert form_of(tmp_path / "out.mp4") == (*picture, "10:00:00:00", 3)


def test_export_takes_a_format_that_holds_the_source_and_says_so(edit, tmp_path, monkeypatch):
    monkeypatch.setattr("folder_paths.output_directory", str(tmp_path))
    hidden = SimpleNamespace(prompt={}, extra_pnginfo={}, unique_id="1")
    result = call("decode.Export", hidden, **edit, filename_prefix="out", format="webm (VP9)")
    assert told(result.ui["notes"], "cannot hold its 10-bit HDR. It is saved as a .mp4.")
    path = Path(tmp_path, result.ui["files"][0]["filename"])
    assert form_of(path) == ("hevc", "arib-std-b67", "10:00:00:00", 3)
