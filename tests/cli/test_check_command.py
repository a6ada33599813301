import json
import wave

import av
import numpy as np
import pytest

from comfyui_h3.h3.cli import main
from comfyui_h3.h3.diffusion.geometry import Canvas, samples_in
from comfyui_h3.h3.media.writer import write_frames
from comfyui_h3.harness.pictures import picture
from support.command import h3, refusal
from support.scenes import levels, scene, tone, with_cell_offsets, with_tile_offsets


def our_mp4(path, clip, amplitude=0.25):
    with path.open("wb") as file:
        canvas = Canvas(clip.shape[2], clip.shape[1])
        write_frames(file, canvas, levels(clip), tone(samples_in(len(clip)), amplitude))
    return path


def silent_video(path, clip, tag=None):
    """As another program would write it: 30 fps, no sound, and an MP4's index at the front."""
    options = {"movflags": "use_metadata_tags+faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", options=options) as container:
        container.metadata.update({} if tag is None else {"h3pack": tag})
        stream = container.add_stream("libx264", rate=30, options={"crf": "12", "preset": "ultrafast"})
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *clip.shape[1:3], "yuv444p"
        for frame in levels(clip):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))
    return path


def small(frames=6):
    return scene(width=64, height=32, frames=frames)


def test_a_clean_file_passes_with_the_caveat(tmp_path):
    clip = scene()
    result = h3("check", our_mp4(tmp_path / "海 é.mp4", clip))
    assert (result["width"], result["height"], result["frames"]) == (448, 288, 6)
    assert (result["warnings"], result["settings"], result["cell_cosine"]) == ([], None, None)
    assert (result["seam_ratio"], result["tile_ratio"]) == pytest.approx((1, 1), abs=0.2)
    assert result["segments"][0]["brightness"] == pytest.approx((clip @ [0.299, 0.587, 0.114]).mean(), abs=2)
    assert result["segments"][0]["loudness"] == pytest.approx(-15, abs=0.5)
    assert "H.264 hides much of a grid" in result["notes"][0]


@pytest.mark.parametrize(("fault", "words"), [(with_cell_offsets, "16 px grid"), (with_tile_offsets, "tiles")])
def test_picture_faults_are_found_through_h264(tmp_path, fault, words):
    (warning,) = h3("check", our_mp4(tmp_path / "clip.mp4", fault(scene(), sd=5)))["warnings"]
    assert words in warning


@pytest.mark.parametrize(("amplitude", "words"), [(0, "silent"), (3, "clips")])
def test_black_frames_and_bad_sound_are_found(tmp_path, amplitude, words):
    black, sound = h3("check", our_mp4(tmp_path / "clip.mp4", np.zeros((6, 32, 64, 3)), amplitude))["warnings"]
    assert "6 of 6 frames are black" in black
    assert words in sound


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.ts"])
def test_any_size_without_sound(tmp_path, name):
    result = h3("check", silent_video(tmp_path / name, scene(width=301, height=51)))
    assert (result["width"], result["height"], result["frames"], result["warnings"]) == (301, 51, 6, [])
    assert (result["tile_ratio"], result["segments"][0]["loudness"]) == (None, None)


def test_the_settings_are_shown(tmp_path, capsys):
    settings = {"prompt": "一只猫\n\x1b[2J", "seed": 2**64 - 1}
    path = silent_video(tmp_path / "clip.mp4", small(), json.dumps(settings))
    assert h3("check", path)["settings"] == settings
    assert main(["check", str(path)]) == 0
    text = capsys.readouterr().err
    assert "一只猫" in text and "seam ratio" in text and "\x1b[2J" not in text


@pytest.mark.parametrize("tag", ["{oops", "[1]"])
def test_damaged_settings_cost_only_themselves(tmp_path, tag):
    result = h3("check", silent_video(tmp_path / "clip.mp4", small(), tag))
    assert (result["settings"], result["frames"]) == (None, 6)
    assert "settings stored in the file are damaged" in result["notes"][0]


@pytest.mark.parametrize("name", ["index-last.mp4", "clip.mp4", "clip.mkv"])
def test_a_file_cut_short_is_refused(tmp_path, name):
    path = (our_mp4 if name.startswith("index") else silent_video)(tmp_path / name, small(40))
    assert h3("check", path)["frames"] == 40
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert name in refusal("check", path)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "<html>Not found</html>",
        "ffconcat version 1.0\nfile real.mp4\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.mp4\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlists_and_pages_are_refused(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    silent_video(tmp_path / "real.mp4", small())
    (tmp_path / "posing.mp4").write_text(text)
    assert "posing.mp4" in refusal("check", tmp_path / "posing.mp4")


def test_a_picture_sound_alone_a_folder_and_a_missing_file_are_refused(tmp_path):
    with wave.open(str(tmp_path / "speech.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))
    picture(64, 32).save(tmp_path / "still.png")
    assert "is a picture" in refusal("check", tmp_path / "still.png")
    assert "no video track" in refusal("check", tmp_path / "speech.wav")
    assert "cannot read" in refusal("check", tmp_path)
    assert "absent.mp4" in refusal("check", tmp_path / "absent.mp4")
