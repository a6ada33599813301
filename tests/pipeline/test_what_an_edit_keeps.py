"""An edit changes only what was asked, as ffprobe reads its file. The film repeats what the model saw."""

from dataclasses import replace
from fractions import Fraction
from itertools import repeat

import av
import numpy as np
import pytest

from comfyui_h3 import H3Error, H3Pipeline
from comfyui_h3.h3.base.reporting import no_progress
from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape, samples_in
from comfyui_h3.h3.media.colour import Signal
from comfyui_h3.h3.media.files import read_media
from comfyui_h3.h3.media.footage_formats import format_notes
from comfyui_h3.h3.media.footage_tracks import CONVERTS_SUBTITLES, COPIES_TIMECODE
from comfyui_h3.h3.media.footage_writer import write_footage
from comfyui_h3.h3.media.inventory import later_timecode
from comfyui_h3.h3.media.pixels import widened
from comfyui_h3.h3.models.dit.network import DiT
from comfyui_h3.h3.pipeline.placements.edit_plan import Editing, plan_edit
from comfyui_h3.h3.request.edit import video_source
from comfyui_h3.h3.request.request import Delivery
from comfyui_h3.harness.colour_files import BT2020, HLG, P3, PQ, encoded, write_coded
from comfyui_h3.harness.media_files import tag_rotation
from support import ffprobe
from support.command import h3, refusal

SMALL = {"num_frames": 22, "allow_untrained_length": True, "steps": 1, "callback": lambda event: None}
CUES = "1\n00:00:00,200 --> 00:00:00,600\nTom & Zoé\nagain\n\n2\n00:00:01,200 --> 00:00:01,500\nBye\n"
CHAPTERS = ";FFMETADATA1\n[CHAPTER]\nTIMEBASE=1/10\nSTART=0\nEND=16\ntitle=Opening\n"


def edited(video, path, paint=lambda pixels: pixels, trimmed_to=None, saving=None, **asked):
    """Writes an edit of the first half second, and gives the notes."""
    video = video if hasattr(video, "frames") else read_media(video, "It")
    canvas = Canvas(64, 32)
    edit = plan_edit(Editing(video_source(video), 0, 0.5, **asked), ClipShape(canvas, 22), None)
    footage = replace(edit.footage, trimmed_to=trimmed_to)
    format = Delivery(**saving or {}).format_over(path, footage)
    seen = [paint(np.array(image)) for image in edit.source.pictures(edit.first, edit.frames, canvas, False)]
    film = seen if format.bits == 8 else list(map(widened, seen))
    sound, notes = np.zeros((2, samples_in(edit.frames)), np.float32), format_notes(footage, format)
    settings = {"crf": 4, "tags": {}, "progress": no_progress, "note": notes.append, "format": format}
    with path.open("wb") as file:
        write_footage(file, footage, lambda first: iter(film[first:]), edit.frames, sound, **settings)
    return "\n".join(notes)


def camera(path, *options, size="64x32", seconds=1):
    ffprobe.ffmpeg("-f", "lavfi", "-i", f"testsrc2=s={size}:r=25:d={seconds}", *options, path)
    return path


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    """A MOV with a timecode, a reel, a chapter, subtitles, and two sound tracks. The second is the main."""
    folder = tmp_path_factory.mktemp("master")
    (folder / "words.srt").write_text(CUES, "utf-8")
    (folder / "chapters.txt").write_text(CHAPTERS)
    inputs = [part for hertz in (300, 500) for part in ("-f", "lavfi", "-i", f"sine={hertz}:r=48000:d=1.6")]
    inputs += "-i", folder / "words.srt", "-i", folder / "chapters.txt"
    options = (
        "-map 0 -map 1 -map 2 -map 3 -map_chapters 4 -pix_fmt yuv420p -c:a pcm_s16le -c:s mov_text "
        "-timecode 01:02:03:04 -metadata:s:v reel_name=A007 -metadata:s:a:0 language=fra "
        "-metadata:s:a:1 language=eng -metadata:s:s:0 language=ger -disposition:a:0 0 -disposition:a:1 default"
    )
    return camera(folder / "master.mov", *inputs, *options.split(), seconds=1.6)


def tags_of(path):
    found = ffprobe.ffprobe(path)
    holders = [found["format"], *found["streams"]]
    return {key.lower(): text for holder in holders for key, text in holder.get("tags", {}).items()}


def cues_of(path):
    return ffprobe.ffmpeg("-i", path, "-c:s", "text", "-f", "srt", "-").decode().replace("\r", "").strip()


converts = pytest.mark.skipif(not CONVERTS_SUBTITLES, reason="this PyAV cannot encode subtitles")


@pytest.mark.parametrize(
    "suffix", ["mov", "mp4", *(pytest.param(each, marks=converts) for each in ("mkv", "webm"))]
)
def test_timecode_reel_languages_other_tracks_and_subtitles_stay(master, tmp_path, suffix):
    edited(master, path := tmp_path / f"out.{suffix}")
    found, tags = ffprobe.ffprobe(path), tags_of(path)
    assert (tags["timecode"], tags["reel_name"]) == ("01:02:03:04", "A007")
    assert ("tmcd" in [stream["codec_tag_string"] for stream in found["streams"]]) == (suffix in ("mov", "mp4"))
    tracks = [stream for stream in found["streams"] if stream["codec_type"] in ("audio", "subtitle")]
    assert [stream["tags"]["language"] for stream in tracks] == ["fra", "eng", "ger"]
    assert [stream["disposition"]["default"] for stream in tracks[:2]] == [0, 1]
    assert [chapter["tags"]["title"] for chapter in found["chapters"]] == ["Opening"]
    if suffix != "webm":  # whose Opus starts 7 ms early, which ffmpeg adds to the times
        assert cues_of(path) == CUES.strip()
    other, main = (ffprobe.samples(path, track)[0, 2400:19_200] for track in (0, 1))
    error = np.abs(other - ffprobe.samples(master, 0)[0, 2400:19_200]).max()
    assert error <= (0 if suffix in ("mov", "mkv") else 0.02) and np.abs(main).max() < 0.001


@converts
def test_subtitles_of_a_matroska_file_go_into_a_mov_with_their_language(master, tmp_path):
    source, path = tmp_path / "in.mkv", tmp_path / "out.mov"
    ffprobe.ffmpeg(
        "-i", master, "-c:v", "copy", "-an", "-c:s", "ass", "-metadata:s:s:0", "language=zho", source
    )
    assert "subtitles are converted" in edited(source, path)
    assert cues_of(path) == CUES.strip() and ffprobe.streams(path, "subtitle")[0]["tags"]["language"] == "chi"


@pytest.mark.parametrize("clock", ["", "-bsf:v h264_metadata=tick_rate=2000"], ids=["rate", "clock"])
def test_a_copied_picture_keeps_its_timecode_even_if_it_states_its_clock_as_its_rate(tmp_path, clock):
    options = f"-pix_fmt yuv420p {clock} -timecode 01:00:00:00"
    source, path = camera(tmp_path / "in.mp4", *options.split()), tmp_path / "out.mp4"
    notes = edited(source, path, keep="picture")
    assert ffprobe.packets(path)[0]["data_hash"] == ffprobe.packets(source)[0]["data_hash"]
    assert tags_of(path)["timecode"] == "01:00:00:00"
    has_track = "tmcd" in [stream["codec_tag_string"] for stream in ffprobe.streams(path, "data")]
    assert has_track == COPIES_TIMECODE != ("only as a tag" in notes)


def recorded(path, layout, codec="pcm_s24le", level=0.1):
    """A video with another tone in each channel."""
    tones = "|".join(f"{level}*sin({600 + 150 * n}*t)" for n in range(av.AudioLayout(layout).nb_channels))
    sound = "-f", "lavfi", "-i", f"aevalsrc={tones}:c={layout}:s=48000:d=1"
    return camera(path, *sound, "-pix_fmt", "yuv420p", "-c:a", codec)


@pytest.mark.parametrize(
    ("layout", "suffix"), [("2.1", "mov"), ("4.0", "mkv"), ("7.1(wide)", "wav"), ("5.1(side)", "flac")]
)
def test_a_lossless_format_keeps_every_channel_of_any_layout(tmp_path, layout, suffix):
    source, path = recorded(tmp_path / "in.mov", layout), tmp_path / f"out.{suffix}"
    assert "mixed" not in edited(source, path)
    assert np.array_equal(ffprobe.samples(path)[:, 40_000:], ffprobe.samples(source)[:, 40_000:])
    assert ffprobe.streams(path, "audio")[0]["channel_layout"] == layout


@pytest.mark.parametrize(("layout", "is_mixed"), [("2.1", True), ("5.1(side)", False)])
def test_a_lossy_format_says_when_it_mixes_the_channels(tmp_path, layout, is_mixed):
    notes = edited(recorded(tmp_path / "in.mov", layout), tmp_path / "out.mp4")
    assert (f"mixed from {layout}" in notes) == is_mixed


def test_a_kept_main_track_of_sixteen_channels_is_copied_or_its_loss_is_told(tmp_path):
    source, path = recorded(tmp_path / "in.mov", "hexadecagonal"), tmp_path / "out.mov"
    assert "Warning" not in edited(source, path, keep="sound")
    assert np.array_equal(ffprobe.samples(path), ffprobe.samples(source))
    notes = edited(source, tmp_path / "out.mp4", keep="sound")
    assert "cannot hold its sound track of 16 channels. A .mov" in notes
    assert "to stereo" in edited(source, path)


@pytest.mark.parametrize("suffix", ["mov", "mkv", "wav"])
def test_a_recording_in_floats_keeps_its_peaks_above_full_scale(tmp_path, suffix):
    source, path = recorded(tmp_path / "in.mov", "stereo", "pcm_f32le", level=2), tmp_path / f"out.{suffix}"
    edited(source, path)
    kept, own = (ffprobe.samples(each)[:, 40_000:] for each in (path, source))
    assert np.array_equal(kept, own) and kept.max() > 1.9


def test_a_larger_result_is_all_the_films_with_the_sources_rate_tracks_and_timecode(master, tmp_path):
    edit = plan_edit(
        Editing(video_source(read_media(master, "It")), keep="sound"), ClipShape(Canvas(64, 32), 56), None
    )
    footage, path = replace(edit.footage, size=(128, 64)), tmp_path / "out.mov"
    settings = {"crf": 4, "tags": {}, "progress": no_progress, "note": print}
    with path.open("wb") as file:
        white, silence = np.full((32, 64, 3), 65_535, np.uint16), np.zeros((2, 8), np.float32)
        format = Delivery().format_over(path, footage)
        write_footage(
            file, footage, lambda first: repeat(white), edit.frames, silence, **settings, format=format
        )
    frames = ffprobe.frames(path)
    assert (
        frames.shape == (40, 64, 128, 3) and frames.min() > 250 and tags_of(path)["timecode"] == "01:02:03:04"
    )
    assert all(np.array_equal(ffprobe.samples(path, track), ffprobe.samples(master, track)) for track in (0, 1))


def test_a_trimmed_source_has_the_timecode_subtitles_and_tracks_of_its_part(master, tmp_path):
    edited(read_media(master, "It").trimmed(1), path := tmp_path / "out.mov", trimmed_to=Fraction(2, 5))
    assert tags_of(path)["timecode"] == "01:02:04:04"
    assert cues_of(path) == "1\n00:00:00,200 --> 00:00:00,400\nBye"
    assert np.array_equal(ffprobe.samples(path), ffprobe.samples(master)[:, 48_000:67_200])


@pytest.mark.parametrize(
    ("start", "frames", "rate", "later"),
    [
        ("00:00:59;29", 1, 29.97, "00:01:00;02"),
        ("00:09:59;29", 1, 29.97, "00:10:00;00"),
        ("00:00:00;00", 1799, 29.97, "00:00:59;29"),
        ("00:00:00;00", 215_784, 59.94, "01:00:00;00"),
        ("23:59:59:23", 2, 23.976, "00:00:00:01"),
    ],
)
def test_timecodes_count_on_across_dropped_numbers_and_midnight(start, frames, rate, later):
    assert later_timecode(start, frames, Fraction(rate)) == later


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("hq.mov", "-c:v prores_ks -profile:v hq -pix_fmt yuv422p10le"),
        ("lt.mov", "-c:v prores_aw -profile:v 1 -pix_fmt yuv422p10le"),
        ("alpha.mov", "-c:v prores_ks -profile:v 4444 -pix_fmt yuva444p10le"),
        ("dnxhr.mov", "-c:v dnxhd -profile:v dnxhr_lb -pix_fmt yuv422p"),
    ],
)
def test_untouched_frames_of_an_intra_frame_source_are_its_own_packets(tmp_path, name, options):
    source = camera(tmp_path / name, *options.split(), size="256x128" if "dnx" in name else "64x32")
    edited(source, path := tmp_path / "out.mov", paint=np.zeros_like)
    before, after = (ffprobe.packets(each) for each in (source, path))
    assert [a["data_hash"] == b["data_hash"] for a, b in zip(before, after, strict=True)] == [False] * 19 + [
        True
    ] * 6
    assert [packet["pts_time"] for packet in after] == [packet["pts_time"] for packet in before]
    forms = [ffprobe.streams(each, "video")[0] for each in (source, path)]
    assert len({(form["codec_name"], form["profile"], form["pix_fmt"]) for form in forms}) == 1
    assert ffprobe.frames(path)[:17].max() < 3


@pytest.mark.parametrize("pixels", ["yuv422p10le", "bgr0"])
def test_a_lossless_source_keeps_its_pixels_exactly_and_its_packets_once_they_are_ours(tmp_path, pixels):
    source = camera(tmp_path / "in.mkv", "-c:v", "ffv1", "-pix_fmt", pixels)
    edited(source, once := tmp_path / "once.mkv", paint=np.zeros_like)
    edited(once, twice := tmp_path / "twice.mkv", paint=np.invert)
    before, after = (ffprobe.frames(each, "rgb48le") for each in (source, twice))
    assert np.array_equal(before[19:], after[19:]) and after[:17].min() > 64_000
    hashes = [[packet["data_hash"] for packet in ffprobe.packets(each)[19:]] for each in (once, twice)]
    assert hashes[0] == hashes[1] and ffprobe.streams(twice, "video")[0]["pix_fmt"] == pixels


def bright(path, transfer):
    """Ten bits of HDR, from shadow to three times reference white, with a margin of 0.6 s after the edit."""
    light = np.geomspace(0.02, 3, 64)[:, None] * np.array([1, 0.8, 0.6]) * np.ones((32, 1, 1))
    return write_coded(path, encoded(light, BT2020, transfer), BT2020, (BT2020, BT2020, transfer), 10, 24)


@pytest.mark.parametrize(
    ("transfer", "suffix", "turn"), [(HLG, "mp4", 0), (PQ, "mov", 0), (HLG, "mkv", 0), (HLG, "mov", 180)]
)
def test_hdr_stays_and_the_patch_matches_it(tmp_path, transfer, suffix, turn):
    source = bright(tmp_path / "in.mp4", transfer)
    if turn:
        tag_rotation(source, turn)
    path = tmp_path / f"out.{suffix}"
    assert "converted back to its HDR" in edited(source, path)
    form = ffprobe.streams(path, "video")[0]
    assert form["color_transfer"] == {HLG: "arib-std-b67", PQ: "smpte2084"}[transfer]
    assert form["color_primaries"] == "bt2020" and form["pix_fmt"].endswith(("10le", "16le"))
    before, after = (ffprobe.frames(each, "rgb48le")[:, :, 2:-2] / 65_535 for each in (source, path))
    patch, rest = np.abs(after - before)[:17].mean(), np.abs(after - before)[19:].mean()
    seen = np.array(next(read_media(source, "It").frames(0, print)).load().image)[:, 2:-2] / 255
    print(f"Mean error: patch {patch:.4f}, rest {rest:.4f}; unconverted {np.abs(seen - before[0]).mean():.4f}")
    assert max(patch, rest) < 0.006 and np.abs(seen - before[0]).mean() > 0.05


def test_a_wide_gamut_of_eight_bits_stays_in_h264(tmp_path):
    green = np.full((32, 64, 3), encoded([0.1, 0.5, 0.1], P3, 1))
    source = write_coded(tmp_path / "in.mp4", green, 1, (1, P3, 1), 8, 24)
    edited(source, path := tmp_path / "out.mp4")
    form = ffprobe.streams(path, "video")[0]
    assert (form["codec_name"], form["color_primaries"]) == ("h264", "smpte432")
    before, after = (ffprobe.frames(each, "yuv444p").astype(int) for each in (source, path))
    assert np.abs(after - before).max() <= 2


@pytest.mark.parametrize("signal", [(BT2020, HLG), (BT2020, PQ), (P3, 13), (BT2020, 1)])
def test_any_standard_colour_comes_back_from_another_signal(signal):
    top = 228 if HLG in signal else 255  # above its reference white, HLG has no strong colours
    levels = np.random.default_rng(0).integers(24, top + 1, (16, 16, 3), np.uint8)
    back = Signal(*signal).to_standard(Signal(*signal).from_standard(widened(levels)))
    assert np.abs(back.astype(int) - levels).max() <= 1


def test_a_portrait_ten_bit_video_keeps_its_levels_in_an_mp4(tmp_path):
    ramp = np.linspace(0.4, 0.45, 64)[:, None] * np.ones((32, 1, 3))
    tag_rotation(source := write_coded(tmp_path / "in.mp4", ramp, 1, (1, 1, 1), 10, 24), 90)
    path = tmp_path / "out.mp4"
    assert "HEVC 10-bit, which keeps its 10-bit colour" in edited(source, path)
    last = ffprobe.frames(path, "yuv444p10le")[-1, :, 16, 0].astype(int)
    assert np.abs(last - (64 + 876 * ramp[0, ::-1, 0])).max() < 2 and len(np.unique(last)) > 30


@pytest.mark.slow
def test_a_format_that_cannot_hold_hdr_is_refused_before_sampling(tiny, tmp_path, monkeypatch):
    source = bright(tmp_path / "in.mp4", HLG)
    command = "edit", source, f"--model={tiny}", "--prompt=Rain.", "--frames=22", "--allow-untrained-length"
    with monkeypatch.context() as patch:
        patch.delattr(DiT, "forward")
        for output in ["out.webm"], ["out.mp4", "--codec=h264"], ["f_%03d.png"]:
            message = refusal(*command, "-o", tmp_path / output[0], *output[1:])
            assert "cannot hold its 10-bit HDR. Write a .mp4 (HEVC 10-bit)" in message
    result = h3(*command, "--to=0.5", "--steps=1", "-o", tmp_path / "out.mp4", "--drop-unsupported")
    form = ffprobe.streams(tmp_path / "out.mp4", "video")[0]
    assert (form["codec_name"], form["color_transfer"]) == ("h264", "bt709")
    assert any("cannot hold its 10-bit HDR" in note for note in result["notes"])


@pytest.mark.slow
def test_python_saves_the_result_elsewhere_before_it_refuses_a_format(tiny, tmp_path):
    source = bright(tmp_path / "in.mp4", HLG)
    clip = H3Pipeline.from_pretrained(tiny, resume=False).edit(source, "Rain.", end=0.5, **SMALL)
    with pytest.raises(H3Error, match=r"The result is in .*in\.2\.mp4"):
        clip.save(tmp_path / "in.webm")
    assert ffprobe.streams(tmp_path / "in.2.mp4", "video")[0]["color_transfer"] == "arib-std-b67"
    assert not (tmp_path / "in.webm").exists()


def test_a_new_part_alone_has_the_sources_format_and_goes_on_with_its_timecode(tiny, master, tmp_path):
    pipe, small = H3Pipeline.from_pretrained(tiny, resume=False), SMALL | {"overlap": 5, "new_part_only": True}
    clip = pipe.extend(master, "Rain.", megapixels=0.008, **small)
    for each, timecode in (clip, "01:02:04:19"), (pipe.extend(clip, "Snow.", **small), "01:02:05:11"):
        each.save(path := tmp_path / "new.mov")
        (picture,), (sound,) = (ffprobe.streams(path, kind) for kind in ("video", "audio"))
        assert (picture["width"], picture["r_frame_rate"], picture["nb_frames"]) == (64, "25/1", "17")
        assert (sound["sample_rate"], sound["duration"], sound["tags"]["language"]) == (
            "48000",
            "0.680000",
            "eng",
        )
        assert tags_of(path)["timecode"] == timecode and ffprobe.samples(path).std() > 0.01
    assert clip.latents.clip_shape().canvas.width == 128
