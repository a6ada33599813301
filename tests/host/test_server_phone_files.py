"""A phone's photo, video and song, through ComfyUI's own loaders in a real server."""

import shutil

import pytest
from PIL import Image

from comfyui_h3.h3.pipeline.deliver.latent_file import load_film
from comfyui_h3.harness.graphs import clip_graph, node, saving_video
from support import phone
from support.command import h3
from support.compare import distance
from support.renders import probed_latents


@pytest.fixture(scope="module")
def files(server):
    phone.write_phone_files(server.base / "input")
    return server.base / "input"


def test_a_photo_a_video_and_a_song_give_the_command_lines_clip(server, tiny, files, tmp_path):
    def reference(shot, **media):
        return node("H3PackReference", shot=[shot, 0], size="match", start_time=0, **media)

    graph = clip_graph(
        loader={"diffusion_model": "tiny Ref2VA test model (random weights: makes noise)"},
        shot=phone.UPRIGHT,
        photo=node("LoadImage", image=phone.PHOTO),
        video=node("LoadVideo", file=phone.VIDEO),
        song=node("LoadAudio", audio=phone.SONG),
        first=reference("shot", image=["photo", 0]),
        second=reference("first", video=["video", 0]),
        third=reference("second", audio=["song", 0]),
        text={"shot": ["third", 0], "prompt": phone.PROMPT},
        loaded=node("Probe", value=["photo", 0]),
    )
    run = server.run(graph | saving_video())
    phone.assert_is_the_clip(server.saved(run, "save"))

    # Load Image decodes a JPEG with FFmpeg, whose colours differ a little from Pillow's.
    loaded = (255 * server.probed(run, "loaded")["image"][0]).round().byte().numpy()
    Image.fromarray(loaded).save(tmp_path / phone.PHOTO, "PNG")
    for name in phone.VIDEO, phone.SONG:
        shutil.copy(files / name, tmp_path)

    def latents(*flags):
        outputs = "-o", tmp_path / "a.mp4", "--save-latents", tmp_path / "a"
        h3(*phone.generate_arguments(tiny, tmp_path), *flags, *outputs)
        return load_film(tmp_path / "a").latents

    same, with_less_of_the_song = latents(), latents("--start=1")
    assert distance(probed_latents(server, run), same) <= 1e-4 < 0.005 < distance(same, with_less_of_the_song)


def test_the_video_is_edited(server, files):
    span = {"start_time": phone.EDIT_FROM, "end_time": 0, "keep": "neither"}
    graph = clip_graph(
        shot=phone.UPRIGHT,
        video=node("LoadVideo", file=phone.VIDEO),
        edit=node("H3PackEdit", shot=["shot", 0], video=["video", 0], **span),
        text={"shot": ["edit", 0]},
    )
    phone.assert_is_the_edit(server.saved(server.run(graph | saving_video()), "save"))
