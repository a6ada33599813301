"""Low resolution first, the presets and finishing in a real server, against the Python API."""

import pytest

from comfyui_h3 import H3Pipeline
from comfyui_h3.harness.graphs import PROMPT, clip_graph, node, with_keyframes
from support.compare import assert_matches, distance
from support.loras import random_lora, write_lora
from support.networks import dit
from support.renders import SMALL_CLIP, probed_latents, server_latents
from support.upscalers import UPSCALER, write_upscaler

VAES = {"vae": ["loader", 2], "audio_vae": ["loader", 3]}
SIZE = {"width": 128, "height": 64}
DRAFT = {"width": 64, "height": 32, "preset": "draft"}
TWO_K = "open_h3_regenerate_2k_lora.safetensors"


@pytest.fixture(scope="module")
def upscaler(server):
    path = write_upscaler(server.base / "models" / UPSCALER)
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def pipe(tiny):
    return H3Pipeline.from_pretrained(tiny, resume=False)


def finishing(graph, model="loader", **inputs):
    inputs = {"positive": ["conditioning", 0], "clip": ["loader", 1], **VAES, **inputs}
    links = {"model": [model, 0], "positive": ["refine", 0], "latent": ["refine", 1]}
    return graph | {
        "refine": node("H3PackRefine", **inputs),
        "second": node("H3PackSampler", **links, seed=0, steps=0),
        "probe": node("Probe", value=["second", 0]),
    }


@pytest.mark.usefixtures("stock_dit")
@pytest.mark.parametrize("model", ["loader", pytest.param("stock", marks=pytest.mark.slow)])
def test_the_fast_preset_starts_small_with_keyframes_as_in_python(server, pipe, upscaler, model):
    stock = node("UNETLoader", unet_name="stock.safetensors", weight_dtype="default")
    graph = with_keyframes(shot=SIZE | {"preset": "fast"}, stock=stock, sampler={"model": [model, 0]})
    run = server.watch(graph)
    keyframes = {name: server.base / f"input/{name}.png" for name in ("first_frame", "last_frame")}
    asked = SMALL_CLIP | SIZE | keyframes
    expected, control = (pipe.generate(PROMPT, **asked, low_res_steps=n, upscaler=upscaler) for n in (1, 0))
    assert_matches(probed_latents(server, run), expected.latents, 1e-4, control=control.latents)
    assert "The fast preset: 128×64; 3 euler steps, the first 1 at low resolution" in run.notes("sampler")


def test_a_joined_film_starts_each_shot_small_as_a_batch_does(server, pipe, upscaler, tmp_path):
    graph = clip_graph(shot=SIZE, sampler={"low_res_steps": 2}, conditioning={"text": ["join", 0]})
    graph["join"] = node("H3PackJoin", text_1=["text", 0], text_2=["text", 0], join="continuation", overlap=5)
    asked = SMALL_CLIP | SIZE | {"low_res_steps": 2, "upscaler": upscaler}
    first = pipe.generate(PROMPT, **asked)
    second = pipe.extend(first, PROMPT, overlap=5, **asked | {"seed": 8})
    assert_matches(server_latents(server, graph), second.latents, 1e-4, control=first.latents)


def test_a_draft_is_finished_with_no_setting_as_in_python(server, pipe, upscaler):
    run = server.run(finishing(clip_graph(shot=DRAFT), samples=["sampler", 0]))
    draft = pipe.generate(PROMPT, **SMALL_CLIP | DRAFT)
    expected, control = (pipe.refine(draft, upscaler=name).latents.video for name in (upscaler, "none"))
    assert_matches(probed_latents(server, run)[0], expected, 1e-4, control=control)
    assert "64×32 is enlarged to 128×64 by upscaler.safetensors" in run.notes("refine")


@pytest.mark.slow
def test_a_video_is_finished_as_in_python(server, pipe, upscaler):
    graph = clip_graph(conditioning=None, sampler=None, video=node("LoadVideo", file="clip.mp4"))
    run = server.run(finishing(graph, positive=["text", 0], video=["video", 0], width=192))
    source = server.base / "input/clip.mp4"
    expected, control = (pipe.refine(source, text, width=192, upscaler=upscaler) for text in (PROMPT, "Rain."))
    assert_matches(probed_latents(server, run)[0], expected.latents.video, 1e-4, control=control.latents.video)


def test_the_2k_stage_is_pythons_and_needs_its_model_at_refine(server, pipe, tiny, upscaler):
    (server.base / "models/loras").mkdir(exist_ok=True)
    lora = write_lora(server.base / "models/loras" / TWO_K, random_lora(dit(tiny)))
    graph = clip_graph(shot=DRAFT, lora=node("H3PackLora", model=["loader", 0], lora_name=TWO_K, strength=1))
    graph = finishing(graph, "lora", samples=["sampler", 0], scale=2)
    assert "at both H3 Refine and H3 Sampler" in server.attempt(graph).error
    graph["refine"]["inputs"]["model"] = ["lora", 0]
    draft = pipe.generate(PROMPT, **SMALL_CLIP | DRAFT)
    expected = H3Pipeline.from_pretrained(tiny, loras=[lora]).refine(draft, scale=2, upscaler=upscaler)
    video, audio = server_latents(server, graph)
    control = pipe.refine(draft, scale=2, upscaler=upscaler).latents.video
    assert_matches(video, expected.latents.video, 1e-4, control=control)
    assert distance(audio, draft.latents.audio) < 1e-4


def test_refine_names_what_is_not_connected(server):
    graph = finishing(clip_graph(shot=DRAFT), samples=["sampler", 0])
    del graph["refine"]["inputs"]["audio_vae"]
    assert "needs audio_vae connected" in server.attempt(graph).error
    assert "either samples or a video" in server.attempt(finishing(clip_graph(shot=DRAFT))).error
