"""Extend, the soundtrack and Refine in a real server, on our MODEL and on a stock one."""

import av
import pytest

from comfyui_h3.harness.graphs import clip_graph, command_line_flags, node, saving_video, with_keyframes
from comfyui_h3.harness.media_files import hiss, write_sound
from support.command import h3
from support.compare import assert_matches, distance
from support.renders import command_line_latents, probed_latents, saved_latents, server_latents

MODELS = pytest.mark.parametrize("model", ["loader", pytest.param("stock", marks=pytest.mark.slow)])
VAES = {"vae": ["loader", 2], "audio_vae": ["loader", 3]}


@pytest.fixture(scope="module", autouse=True)
def _files(server, stock_dit):
    for seed in 0, 1:
        write_sound(server.base / f"input/hiss{seed}.wav", hiss(64_000, seed))


def two_passes(graph, model, source, **settings):
    """A second sampler, fed by the node `source`, in place of the first at the probe."""
    graph["stock"] = node("UNETLoader", unet_name="stock.safetensors", weight_dtype="default")
    graph["sampler"]["inputs"]["model"] = [model, 0]
    inputs = graph["sampler"]["inputs"] | {"positive": [source, 0], "latent": [source, 1]} | settings
    probes = {"probe": node("Probe", value=["second", 0]), "first probe": node("Probe", value=["sampler", 0])}
    return graph | {"second": node("H3PackSampler", **inputs)} | probes


def extended(model, prompt="It rains.", shot=None, **sources):
    graph = clip_graph(shot=shot or {}, sound=node("LoadAudio", audio="hiss0.wav"))
    sources = sources or {"samples": ["sampler", 0]}
    graph |= {
        "next shot": node("H3PackShot", **clip_graph()["shot"]["inputs"] | {"num_frames": 39}),
        "extend": node("H3PackExtend", shot=["next shot", 0], overlap=22, keep_previous=True, **sources),
        "next text": node("H3PackTextEncode", clip=["loader", 1], shot=["extend", 0], prompt=prompt),
        "next": node("H3PackConditioning", text=["next text", 0], **VAES),
    }
    return two_passes(graph, model, "next") | saving_video("second")


def refined(model, denoise=0.2, **changes):
    inputs = {"samples": ["sampler", 0], "positive": ["conditioning", 0], "clip": ["loader", 1], "scale": 2}
    graph = with_keyframes(
        shot={"width": 64, "height": 32, "num_frames": 5},
        refine=node("H3PackRefine", **inputs | changes, **VAES),
    )
    return two_passes(graph, model, "refine", denoise=denoise) | saving_video("second")


def size_of(path):
    with av.open(path) as file:
        stream = file.streams.video[0]
        return stream.codec_context.width, stream.codec_context.height, stream.frames


@MODELS
@pytest.mark.parametrize("has_soundtrack", [False, True], ids=["own sound", "soundtrack"])
def test_extend_gives_the_command_lines_clip(server, tiny, tmp_path, model, has_soundtrack):
    shot = {"soundtrack": ["sound", 0]} if has_soundtrack else {}
    command_line_latents(tiny, tmp_path, soundtrack=server.base / "input/hiss0.wav" if has_soundtrack else None)
    outputs = [f"--output={tmp_path / 'film.mp4'}", f"--save-latents={tmp_path / 'film'}"]
    h3(
        "extend",
        tmp_path / "latents",
        f"--model={tiny}",
        *outputs,
        *command_line_flags(prompt="It rains.", frames=39),
    )
    run, other = (server.run(extended(model, prompt, shot)) for prompt in ("It rains.", "It snows!!"))
    expected = saved_latents(tmp_path / "film")
    assert distance(probed_latents(server, run), expected) <= 1e-4
    assert distance(probed_latents(server, other)[0], expected[0]) > 0.005
    assert size_of(server.saved(run, "save")) == (96, 64, 39)
    assert "Clip 2: brightness" in run.notes("decode")
    assert not other.steps()


@pytest.mark.slow
def test_a_decoded_video_can_be_extended(server):
    graph = extended("loader", video=["video", 0]) | {
        "video": node("H3PackDecode", samples=["sampler", 0], **VAES)
    }
    assert size_of(server.saved(server.run(graph), "save")) == (96, 64, 39)


@pytest.mark.slow
@MODELS
def test_extend_with_a_sound_reference(server, model):
    def latents(sound):
        graph = extended(model, "<Audio 1> sings.")
        graph["sound"]["inputs"]["audio"] = sound
        graph["reference"] = node(
            "H3PackReference", shot=["extend", 0], audio=["sound", 0], size="match", start_time=0
        )
        graph["next text"]["inputs"]["shot"] = ["reference", 0]
        graph["second"]["inputs"]["allow_hybrid"] = True
        return server_latents(server, graph)

    assert distance(latents("hiss0.wav"), latents("hiss1.wav")) > 0.005


@MODELS
def test_refine_enlarges_the_picture_and_holds_the_sound(server, model):
    run = server.run(refined(model))
    video, audio = probed_latents(server, run)
    assert distance(audio, probed_latents(server, run, "first probe")[1]) == 0
    assert size_of(server.saved(run, "save")) == (128, 64, 5)
    assert "resized from 150×90 to 128×64" in run.notes("refine")
    assert "at a denoise of 0.2" in server.run(refined(model, denoise=1)).notes("second")
    stronger = server_latents(server, refined("loader", denoise=0.6))[0]
    assert_matches(video, server_latents(server, refined("loader"))[0], 5e-3, stronger)


def test_refine_takes_another_packs_upscaled_latent(server):
    graph = refined("loader", upscaled=["upscale", 0]) | {
        "split": node("LTXVSeparateAVLatent", av_latent=["sampler", 0]),
        "upscale": node("LatentUpscaleBy", samples=["split", 0], upscale_method="nearest-exact", scale_by=3),
    }
    assert size_of(server.saved(server.run(graph), "save")) == (192, 96, 5)


def test_mistakes_are_refused(server):
    assert "is empty" in server.attempt(refined("loader", samples=["conditioning", 1])).error
    assert "is empty" in server.attempt(clip_graph(sampler={"denoise": 0.5})).error
    assert "is empty" in server.attempt(extended("loader", samples=["conditioning", 1])).error
    assert "no soundtrack" in server.attempt(clip_graph(shot={"length_from_soundtrack": True})).error
    unencoded = extended("loader")
    unencoded["second"]["inputs"]["positive"] = ["next text", 0]
    assert "never encoded" in server.attempt(unencoded).error
