"""H3 Edit in a real server."""

import av
import numpy as np
import pytest
from PIL import Image

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film
from comfyui_h3.harness.graphs import PROMPT, clip_graph, command_line_flags, node, saving_video
from support.command import h3
from support.compare import distance
from support.renders import probed_latents


def editing(**inputs):
    return clip_graph(
        clip=node("LoadVideo", file="motion.mp4"),
        painted=node("LoadImage", image="painted_frame.png"),
        edit=node(
            "H3PackEdit", shot=["shot", 0], **{"start_time": 0, "end_time": 0, "keep": "neither"} | inputs
        ),
        text={"shot": ["edit", 0]},
    )


def test_the_canvas_the_command_line_and_python_give_the_same_latents(server, tiny, tmp_path):
    """Over two windows, of which the latents compared are the second."""
    source = server.base / "input/motion.mp4"
    with Image.open(server.base / "input/painted_frame.png") as painted:
        Image.fromarray(255 - np.asarray(painted.getchannel("A"))).save(mask := tmp_path / "mask.png")
    run = server.run(editing(video=["clip", 0], mask=["painted", 1]) | saving_video())
    outputs = "-o", tmp_path / "out.mp4", "--save-latents", tmp_path / "out"
    h3("edit", source, f"--model={tiny}", f"--mask={mask}", *command_line_flags(), *outputs)
    size = {"width": 96, "height": 64, "num_frames": 22, "allow_untrained_length": True, "steps": 3}
    pipe = H3Pipeline.from_pretrained(tiny, resume=False)
    same, other = (pipe.edit(source, PROMPT, mask=mask, seed=seed, **size).latents for seed in (7, 8))
    assert distance(load_film(tmp_path / "out").latents, same) == 0
    assert distance(probed_latents(server, run), same) <= 1e-4 < 0.005 < distance(same, other)
    assert "in whole rows" in run.notes("edit")
    with av.open(server.saved(run, "save")) as file:
        assert (file.streams.video[0].frames, file.streams.video[0].average_rate) == (30, 30)


@pytest.mark.slow
def test_a_sampled_clip_is_edited_without_being_sampled_again(server):
    graph = editing(samples=["first", 0], keep="picture")
    graph |= {
        "first text": node("H3PackTextEncode", **clip_graph()["text"]["inputs"]),
        "start": node("H3PackConditioning", **graph["conditioning"]["inputs"] | {"text": ["first text", 0]}),
        "first": node(
            "H3PackSampler",
            **graph["sampler"]["inputs"] | {"positive": ["start", 0], "latent": ["start", 1], "seed": 1},
        ),
        "first probe": node("Probe", value=["first", 0]),
    }
    run = server.run(graph)
    before, after = probed_latents(server, run, "first probe"), probed_latents(server, run)
    assert distance(before[0], after[0]) == 0 and distance(before[1], after[1]) > 0.1


@pytest.mark.slow
def test_the_canvas_widens_and_bridges_as_python_does(server, tiny):
    first, second = (server.base / "input" / name for name in ("motion.mp4", "clip.mp4"))
    pipe = H3Pipeline.from_pretrained(tiny, resume=False)
    small = {"num_frames": 22, "allow_untrained_length": True, "steps": 3, "seed": 7}
    widening = editing(video=["clip", 0], widen="2:1")
    bridging = clip_graph(
        clip=node("LoadVideo", file=first.name),
        second=node("LoadVideo", file=second.name),
        edit=node(
            "H3PackExtend",
            shot=["shot", 0],
            overlap=5,
            keep_previous=True,
            video=["clip", 0],
            next_video=["second", 0],
        ),
        text={"shot": ["edit", 0]},
    )
    clips = (
        pipe.edit(first, PROMPT, widen="2:1", **small),
        pipe.bridge(first, second, PROMPT, overlap=5, **small),
    )
    for graph, clip, form in zip((widening, bridging), clips, ((128, 30), (96, 30 + 12 + 28)), strict=True):
        graph["shot"]["inputs"] |= {"width": 0, "height": 0}
        run = server.run(graph | saving_video())
        assert distance(probed_latents(server, run), clip.latents) <= 1e-4
        with av.open(server.saved(run, "save")) as file:
            assert (file.streams.video[0].codec_context.width, file.streams.video[0].frames) == form
