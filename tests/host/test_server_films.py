"""Joining shots, and redoing, rearranging and refining a film, in a real server."""

import av
import pytest
import torch

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film
from comfyui_h3.harness.graphs import clip_graph, node
from comfyui_h3.harness.media_files import hiss, write_sound
from support.compare import assert_matches, distance
from support.examples import api_form, example_models  # noqa: F401

VAES = {"vae": ["loader", 2], "audio_vae": ["loader", 3]}
SHOT = {"width": 32, "height": 32}
LOAD = {"load": node("H3PackLoadLatent", file="input/film.h3latent")}


@pytest.fixture(scope="module")
def song(server):
    return write_sound(server.base / "input/song.wav", 0.3 * hiss(33 * 32_000))


def saving(graph, source="sampler"):
    return graph | {"keep": node("H3PackSaveLatent", samples=[source, 0], filename_prefix="films/test")}


def film_of(server, run, key="keep"):
    return load_film(server.base / run.notes(key).splitlines()[0].removeprefix("Saved as "))


def streams(film):
    return [segment.latents for segment in film.segments]


def changed(one, other):
    pairs = enumerate(zip(streams(one), streams(other), strict=True), start=1)
    return [n for n, (a, b) in pairs if not all(map(torch.equal, a, b))]


def three_shots(*prompts, **changes):
    """A cut, and then a continuation with which the song begins."""
    graph = clip_graph(
        shot=SHOT, sampler={"steps": 1}, conditioning={"text": ["cut", 0]}, text=None, probe=None
    )
    graph["song"] = node("LoadAudio", audio="song.wav")
    graph["sung"] = node("H3PackShot", **graph["shot"]["inputs"], soundtrack=["song", 0])
    for name, shot, prompt in zip("abc", ("shot", "shot", "sung"), prompts, strict=True):
        graph[name] = node("H3PackTextEncode", clip=["loader", 1], shot=[shot, 0], prompt=prompt)
    graph["on"] = node("H3PackJoin", join="continuation", overlap=5, text_1=["b", 0], text_4=["c", 0])
    graph["cut"] = node("H3PackJoin", join="cut", overlap=22, text_1=["a", 0], text_2=["on", 0])
    for name, inputs in changes.items():
        graph[name]["inputs"] |= inputs
    return saving(graph)


def in_python(tiny, song, *prompts):
    pipe = H3Pipeline.from_pretrained(tiny)
    small = {**SHOT, "num_frames": 22, "allow_untrained_length": True, "steps": 1, "callback": lambda _: None}
    film = pipe.extend(pipe.generate(prompts[0], seed=7, **small), prompts[1], cut=True, seed=8, **small)
    return pipe, pipe.extend(film, prompts[2], overlap=5, soundtrack=song, seed=9, **small)


def test_joined_shots_give_pythons_film_and_a_new_prompt_samples_one(server, tiny, song):
    prompts = "A pier.", "A tram.", "A roof."
    film = film_of(server, run := server.run(three_shots(*prompts)))
    _, expected = in_python(tiny, song, *prompts)
    assert distance(streams(film), streams(expected._film)) <= 1e-4 and film.soundtrack.start == 44
    assert [(each["prompt"], each["seed"]) for each in film.clip_settings] == [
        *zip(prompts, (7, 8, 9), strict=True)
    ]
    assert "Shot 3: 1.83 to 2.54 s." in run.notes("cut")

    other = film_of(server, run := server.run(three_shots("Snow falls!", *prompts[1:])))
    assert changed(film, other) == [1] and distance(streams(other)[0], streams(film)[0]) > 0.005
    assert [f"Shot {n}: This clip was sampled before" in run.notes("sampler") for n in (1, 2, 3)] == [0, 1, 1]


@pytest.mark.slow
def test_a_joined_or_saved_film_is_refined_as_in_python(server, tiny, song):
    def refined(graph, samples, positive):
        graph["refine"] = node(
            "H3PackRefine", samples=samples, positive=positive, clip=["loader", 1], scale=2, **VAES
        )
        pair = {"positive": ["refine", 0], "latent": ["refine", 1], "denoise": 0.15}
        graph["second"] = node("H3PackSampler", **graph["sampler"]["inputs"] | pair)
        return film_of(server, run := server.run(saving(graph, "second"))), run.notes("refine")

    prompts = "A pier.", "A tram.", "A roof."
    film, notes = refined(three_shots(*prompts), ["sampler", 0], ["conditioning", 0])
    pipe, small = in_python(tiny, song, *prompts)
    expected, control = (pipe.refine(small, scale=2, steps=1, denoise=0.15, seed=seed)._film for seed in (7, 1))
    videos = [[each.video for each in streams(one)] for one in (film, expected, control)]
    assert_matches(videos[0], videos[1], 0.02, videos[2])
    assert "not in the conditioning" not in notes
    alone, notes = refined(three_shots(*prompts), ["sampler", 0], ["b", 0])
    assert not changed(alone, film) and notes.count("the one saved with the film") == 2


@pytest.mark.slow
@pytest.mark.usefixtures("example_models")
def test_the_example_lasts_exactly_30_seconds_and_one_shot_can_change(server, song):
    def small(name, **changes):
        graph = api_form(name)
        for key, inputs in ({"2": SHOT, "5": {"steps": 1}} | changes).items():
            graph[key]["inputs"] |= inputs
        return graph

    def without_video(graph):
        return {key: each for key, each in graph.items() if key not in ("6", "7")}

    run = server.run(small("film", **{"11": {"audio": song.name}}))
    with av.open(server.saved(run, "7")) as file:
        assert [stream.duration * stream.time_base for stream in file.streams] == [30, 30]
        assert file.streams.video[0].frames == 720
    film, name = film_of(server, run, "10"), run.notes("10").removeprefix("Saved as ")

    prompt = {"prompt": api_form("redo")["3"]["inputs"]["prompt"]}
    run = server.run(without_video(small("film", **{"11": {"audio": song.name}, "12": prompt})))
    other = film_of(server, run, "10")
    assert changed(film, other) == [2] and run.notes("5").count("sampled before") == 3

    from_the_file = small("redo", **{"11": {"file": name}, "5": {"steps": 1, "resume": False}})
    run = server.run(without_video(from_the_file))
    assert not changed(film_of(server, run, "10"), other) and run.steps("5") == [1]
    assert "Clip 4: 24.00 to 32.00 s, a cut, seed 3. Live action. On a rooftop" in run.notes("11")


def test_clips_are_rearranged_and_cut_on(server):
    def clips(action, number, **other):
        each = node("H3PackClips", samples=["load", 0], action=action, clip_number=number, **other)
        return saving(LOAD | {"clips": each}, "clips")

    first, second = streams(load_film(server.base / "input/film.h3latent"))
    other = {"other": ["load", 0]}
    for graph, expected in [
        (clips("keep first", 1), [first]),
        (clips("keep only", 2), [second]),
        (clips("remove", 1), [second]),
        (clips("replace", 2, **other), [first, first, second]),
        (clips("insert before", 2, **other), [first, first, second, second]),
        (clips("append", 2, **other), [first, second, first, second]),
    ]:
        assert distance(streams(film_of(server, server.run(graph))), expected) == 0
    assert "Connect it to other" in server.attempt(clips("replace", 1)).error


def test_a_film_into_extend_and_also_into_the_sampler_is_named(server):
    extend = node(
        "H3PackExtend", shot=["shot", 0], overlap=5, keep_previous=True, samples=["load", 0], cut=True
    )
    graph = saving(clip_graph(**LOAD, extend=extend, text={"shot": ["extend", 0]}, sampler={"steps": 1}))
    run = server.run(graph)
    assert film_of(server, run).frames == 66 and "Warning" not in run.notes("sampler")
    graph["sampler"]["inputs"]["latent"] = ["load", 0]
    assert "H3 Extend makes 66 frames" in (notes := server.run(graph).notes("sampler")) and "has 44" in notes


def test_a_film_that_would_lose_shots_is_refused(server, song):
    def error(extra=None, **changes):
        return server.attempt(three_shots("A pier.", "A tram.", "A roof.", **changes) | (extra or {})).error

    assert "Shot 2 cannot follow shot 1. It is 64×32" in error(sung={"width": 64})
    assert "leaves nothing new" in error(on={"overlap": 22})
    assert "from one H3 Conditioning" in error(sampler={"positive": ["cut", 0]})
    assert "from one H3 Conditioning" in error(LOAD, sampler={"latent": ["load", 0]})
    zeroed = {"zero": node("ConditioningZeroOut", conditioning=["cut", 0])}
    assert "would reach none of them" in error(zeroed, conditioning={"text": ["zero", 0]})


@pytest.mark.parametrize("is_changed", [False, True], ids=["as sampled", "enlarged by another node"])
def test_refining_one_clip_keeps_its_first_pass(server, is_changed):
    graph = clip_graph(shot=SHOT | {"num_frames": 5}, sampler={"steps": 1}, probe=None)
    graph["split"] = node("LTXVSeparateAVLatent", av_latent=["sampler", 0])
    graph["upscale"] = node("LatentUpscaleBy", samples=["split", 0], upscale_method="nearest-exact", scale_by=2)
    graph["whole"] = node("LTXVConcatAVLatent", video_latent=["upscale", 0], audio_latent=["split", 1])
    inputs = {"samples": ["whole" if is_changed else "sampler", 0], "positive": ["conditioning", 0]}
    graph["refine"] = node("H3PackRefine", clip=["loader", 1], scale=2, **inputs, **VAES)
    pair = {"positive": ["refine", 0], "latent": ["refine", 1], "denoise": 0.15, "seed": 8}
    graph["second"] = node("H3PackSampler", **graph["sampler"]["inputs"] | pair)
    settings = film_of(server, server.run(saving(graph, "second"))).settings
    first = settings["refine"]["source"]
    if is_changed:
        first = first["changed"]["source"]
    assert (settings["seed"], first["seed"], first["denoise"]) == (8, 7, 1)


def test_a_clip_without_its_references_is_refused_before_the_text_encoder(server):
    graph = clip_graph(
        shot=SHOT | {"num_frames": 5},
        image=node("LoadImage", image="subject.png"),
        reference=node("H3PackReference", shot=["shot", 0], image=["image", 0], size="match", start_time=0),
        text={"shot": ["reference", 0]},
        sampler={"steps": 1, "allow_hybrid": True},
        probe=None,
    )
    name = server.run(saving(graph)).notes("keep").splitlines()[0].removeprefix("Saved as ")

    def again(work, **inputs):
        graph = clip_graph(shot=SHOT | {"num_frames": 5}, sampler={"steps": 1}, probe=None)
        graph["load"], inputs["samples"] = node("H3PackLoadLatent", file=name), ["load", 0]
        if work == "redo":
            graph[work] = node("H3PackRedo", shot=["shot", 0], clip_number=1, keep_length=True, **inputs)
            graph["text"]["inputs"]["shot"] = [work, 0]
        else:
            inputs |= {"positive": ["conditioning", 0], "clip": ["loader", 1], "scale": 1, **VAES}
            graph[work] = node("H3PackRefine", **inputs)
            graph["sampler"]["inputs"] |= {"positive": [work, 0], "latent": [work, 1], "denoise": 0.15}
        return saving(graph)

    refused = server.attempt(again("redo"))
    assert "made with Reference 1 as <Picture 1>" in refused.error and "text" not in refused.executed
    assert "To refine the clip without them" in server.attempt(again("refine")).error
    for work in "redo", "refine":
        assert film_of(server, server.run(again(work, drop_media=True))).settings["media"] == []
