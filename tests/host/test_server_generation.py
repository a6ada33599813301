"""The nodes in a real server give what the command line gives."""

import io

import av
import pytest
from PIL import Image

from comfyui_h3 import H3Pipeline
from comfyui_h3.harness.graphs import PROMPT, clip_graph, node, saving_video, with_keyframes
from support.compare import assert_matches, distance
from support.renders import SMALL_CLIP, command_line_latents, server_latents

pytestmark = pytest.mark.usefixtures("stock_dit")
STOCK_MODEL = {
    "stock": node("UNETLoader", unet_name="stock.safetensors", weight_dtype="default"),
    "sampler": {"model": ["stock", 0]},
}


@pytest.mark.parametrize("model", [{}, STOCK_MODEL], ids=["our model", "stock model"])
def test_two_keyframes_give_the_command_lines_latents(server, tiny, tmp_path, model):
    keyframes = {name: server.base / f"input/{name}.png" for name in ("first_frame", "last_frame")}
    swapped = with_keyframes(shot={"first_frame": ["last", 0], "last_frame": ["first", 0]}, **model)
    expected = command_line_latents(tiny, tmp_path, **keyframes)
    assert_matches(
        server_latents(server, with_keyframes(**model)), expected, 1e-4, server_latents(server, swapped)
    )


@pytest.mark.parametrize("model", ["loader", "stock"])
def test_the_stock_shift_node_sets_the_schedules(server, model):
    def shifted(source, video, audio):
        shift = node("MiniMaxH3SigmaShift", model=[source, 0], shift_video=video, shift_audio=audio)
        return server_latents(
            server, clip_graph(stock=STOCK_MODEL["stock"], shift=shift, sampler={"model": ["shift", 0]})
        )

    assert_matches(shifted(model, 12, 3), server_latents(server, clip_graph()), 1e-4, shifted(model, 6, 2))


def stock_sampler(model, seed=7, **changes):
    links = {"positive": ["conditioning", 0], "negative": ["text", 0], "latent_image": ["conditioning", 1]}
    settings = {"seed": seed, "steps": 3, "cfg": 1, "sampler_name": "res_multistep", "scheduler": "simple"}
    sampler = node("KSampler", model=[model, 0], **links, **settings | changes, denoise=1)
    return with_keyframes(stock=STOCK_MODEL["stock"], sampler=sampler)


@pytest.mark.parametrize("cfg", [1, 2])
def test_ksampler_gives_the_same_on_our_model_as_on_the_stock_one(server, cfg):
    ours, stock = (server_latents(server, stock_sampler(model, cfg=cfg)) for model in ("loader", "stock"))
    assert_matches(ours, stock, 1e-4, server_latents(server, stock_sampler("loader", seed=8, cfg=cfg)))


def test_the_stock_image_to_video_node_takes_our_clip_and_vae(server):
    def conditioned(prompt):
        inputs = {"clip": ["loader", 1], "vae": ["loader", 2], "first_frame": ["first", 0], "prompt": prompt}
        stock = node("MiniMaxH3ImageToVideo", **inputs, width=96, height=64, length=22)
        return server_latents(server, with_keyframes(conditioning=stock))

    ours = server_latents(
        server, clip_graph(first=node("LoadImage", image="first_frame.png"), shot={"first_frame": ["first", 0]})
    )
    assert_matches(conditioned(PROMPT), ours, 1e-4, conditioned("Another prompt."))


def test_the_stock_decoders_take_our_vaes(server):
    graph = clip_graph(
        **saving_video(),
        frames=node("VAEDecode", samples=["sampler", 0], vae=["loader", 2]),
        sound=node("VAEDecodeAudio", samples=["sampler", 0], vae=["loader", 3]),
        still=node("H3PackDecodeImage", samples=["sampler", 0], vae=["loader", 2], frame=-1),
        **{f"{name} probe": node("Probe", value=[name, 0]) for name in ("frames", "sound", "still")},
        ours=node("Probe", value=["decode", 1]),
    )
    run = server.run(graph)
    frames, still = (server.probed(run, f"{name} probe")["image"] for name in ("frames", "still"))
    assert frames.shape == (22, 64, 96, 3)
    assert_matches(still[0], frames[-1], 1e-6, frames[0])
    ours, stock = server.probed(run, "ours")["sound"], server.probed(run, "sound probe")["sound"]
    assert distance(stock[..., : ours.shape[-1]], ours) < 1e-6 < ours.abs().max() / 1000


@pytest.mark.parametrize("frames", [5, 22, 107])
def test_the_saved_video_keeps_its_format(server, frames):
    run = server.run(clip_graph(**saving_video(), shot={"num_frames": frames}))
    with av.open(server.saved(run, "save")) as file:
        video, audio = file.streams.video[0], file.streams.audio[0]
        picture, sound = video.codec_context, audio.codec_context
        assert (picture.name, picture.pix_fmt, video.average_rate) == ("h264", "yuv420p", 24)
        assert (picture.colorspace, picture.color_primaries, picture.color_trc) == (1, 1, 1)
        assert (sound.name, sound.layout.name, sound.rate) == ("aac", "stereo", 32_000)
        assert abs(video.duration * video.time_base - audio.duration * audio.time_base) <= 0.001
        assert sum(1 for _ in file.decode(video)) == frames


def test_each_step_reports_progress_with_a_colour_preview(server):
    run = server.run(clip_graph(sampler={"seed": 101}), preview_method="latent2rgb")
    steps = [(event["value"], event["max"]) for event in run.of_type("progress") if event["node"] == "sampler"]
    assert steps == [(1, 3), (2, 3), (3, 3)]
    previews = [Image.open(io.BytesIO(message[message.index(b"\xff\xd8") :])) for message in run.previews]
    assert len(previews) == 3
    red, green, _ = previews[-1].split()
    assert red.tobytes() != green.tobytes()


def test_a_cancel_stops_the_render_and_the_next_one_works(server):
    def cancel(event):
        if event["type"] == "progress" and event["data"]["node"] == "sampler":
            server.post("interrupt", {})

    run = server.attempt(clip_graph(sampler={"steps": 1000, "seed": 102}), on_event=cancel)
    assert run.of_type("execution_interrupted") and "sampler" not in run.executed
    server.run(clip_graph(sampler={"seed": 103}))


def test_the_canvas_gives_the_python_pipelines_latents(server, tiny):
    pipe = H3Pipeline.from_pretrained(tiny)
    ours, control = (pipe.generate(prompt, **SMALL_CLIP).latents for prompt in (PROMPT, "A boat."))
    assert_matches(server_latents(server, clip_graph()), ours, 1e-4, control)
