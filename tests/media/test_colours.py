"""What the model sees is what a viewer shows: profiles, tags, HDR, transparency and interlacing."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin, features

from comfyui_h3.h3.base.reporting import no_progress
from comfyui_h3.h3.media.files import read_media, to_picture
from comfyui_h3.h3.media.video import survey
from comfyui_h3.h3.training.data.buckets import Limits, sort_into_buckets
from comfyui_h3.h3.training.data.clips import read_clips
from comfyui_h3.harness.colour_files import (
    BT2020,
    HLG,
    P3,
    PQ,
    adobe_rgb,
    encoded,
    linear_grey,
    press_inks,
    write_coded,
)
from comfyui_h3.harness.media_files import combed, filtered, write_interlaced, write_video
from comfyui_h3.harness.pictures import picture, saved

GREEN, ADOBE_GREEN = (40, 180, 60), (106, 179, 72)
COLOURS = np.array([GREEN, (190, 140, 110), (180, 40, 40), (60, 90, 190), (20, 20, 20), (128, 128, 128)])
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))


def first(path):
    return survey(read_media(path, "It"), 5)[0]


def gap(image, expected):
    return np.abs(np.asarray(image, int) - np.asarray(expected, int)).max()


def patches(values):
    return np.asarray(values)[None].repeat(16, 0).repeat(16, 1)


def centres(image):
    return np.asarray(image)[8, 8::16]


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
def test_adobe_rgb_is_converted(tmp_path, suffix):
    options = {"icc_profile": adobe_rgb(), "lossless": True, **({"quality": 100} if suffix == ".jpg" else {})}
    path = saved(Image.new("RGB", (16, 16), ADOBE_GREEN), tmp_path / f"a{suffix}", **options)
    with Image.open(path) as image:
        for read in read_media(path, "It"), to_picture(image, "It"):
            assert gap(read.image, GREEN) <= 3
            assert read.notes == ("It: its colours were converted from Adobe RGB to sRGB.",)
            assert to_picture(read.image, "Again").notes == ()
        assert image.info["icc_profile"] == adobe_rgb()  # the caller's own is left alone


@pytest.mark.parametrize(
    ("mode", "suffix", "profile", "managed_as"),
    [
        ("CMYK", ".jpg", press_inks, "CMYK"),
        ("CMYK", ".tif", press_inks, "CMYK"),
        ("L", ".png", linear_grey, "L"),
        ("LA", ".png", linear_grey, "L"),
        ("P", ".png", adobe_rgb, "RGB"),
        ("RGBA", ".png", adobe_rgb, "RGB"),
    ],
)
def test_each_mode_matches_pillows_managed_conversion(tmp_path, mode, suffix, profile, managed_as):
    path = saved(picture(48, 32).convert(mode), tmp_path / f"a{suffix}", icc_profile=profile())
    with Image.open(path) as image:
        own = image.convert(managed_as)
    managed = ImageCms.profileToProfile(own, io.BytesIO(profile()), SRGB, outputMode="RGB")
    assert gap(read_media(path, "It").image, managed) == 0
    assert gap(own.convert("RGB"), managed) > 30


def test_sixteen_bit_grey_keeps_its_profile(tmp_path):
    image = Image.fromarray(np.full((16, 16), 32768, np.uint16))
    assert gap(read_media(saved(image, tmp_path / "a.png", icc_profile=linear_grey()), "It").image, 188) <= 1


def test_the_white_behind_transparency_is_added_after_the_profile(tmp_path):
    image = Image.new("RGBA", (16, 16), (*ADOBE_GREEN, 128))
    read = read_media(saved(image, tmp_path / "a.png", icc_profile=adobe_rgb()), "It")
    assert gap(read.image, (147, 217, 157)) <= 2


@pytest.mark.parametrize(
    ("mode", "profile", "words"),
    [
        ("RGB", SRGB.tobytes(), None),
        ("L", SRGB.tobytes(), None),
        ("RGB", adobe_rgb()[:200], "was ignored"),
        ("RGB", press_inks(), "was ignored"),
        ("CMYK", None, "CMYK with no colour profile"),
    ],
    ids=["sRGB", "sRGB on grey", "cut short", "CMYK's on RGB", "CMYK without"],
)
def test_a_profile_that_says_nothing_new_leaves_the_pixels(tmp_path, mode, profile, words):
    image = picture(48, 32).convert(mode)
    read = read_media(saved(image, tmp_path / "a.tif", icc_profile=profile), "It")
    assert gap(read.image, image.convert("RGB")) == 0
    assert [words in note for note in read.notes] == ([True] if words else [])


@pytest.mark.parametrize("name", ["a.png", "a.mov"])
def test_the_profile_of_a_video_of_pngs_is_applied(tmp_path, name):
    green, red = (Image.new("RGB", (16, 16), colour) for colour in (ADOBE_GREEN, "red"))
    saved(green, tmp_path / "a.png", save_all=True, append_images=[red], icc_profile=adobe_rgb())
    with av.open(str(tmp_path / "a.mov"), "w") as container:
        stream = container.add_stream("png", 24, width=16, height=16, pix_fmt="rgb24")
        packet = av.Packet(saved(green, tmp_path / "b.png", icc_profile=adobe_rgb()).read_bytes())
        packet.stream, packet.pts, packet.dts, packet.time_base = stream, 0, 0, Fraction(1, 24)
        container.mux(packet)
    assert gap(first(tmp_path / name).image, GREEN) <= 3


@pytest.mark.parametrize(
    ("width", "height", "matrix", "tag", "is_guessed"),
    [
        (1280, 720, 1, 2, True),
        (1280, 544, 1, 2, True),
        (480, 864, 1, 2, True),
        (1024, 576, 6, 2, False),
        (1280, 720, 6, 6, False),
    ],
)
def test_untagged_video_is_read_as_players_read_its_size(tmp_path, width, height, matrix, tag, is_guessed):
    rgb = np.full((height, width, 3), GREEN) / 255
    read = first(write_coded(tmp_path / "a.mp4", rgb, matrix, (tag, 2, 2), count=1))
    assert gap(read.image, GREEN) <= 3
    assert ["BT.709" in note for note in read.notes] == [True] * is_guessed


@pytest.mark.parametrize(
    ("primaries", "transfer", "words"),
    [(BT2020, PQ, "HDR (PQ)"), (BT2020, HLG, "HDR (HLG)"), (BT2020, 14, "BT.2020"), (P3, 1, "Display P3")],
)
def test_colours_below_the_knee_come_back_as_they_were(tmp_path, primaries, transfer, words):
    rgb = patches(encoded((COLOURS / 255) ** 2.4, primaries, transfer))
    read = first(write_coded(tmp_path / "a.mp4", rgb, BT2020, (BT2020, primaries, transfer), bits=10))
    assert gap(centres(read.image), COLOURS) <= 3
    assert gap(centres(255 * rgb), COLOURS) > 40
    assert [words in note for note in read.notes] == [True]


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_highlights_follow_ffmpegs_mobius_curve(tmp_path, transfer):
    light = np.array([(1, 1, 1), (2, 2, 2), (4.9, 4.9, 4.9), (2.5, 1.2, 0.4), (0.5, 0.9, 1.6), (0.7, 0.6, 0.3)])
    rgb = patches(encoded(light, BT2020, transfer))
    read = first(write_coded(tmp_path / "a.mp4", rgb, BT2020, (BT2020, BT2020, transfer), bits=10))
    linear = av.VideoFrame.from_ndarray(patches(light).astype(np.float32), format="gbrpf32le")
    (mapped,) = filtered([linear], "tonemap", f"mobius:param=0.5:desat=0:peak={1000 / 203}")
    assert gap(centres(read.image), np.rint(255 * centres(mapped.to_ndarray()) ** (1 / 2.4))) <= 3
    assert gap(centres(read.image)[:3, 0], (228, 246, 255)) <= 1  # as docs/media.md gives them


def test_light_beyond_the_peak_keeps_its_hue(tmp_path):
    rgb = patches(encoded([(20, 10, 2)], BT2020, PQ))
    read = first(write_coded(tmp_path / "a.mp4", rgb, BT2020, (BT2020, BT2020, PQ), bits=10))
    assert gap(read.image, 255 * np.array([1, 0.5, 0.1]) ** (1 / 2.4)) <= 3


@pytest.mark.parametrize("suffix", [".png", ".avif"])
def test_a_picture_tagged_as_hdr_is_tone_mapped(tmp_path, suffix):
    if suffix == ".avif" and not features.check("avif"):
        pytest.skip("this Pillow has no AVIF")
    colour = 190, 140, 110
    codes = np.rint(255 * patches(encoded([(np.array(colour) / 255) ** 2.4], BT2020, HLG))).astype(np.uint8)
    tags = PngImagePlugin.PngInfo()
    tags.add(b"cICP", bytes((BT2020, HLG, 0, 1)))
    path = saved(Image.fromarray(codes), tmp_path / f"a{suffix}", pnginfo=tags, quality=100)
    if suffix == ".avif":
        before, mark, after = path.read_bytes().partition(b"colrnclx")
        path.write_bytes(before + mark + struct.pack(">HH", BT2020, HLG) + after[4:])
    read = read_media(path, "It")
    assert gap(read.image, colour) <= 3 < gap(codes, colour) / 10
    assert read.notes == ("It: tone-mapped from HDR (HLG) to SDR.",)


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [
        ("a.webm", "libvpx-vp9", "yuva420p"),
        ("a.webm", "libvpx", "yuva420p"),
        ("a.mov", "prores_ks", "yuva444p10le"),
        ("a.mov", "qtrle", "argb"),
        ("a.mkv", "ffv1", "yuva420p"),
    ],
)
def test_transparent_video_is_on_white_wherever_it_is_entered(tmp_path, name, codec, pixels):
    def prepare(stream):
        stream.codec_context.options = {"auto-alt-ref": "0", "g": "6", "b": "1M"} if "vpx" in codec else {}

    frames = np.full((24, 32, 64, 4), (0, 255, 0, 0), np.uint8)
    frames[:, :, 32:] = 200, 30, 30, 255
    video = read_media(write_video(tmp_path / name, frames, codec=codec, pixels=pixels, prepare=prepare), "It")
    for start in 0, 0.6:
        read, count = survey(video.trimmed(start), 99)
        assert gap(centres(read.image)[[0, 3]], [(255, 255, 255), (200, 30, 30)]) <= 3
        assert count == round(24 * (1 - start))
        assert "It: transparent parts were filled with white." in read.notes


def combing(image):
    return np.abs(np.diff(np.asarray(image, int), axis=0)).mean()


@pytest.mark.parametrize("order", ["tff", "bff"])
def test_interlaced_video_is_deinterlaced_frame_for_frame(tmp_path, order):
    stored, fields = combed(24, order)
    video = read_media(write_interlaced(tmp_path / "a.mp4", stored, order), "It")
    for start in 0, 0.5:
        frames = [frame for frame in video.frames(Fraction(start), print) if frame.start >= start]
        assert [frame.start * 24 for frame in frames] == list(range(int(24 * start), 24))
        for frame, field in zip(frames, fields[int(24 * start) :], strict=True):
            assert np.abs(np.asarray(frame.load().image, int) - field).mean() < 2
    assert combing(stored[3]) > 30
    assert survey(video, 99)[0].notes == ("It: deinterlaced.",)


def test_progressive_video_keeps_its_fine_lines(tmp_path):
    stored, _ = combed(5)
    read = first(write_video(tmp_path / "a.mp4", stored))
    assert (read.notes, combing(read.image) > 30) == ((), True)


def test_training_sees_the_same_colours(tmp_path):
    saved(Image.new("RGB", (64, 32), ADOBE_GREEN), tmp_path / "a.png", icc_profile=adobe_rgb())
    coded = np.full((32, 64, 3), encoded((np.array(GREEN) / 255) ** 2.4, BT2020, PQ))
    write_coded(tmp_path / "b.mp4", coded, BT2020, (BT2020, BT2020, PQ), bits=10)
    still, clip = sort_into_buckets(read_clips(tmp_path, caption="A."), Limits(), "auto", print, no_progress)
    assert max(gap(image, GREEN) for image in (still.visual().image, *clip.visual().read())) <= 3
