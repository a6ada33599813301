"""A picture straight from Load Image gets its file's colour profile, once."""

import uuid

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from comfyui_h3.h3.media.files import read_media
from comfyui_h3.harness.colour_files import adobe_rgb, linear_grey, press_inks
from comfyui_h3.harness.graphs import clip_graph, node
from comfyui_h3.harness.pictures import as_frames, picture, saved
from support.compare import distance, told
from support.renders import probed_latents
from support.stages import call, from_load_image

STORED, SHOWN = (106, 179, 72), (40, 180, 60)


@pytest.fixture
def folder(comfyui):
    (folder := comfyui / "input" / uuid.uuid4().hex).mkdir(parents=True)
    return folder


def loaded(path):
    from nodes import LoadImage

    return LoadImage().load_image(str(path))[0]


def added(path, image, to="shot.AddReference"):
    shot = call("shot.NewShot", width=64, height=32, allow_untrained_length=True)[0]
    result = call(to, from_load_image(image=path), shot=shot, image=image)
    return [item.visual for item in result[0].media], result.ui["notes"]


def green(path):
    return saved(Image.new("RGB", (64, 32), STORED), path, icc_profile=adobe_rgb())


@pytest.mark.parametrize(
    ("mode", "suffix", "profile", "orientation"),
    [
        *(("RGB", suffix, adobe_rgb, 1) for suffix in (".jpg", ".png", ".webp", ".tif")),
        ("RGB", ".jpg", adobe_rgb, 6),
        ("P", ".png", adobe_rgb, 1),
        ("L", ".png", linear_grey, 1),
        ("CMYK", ".jpg", press_inks, 1),
        ("CMYK", ".tif", press_inks, 1),
    ],
)
def test_it_gives_what_the_command_line_reads(folder, mode, suffix, profile, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image = (picture(32, 64) if orientation == 6 else picture(64, 32)).convert(mode)
    path = saved(image, folder / f"a{suffix}", icc_profile=profile(), exif=exif)
    (seen,), notes = added(path, loaded(path))
    assert np.array_equal(seen.image, read_media(path, "It").image) and told(notes, "converted from", "sRGB")


@pytest.mark.parametrize("turn", Image.Transpose)
def test_a_picture_that_the_host_turned_otherwise_stays_as_its_mask_lies(folder, turn):
    path = saved(picture(32, 32), folder / "a.png", icc_profile=adobe_rgb())
    (seen,), _ = added(path, as_frames(picture(32, 32).transpose(turn)))
    assert np.array_equal(seen.image, read_media(path, "It").image.transpose(turn))


def test_a_host_that_converts_gives_the_same_colours(folder):
    path = green(folder / "a.png")
    for image in loaded(path), as_frames(read_media(path, "It").image):
        assert added(path, image)[0][0].image.getpixel((0, 0)) == pytest.approx(SHOWN, abs=3)


def test_other_pixels_than_the_files_are_left_alone(folder):
    path = green(folder / "a.png")
    for image in 1 - loaded(path), loaded(path)[:, :, :32]:
        (seen,), notes = added(path, image)
        assert distance(as_frames(seen.image), image) < 1e-6 and not told(notes, "converted")


def test_colour_under_transparency_is_kept_when_no_mask_is_connected(folder):
    path = saved(Image.new("RGBA", (64, 32), (*STORED, 0)), folder / "a.png", icc_profile=adobe_rgb())
    assert added(path, loaded(path))[0][0].image.getpixel((0, 0)) == pytest.approx(SHOWN, abs=3)


def test_each_frame_of_an_animation_is_converted(folder):
    frames = [picture(64, 32, seed) for seed in range(5)]
    path = saved(frames[0], folder / "a.png", icc_profile=adobe_rgb(), save_all=True, append_images=frames[1:])
    stills = [read_media(saved(each, folder / "b.png", icc_profile=adobe_rgb()), "It").image for each in frames]
    (clip,), _ = added(path, loaded(path), "shot.AddGuide")
    for seen in clip.read(), [each.image for each in added(path, loaded(path))[0]]:
        assert torch.equal(as_frames(*seen), as_frames(*stills))


def test_a_file_outside_comfyuis_folders_is_not_read(folder):
    image, outside = loaded(green(folder / "a.png")), green(folder.parents[1] / f"{folder.name}.png")
    for name in outside, f"../{outside.name}", f"../{outside.name} [output]":
        assert added(name, image)[0][0].image.getpixel((0, 0)) == STORED


def test_in_a_server_every_picture_input_gives_the_clip_of_the_srgb_picture(server):
    def latents(name):
        image = ["load", 0]
        graph = clip_graph(
            loader={"diffusion_model": "tiny Ref2VA test model (random weights: makes noise)"},
            load=node("LoadImage", image=name),
            shot={"first_frame": image, "last_frame": image},
            guide=node("H3PackGuide", shot=["shot", 0], frame=9, start_time=0, image=image),
            reference=node("H3PackReference", shot=["guide", 0], size="match", start_time=0, image=image),
            text={"shot": ["reference", 0]},
        )
        return probed_latents(server, server.run(graph))

    folder = server.base / "input"
    read_media(saved(picture(96, 64), folder / "adobe.png", icc_profile=adobe_rgb()), "It").image.save(
        folder / "srgb.png"
    )
    picture(96, 64).save(folder / "untagged.png")
    assert (
        distance(latents("adobe.png"), right := latents("srgb.png"))
        == 0
        < distance(latents("untagged.png"), right)
    )
