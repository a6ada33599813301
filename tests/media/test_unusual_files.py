"""Valid files that used to be called damaged, and messages that name what is really wrong."""

import struct
import wave
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.media.files import read_media, starting_at, to_media, to_picture, to_track
from comfyui_h3.h3.media.video import survey, video_seconds
from comfyui_h3.h3.request.media import Conformed, with_sound
from comfyui_h3.harness.media_files import footage, tone, write_sound, write_video
from comfyui_h3.harness.pictures import picture, saved
from support.command import refusal
from support.links import make_link, make_pipe

GREEN = 40, 180, 60


def refused(read, *arguments):
    with pytest.raises(H3Error) as caught:
        read(*arguments)
    return str(caught.value)


def coded(codec, pixels):
    """One picture in this codec, as its file holds it."""
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.time_base = 48, 32, pixels, Fraction(1)
    return b"".join(map(bytes, [*encoder.encode(av.VideoFrame.from_image(picture(48, 32))), *encoder.encode()]))


def psd(bits):
    header = b"8BPS" + struct.pack(">H6xHIIHH", 1, 3, 32, 48, bits, 3) + bytes(14)
    return header + b"".join(bytes([level]) * (48 * 32 * bits // 8) for level in GREEN)


def float_tiff():
    tags = {256: 4, 257: 4, 258: 32, 259: 1, 262: 2, 273: 200, 277: 3, 278: 4, 279: 192, 339: 3}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return (b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries).ljust(200, b"\0") + bytes(192)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_tags_in_an_old_code_page_do_not_keep_a_file_from_opening(name, tmp_path):
    def titled(stream):
        stream.container.metadata["title"] = stream.metadata["title"] = "TITLE!"

    path = write_video(tmp_path / name, footage(5), sound=tone(0.2), prepare=titled)
    assert b"TITLE!" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"TITLE!", "我的家".encode("gbk")))
    video = read_media(path, "Video 1")
    assert video_seconds(video) == pytest.approx(5 / 24, abs=0.002) and video.track is not None


def test_an_empty_packet_shows_the_frame_before_it_again(tmp_path):
    """As Theora stores a frame that did not change. PyAV cannot encode that codec, and any other will do."""
    whole, thinned = (
        write_video(tmp_path / "a.nut", footage(24), codec="mjpeg", pixels="yuvj420p"),
        [1, 2, 21, 22, 23],
    )
    with av.open(str(whole)) as source, av.open(str(tmp_path / "b.nut"), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for index, packet in enumerate(list(source.demux())[:-1]):
            copy = av.Packet(b"" if index in thinned else bytes(packet))
            copy.pts, copy.dts, copy.time_base, copy.stream = packet.pts, packet.dts, packet.time_base, stream
            copy.is_keyframe = index not in thinned
            target.mux(copy)
    with av.open(str(tmp_path / "b.nut")) as written:
        assert sum(not packet.size for packet in written.demux()) == len(thinned) + 1
    images = [frame.load().image for frame in read_media(whole, "It").frames(Fraction(0), print)]
    video = read_media(tmp_path / "b.nut", "It")
    shown = [images.index(frame.load().image) for frame in video.frames(Fraction(0), print)]
    assert shown == [0, 0, 0, *range(3, 21), 20, 20, 20]
    assert (survey(video, 99)[0].notes, round(24 * video_seconds(video))) == ((), 24)


@pytest.mark.parametrize("name", ["100%d.png", "%03d.jpg", "a.%d", "50% {of} [it].png"])
def test_a_name_is_never_a_pattern(tmp_path, name):
    images = [Image.fromarray(frame) for frame in footage(6)]
    images[0].save(tmp_path / name, "PNG", save_all=True, append_images=images[1:], duration=125)
    assert survey(read_media(tmp_path / name, "It"), 99)[1] == 18


@pytest.mark.parametrize("kind", ["add_text", "add_itxt"])
def test_a_png_with_a_large_compressed_workflow_is_read(tmp_path, kind):
    texts, exif = PngImagePlugin.PngInfo(), Image.Exif()
    getattr(texts, kind)("workflow", "x" * 2_000_000, zip=True)
    exif[ExifTags.Base.Orientation] = 3
    path = saved(picture(48, 32), tmp_path / "a.png", pnginfo=texts, exif=exif)
    assert np.array_equal(read_media(path, "It").image, picture(48, 32).rotate(180))
    with pytest.raises(ValueError, match="too large"):
        Image.open(path)


def test_photoshop_and_dv_files_are_read(tmp_path):
    (tmp_path / "a.psd").write_bytes(psd(8))
    assert read_media(tmp_path / "a.psd", "It").image.getpixel((5, 5)) == GREEN
    path = write_video(tmp_path / "a.dv", np.full((2, 576, 720, 3), GREEN, np.uint8), 25, codec="dvvideo")
    assert survey(read_media(path, "It"), 5)[0].image.getpixel((5, 5)) == pytest.approx(GREEN, abs=3)


def test_a_cameras_motion_jpeg_with_exif_in_each_frame_is_read(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Make] = "A camera"
    with av.open(str(tmp_path / "a.avi"), "w") as container:
        stream = container.add_stream("mjpeg", 24, width=48, height=32, pix_fmt="yuvj420p")
        packet = av.Packet(saved(Image.new("RGB", (48, 32), GREEN), tmp_path / "a.jpg", exif=exif).read_bytes())
        packet.stream, packet.pts, packet.dts, packet.time_base = stream, 0, 0, Fraction(1, 24)
        container.mux(packet)
    first, _ = survey(read_media(tmp_path / "a.avi", "It"), 5)
    assert first.image.getpixel((5, 5)) == pytest.approx(GREEN, abs=3)


def test_a_phones_photo_with_a_gain_map_is_one_picture(tmp_path):
    path = saved(
        picture(48, 32), tmp_path / "a.jpg", format="MPO", save_all=True, append_images=[picture(8, 8)]
    )
    assert read_media(path, "It").notes == ()


def test_a_raw_photos_preview_and_clipped_floats_are_noted(tmp_path):
    preview = saved(picture(48, 32), tmp_path / "a.dng", format="TIFF", tiffinfo={254: 1})
    assert "only its preview of 48×32" in read_media(preview, "It").notes[0]
    assert read_media(saved(picture(48, 32), tmp_path / "a.tif"), "It").notes == ()
    for level, count in (200.0, 1), (0.5, 0):
        assert len(read_media(saved(Image.new("F", (8, 8), level), tmp_path / "b.tif"), "It").notes) == count


UNREADABLE = {
    "JPEG XL": lambda: b"\xff\x0a" + bytes(range(200)),
    "a JPEG XL": lambda: b"\0\0\0\x0cJXL \r\n\x87\n\0\0\0\x14ftypjxl \0\0\0\0jxl " + bytes(range(200)),
    "OpenEXR": lambda: coded("exr", "gbrpf32le"),
    "Radiance HDR": lambda: coded("hdr", "gbrpf32le"),
    "DPX": lambda: coded("dpx", "rgb24"),
    "TIFF that cannot be read: one of floats": float_tiff,
    "Photoshop": lambda: psd(16),
    "HEIF": lambda: b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(200),
    "damaged": lambda: b"\0\0\0\x18ftypavif\0\0\0\0mif1avif" + bytes(200),
    "bare video stream": lambda: coded("libx264", "yuv420p"),
    "SVG": lambda: b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>',
    "PDF": lambda: b"%PDF-1.7\n",
    "a web page": lambda: b"\xef\xbb\xbf\n<!DOCTYPE html><html><svg/>Sign in</html>",
    "a playlist": lambda: b"#EXTM3U\nsong.mp3\n",
    "git lfs pull": lambda: b"version https://git-lfs.github.com/spec/v1\n",
    "but text": lambda: "一只猫。\r\n".encode(),
    "an archive": lambda: b"PK\x03\x04" + bytes(99),
    "a shortcut": lambda: b"L\0\0\0\x01\x14\x02\0" + bytes(99),
    "weights or latents": lambda: struct.pack("<Q", 9) + b'{"a": {}}',
    "begins with zeros": lambda: bytes(4000),
    "it is empty": lambda: b"",
    "damaged or cut short (a PNG": lambda: coded("png", "rgb24")[:30],
    "damaged or cut short (image file is truncated": lambda: coded("png", "rgb24")[:2000],
}


@pytest.mark.parametrize("read", [to_media, to_picture])
@pytest.mark.parametrize("words", UNREADABLE)
def test_a_file_that_cannot_be_read_is_named_for_what_it_is(tmp_path, words, read):
    (tmp_path / "a.png").write_bytes(UNREADABLE[words]())
    assert words in refused(read, tmp_path / "a.png", "It")


def test_media_of_the_wrong_kind_are_named(tmp_path):
    video, still = write_video(tmp_path / "a.mp4", footage(5)), saved(picture(48, 32), tmp_path / "a.png")
    assert "is a video or a sound, not a picture" in refused(to_picture, video, "It")
    assert "has no sound track" in refused(to_track, video, "It")
    assert "is a picture, not a sound" in refused(to_track, still, "It")
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
    for read in to_track, to_media:
        assert "its sound is empty or cannot be decoded" in refused(read, tmp_path / "a.wav", "It")


@pytest.mark.parametrize("read", [to_media, to_picture, to_track])
@pytest.mark.parametrize(
    ("path", "words"),
    [
        (".", "it is a folder"),
        ('"a.png"', "its quotes were taken as part of its name"),
        ("C:\temp\a.png", "backslash"),
        ("a\0.png", "is not a path"),
        ("a" * 300, "too long"),
        ("https:///a.png", "is a web address"),
    ],
)
def test_a_bad_path_is_named_for_what_it_is(tmp_path, monkeypatch, path, words, read):
    monkeypatch.chdir(tmp_path)
    assert words in refused(read, path, "It")


@pytest.mark.parametrize("read", [to_media, to_picture, to_track])
def test_a_bad_link_is_named_for_what_it_is(tmp_path, read):
    make_link(tmp_path / "loop", "loop")
    make_link(tmp_path / "dangling", "gone.png")
    assert "leads back to itself" in refused(read, tmp_path / "loop", "It")
    assert "leads back to itself" in refused(read, tmp_path / "loop/a.png", "It")
    assert "it is a link to gone.png, which does not exist" in refused(read, tmp_path / "dangling", "It")


@pytest.mark.parametrize("read", [to_media, to_picture, to_track])
def test_a_pipe_is_named_for_what_it_is(tmp_path, read):
    make_pipe(tmp_path / "pipe")
    assert "is a pipe or a device" in refused(read, tmp_path / "pipe", "It")


@pytest.mark.parametrize(
    "command",
    [
        *(
            f"generate {flag} loop"
            for flag in ("--model", "--reference", "--prompt-file", "--save-latents", "-o")
        ),
        *("generate --guide loop 3", "generate --lora loop:0.5", "generate --state-dir loop/a"),
        *("check loop", "inspect loop", "decode loop", "edit loop", "tiny loop", "finetune --data loop"),
    ],
)
def test_a_link_to_itself_gets_one_message_from_any_flag(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    make_link("loop", "loop")
    assert "leads back to itself" in refusal(*command.split())


@pytest.mark.parametrize("name", ["a.wav", "a.flac", None])
def test_a_start_past_a_sounds_end_gives_its_length(tmp_path, name):
    codec = "flac" if name == "a.flac" else "pcm_s16le"
    track = to_track(write_sound(tmp_path / name, tone(3), codec=codec) if name else (tone(3), 32_000), "It")

    def message(start):
        return refused(with_sound, Conformed("It"), track.trimmed(start), 32_000)

    assert message(30) == "It lasts 3.00 s, so a start at 30 s is past its end. Choose an earlier start."
    assert message(2.99).startswith("It lasts 3.00 s and gives 10 ms from 2.99 s on")


@pytest.mark.parametrize("name", ["a.mp4", "a.ts", None])
def test_a_start_past_a_videos_end_gives_its_length(tmp_path, name):
    video = to_media(write_video(tmp_path / name, footage(36)) if name else footage(36), "It")
    expected = "It lasts 1.50 s, so a start at 30 s is past its end. Choose an earlier start."
    assert refused(survey, video.trimmed(30), 5) == refused(video_seconds, video.trimmed(30)) == expected
    assert "trimmed to 0.50 s" in refused(starting_at, video.trimmed(0.2, 0.5), 0.6, "start_time")
