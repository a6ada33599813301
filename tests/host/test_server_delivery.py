"""H3 Export, ranges of frames, and a film in the host's own VAE Decode, in a real server."""

import copy
import json
import pickle

import av
import numpy as np
import pytest
import torch

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.pipeline.deliver.latent_file import save_film
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.graphs import clip_graph, node, saving_video
from support.ffprobe import loudness
from support.stand_in_vaes import pictures_in, sound_in
from support.stock_objects import stock_video_vae

FILM = Film(
    (Segment(random_latents(32, 32, 5)), Segment(random_latents(32, 32, 22, 1), 5)), settings={"seed": 3}
)
SOURCES = {"samples": ["film", 0], "vae": ["loader", 2]}
WARNING = "gets only the last of the film's 2 clips"


@pytest.fixture(scope="module")
def clip(server, tiny):
    save_film(FILM, path := server.base / "input/delivered.h3latent")
    return H3Pipeline.from_pretrained(tiny, resume=False).load(path, callback=lambda event: None)


def graph(**nodes):
    return {
        "loader": clip_graph()["loader"],
        "film": node("H3PackLoadLatent", file="input/delivered.h3latent"),
        **nodes,
    }


def export(format, **inputs):
    return node(
        "H3PackExport", **SOURCES, audio_vae=["loader", 3], filename_prefix="out/片", format=format, **inputs
    )


def test_export_and_decode_write_what_python_gives(server, clip):
    formats = {"mkv": "mkv (FFV1, lossless)", "png": "png (numbered frames)", "wav": "wav (sound alone)"}
    nodes = {name: export(format, trim_to=0.5, match_color=True) for name, format in formats.items()}
    nodes |= saving_video("film")
    nodes["decode"]["inputs"]["trim_to"] = 0.5
    run = server.run(graph(**nodes, sound=node("Probe", value=["decode", 1])))
    mkv, png, wav = (
        server.base / "output" / entry["subfolder"] / entry["filename"]
        for name in formats
        for entry in run.outputs[name]["files"]
    )
    frames = np.array(list(clip.frames(0, 12, bits=16, match_color=True)), int)
    assert (
        np.abs(pictures_in(mkv, "gbrp16le") - frames).max() <= 8 < 400 < np.abs(frames[1:] - frames[:-1]).max()
    )
    assert np.abs(sound_in(wav)[0] - clip.sound[:, :16_000]).max() < 1e-4
    assert png == server.saved(run, "png") and len(list(png.parent.iterdir())) == 12
    assert "Colour matching is on" in run.notes("mkv") and "Saved as output/out/片_0000" in run.notes("mkv")
    with av.open(mkv) as file:
        assert json.loads(file.metadata["H3PACK"]) == {"seed": 3, "trim_to": 0.5, "match_color": True}
        assert "H3PackExport" in file.metadata["PROMPT"]
    with av.open(server.saved(run, "save")) as file:
        assert [float(each.duration * each.time_base) for each in file.streams] == [0.5, 0.5]
    assert server.probed(run, "sound")["sound"].shape == (1, 2, 16_000)
    assert "not a name in the output" in server.refusal(
        graph(bad=node("H3PackExport", **export(formats["wav"])["inputs"] | {"filename_prefix": "../a"}))
    )


def test_a_prefix_that_names_only_a_folder_gives_new_files_in_it(server, clip):
    saved = set()
    for prefix in "only/", "only\\", "only/.":
        nodes = {"latents": node("H3PackSaveLatent", samples=["film", 0])}
        nodes |= {"wav": export("wav (sound alone)"), "png": export("png (numbered frames)", trim_to=0.1)}
        for each in nodes.values():
            each["inputs"]["filename_prefix"] = prefix
        run = server.run(graph(**nodes))
        saved |= {run.notes(name).rpartition("Saved as output/only/")[2][:9] for name in nodes}
    assert saved == {path.name[:9] for path in (server.base / "output/only").iterdir()}
    assert saved == {f"H3_{number:05}_" for number in range(1, 10)}


def test_a_range_and_vae_decode_give_the_films_frames(server, clip):
    nodes = {
        "range": node("H3PackDecodeImage", **SOURCES, frame=3, count=6),
        "rest": node("H3PackDecodeImage", **SOURCES, frame=-4, count=0),
        "stock": node("VAEDecode", **SOURCES),
        "stock sound": node("VAEDecodeAudio", samples=["film", 0], vae=["loader", 3]),
    }
    run = server.run(graph(**nodes, **{f"{name} probe": node("Probe", value=[name, 0]) for name in nodes}))
    frames = np.array(list(clip.frames(bits=16))) / 65_535
    for name, expected in ("range", frames[3:9]), ("rest", frames[-4:]), ("stock", frames):
        assert np.abs(server.probed(run, f"{name} probe")["image"].numpy() - expected).max() < 1e-4
    assert server.probed(run, "stock sound probe")["sound"].shape == (1, *clip.sound.shape)
    assert not any(WARNING.encode() in message for message in run.previews)

    other = server.run(graph(other=node("Probe", value=["film", 0])))
    assert sum(WARNING.encode() in message and b"other" in message for message in other.previews) == 1


def test_a_stock_vae_warns_that_it_gets_the_last_clip_alone(comfyui, tiny, caplog):
    from nodes import VAEDecode

    from comfyui_h3.nodes.host.data import to_film, to_latent

    vae, latent = stock_video_vae(tiny), to_latent(FILM)
    with torch.inference_mode():
        (alone,) = VAEDecode().decode(vae, to_latent(Film((Segment(FILM.latents),))))
        assert to_film(latent) is FILM and WARNING not in caplog.text
        (last,) = VAEDecode().decode(vae, latent)
    assert torch.equal(last, alone) and type(last) is torch.Tensor and caplog.text.count(WARNING) == 1
    stream = latent["samples"].unbind()[0]
    assert type(pickle.loads(pickle.dumps(stream))) is torch.Tensor
    assert torch.equal(copy.deepcopy(stream), FILM.latents.video)


def test_a_converted_video_and_a_timeline_without_the_workflow(server, clip):
    conversion = {"size": "48x36", "fps": 30, "loudness": -23}
    nodes = saving_video("film") | {
        "otio": export("otio (timeline, with ProRes shots)", metadata=False, **conversion)
    }
    nodes["decode"]["inputs"] |= conversion
    run = server.run(graph(**nodes, mov=export("mov (ProRes 422 HQ)", size="", fps=0, loudness=0)))
    timeline, shot = (
        server.base / "output" / each["subfolder"] / each["filename"] for each in run.outputs["otio"]["files"]
    )
    assert set(timeline.parent.iterdir()) == {timeline, shot} and shot.name in timeline.read_text("utf-8")
    for path in shot, server.saved(run, "save"):
        assert pictures_in(path).shape == (28, 36, 48, 3)
    assert loudness(server.saved(run, "save"))[0] == pytest.approx(-23, abs=0.5)
    (plain,) = run.outputs["mov"]["files"]
    assert b"H3PackExport" in (server.base / "output/out" / plain["filename"]).read_bytes()
    assert not any(word in path.read_bytes() for path in (timeline, shot) for word in (b"H3Pack", b"seed"))
    assert "workflow inside" in run.notes("mov") and "inside" not in run.notes("otio")
