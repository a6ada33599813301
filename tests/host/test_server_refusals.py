"""Bad graphs get one clear message, and where the graph allows, before the loader runs."""

import pytest

from comfyui_h3.harness.graphs import clip_graph, node, saving_video, with_keyframes


def error_before_loading(server, graph):
    run = server.attempt(graph)
    assert "loader" not in {event["node"] for event in run.of_type("executing")} | run.executed
    return run.error


@pytest.fixture(autouse=True)
def _nothing_cached(server):
    """Otherwise a loader that the graph did ask for would be served unseen."""
    server.run(
        {
            "image": node("EmptyImage", width=1, height=1, batch_size=1, color=0),
            "probe": node("Probe", value=["image", 0]),
        }
    )
    server.post("free", {"free_memory": True})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"shot": {"num_frames": 130}}, "124 (5.17 s) or 141 (5.88 s)"),
        ({"shot": {"num_frames": 50, "allow_untrained_length": False}}, "use 107 (4.46 s), "),
        ({"shot": {"num_frames": 3604}}, "out of range"),
        ({"sampler": {"steps": 1001}}, "steps"),
        ({"loader": {"diffusion_model": "../elsewhere"}}, "../elsewhere"),
        ({"loader": {"video_vae": "https://example.invalid/vae.safetensors"}}, "not an H3 video VAE"),
    ],
)
def test_a_typed_value_is_refused_before_it_is_queued(server, change, words):
    # ComfyUI repeats a node's own refusal after the name of each input that was checked.
    (refusal,) = {line.split(" - ", 1)[-1] for line in server.refusal(clip_graph(**change)).splitlines()}
    assert words in refusal


def test_an_untrained_length_is_refused_before_loading(server):
    graph = clip_graph(shot={"allow_untrained_length": False})
    assert "allow_untrained_length" in error_before_loading(server, graph)


@pytest.mark.parametrize(
    ("part", "stock_user"),
    [
        *((part, None) for part in ("text_encoder", "video_vae", "audio_vae")),
        ("audio_vae", node("VAEEncodeAudio", audio=["sound", 0], vae=["loader", 3])),
    ],
)
def test_using_a_part_that_is_none_is_one_failure_in_the_history_too(server, part, stock_user):
    graph = clip_graph(loader={part: "none"})
    if stock_user:
        graph |= {"sound": node("LoadAudio", audio="voice.wav"), "sampler": stock_user}
    run = server.attempt(graph)
    (error,) = run.of_type("execution_error")
    assert f"{part} is none" in error["exception_message"] and not run.of_type("execution_success")
    assert server.get(f"history/{error['prompt_id']}")[error["prompt_id"]]["status"]["status_str"] == "error"


@pytest.mark.parametrize(
    ("role", "name", "value", "words"),
    [
        ("shot", "num_frames", 130, "124 (5.17 s) or 141 (5.88 s)"),
        ("shot", "width", 100, "96 or 128"),
        ("shot", "height", 16384, "out of range"),
        ("sampler", "steps", -3, "-3 steps"),
        ("decode", "crf", 99, "crf of 99"),
    ],
)
def test_a_linked_value_is_refused_before_loading(server, role, name, value, words):
    graph = clip_graph(**saving_video(), probe=None, number=node("PrimitiveInt", value=value))
    graph[role]["inputs"][name] = ["number", 0]
    assert words in error_before_loading(server, graph)


def test_a_wrong_canvas_is_refused_before_loading(server):
    assert "96 or 128" in error_before_loading(server, clip_graph(shot={"width": 100, "height": 70}))


def test_swapped_vaes_are_refused_before_sampling(server):
    swapped = {"vae": ["loader", 3], "audio_vae": ["loader", 2]}
    graph = clip_graph(**saving_video(), probe=None)
    graph["decode"]["inputs"] |= swapped
    assert "swapped" in error_before_loading(server, graph)
    run = server.attempt(clip_graph(conditioning=swapped))
    assert "swapped" in run.error and "loader" in run.executed


def test_keyframes_that_were_never_encoded_are_refused(server):
    assert "never encoded" in server.attempt(with_keyframes(sampler={"positive": ["text", 0]})).error


@pytest.mark.parametrize(("size", "words"), [((128, 22), "128×64, 22 frames"), ((96, 39), "96×64, 39 frames")])
def test_keyframes_for_another_clip_are_refused_naming_both(server, size, words):
    empty = node("EmptyMiniMaxH3LatentAV", width=size[0], height=64, length=size[1])
    error = server.attempt(with_keyframes(empty=empty, sampler={"latent": ["empty", 0]})).error
    assert "96×64, 22 frames" in error and words in error


def test_another_models_latent_is_refused(server):
    empty = node("EmptyLatentImage", width=64, height=64, batch_size=1)
    assert "not H3's" in server.attempt(clip_graph(empty=empty, sampler={"latent": ["empty", 0]})).error


def test_combined_prompts_are_refused(server):
    both = node("ConditioningCombine", conditioning_1=["conditioning", 0], conditioning_2=["text", 0])
    assert "2 parts" in server.attempt(clip_graph(both=both, sampler={"positive": ["both", 0]})).error


def test_a_guidance_patch_is_refused_not_ignored(server):
    patch = node("RescaleCFG", model=["loader", 0], multiplier=0.7)
    assert "guidance" in server.attempt(clip_graph(patch=patch, sampler={"model": ["patch", 0]})).error
