"""Exact lengths and the user's own sound on the canvas, from H3 Shot to the file of H3 Export."""

import numpy as np
import pytest
import torch

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.harness.graphs import clip_graph, node
from comfyui_h3.harness.media_files import hiss, write_sound
from support import ffprobe
from support.compare import told
from support.stages import call, condition, our_clip_and_vaes, our_model, sample


@pytest.fixture(scope="module")
def parts(comfyui, tiny):
    return our_clip_and_vaes(tiny)


def audio(samples):
    return {"waveform": torch.from_numpy(samples)[None], "sample_rate": 48_000}


@pytest.mark.parametrize("join", ["cut", "continuation"])
def test_join_cuts_five_shots_at_their_seconds(parts, join):
    shot = call("shot.NewShot", width=32, height=32, exact_seconds=5)[0]
    text = call("conditioning.TextEncode", clip=parts[0], shot=shot, prompt="A singer.")[0]

    def spans(lengths):
        texts = {f"text_{number}": text for number in range(1, 6)}
        notes = call("placements.Join", join=join, exact_seconds=lengths, **texts).ui["notes"]
        return [float(line.split()[-2]) for line in notes[:5]]

    assert spans("6") == [6, 12, 18, 24, 30] and spans("") == [5, 10, 15, 20, 25]
    assert spans("6, 0; 2.5 1，6") == [6, 11, 13.5, 14.5, 20.5]  # noqa: RUF001
    for lengths, words in (
        ("6, 6", "2 lengths for 5 shots"),
        ("six", "a number alone"),
        ("16", "Shot 1: .*too long"),
    ):
        with pytest.raises(H3Error, match=words):
            spans(lengths)


def test_decode_gives_the_line_at_its_rate_and_then_the_models_sound(parts, tiny, monkeypatch):
    line, (_, vae, audio_vae) = hiss(24_000), parts
    shot = {
        "width": 32,
        "height": 32,
        "soundtrack": audio(line),
        "soundtrack_start": 0.25,
        "exact_seconds": 0.75,
    }
    model, given = our_model(tiny), condition(*parts, **shot)
    latent = sample(model, *given)
    sound = call("decode.Decode", samples=latent, vae=vae, audio_vae=audio_vae)[1]
    assert (sound["sample_rate"], sound["waveform"].shape) == (48_000, (1, 2, 36_000))
    assert np.array_equal(sound["waveform"][0, :, :12_000], line[:, 12_000:])
    is_held = (latent["samples"].unbind()[1] == given[1]["samples"].unbind()[1]).all(2).all(1)[0]
    assert is_held.tolist() == [True] * 10 + [False] * 27


def test_a_stock_model_that_cannot_hold_a_part_of_the_sound_holds_it_all(parts, tiny, monkeypatch):
    monkeypatch.setattr("comfyui_h3.nodes.host.model_facts.takes_masks", lambda model: False)
    positive, latent = condition(*parts, width=32, height=32, soundtrack=audio(hiss(12_000)))
    result = call("sampler.Sampler", model=our_model(tiny), positive=positive, latent=latent, steps=1)
    assert told(result.ui["notes"], "the rest of the clip is silent")
    assert torch.equal(result[0]["samples"].unbind()[1], latent["samples"].unbind()[1])


@pytest.mark.slow
def test_the_exported_film_has_its_lengths_and_the_songs_own_samples(server):
    song = write_sound(server.base / "input/song48.wav", hiss(3 * 48_000), 48_000, "pcm_s24le")
    shot = {"width": 32, "height": 32, "soundtrack": ["song", 0], "soundtrack_start": 0.5}
    graph = clip_graph(shot=shot, sampler={"steps": 1}, conditioning={"text": ["join", 0]}, probe=None)
    texts = {f"text_{number}": ["text", 0] for number in (1, 2, 3)}
    sources = {"samples": ["sampler", 0], "vae": ["loader", 2], "audio_vae": ["loader", 3]}
    graph |= {
        "song": node("LoadAudio", audio="song48.wav"),
        "join": node("H3PackJoin", join="continuation", overlap=22, exact_seconds="1, 0.5, 0.5", **texts),
        "export": node("H3PackExport", **sources, filename_prefix="exact/a", format="mov (ProRes 422 HQ)"),
    }
    assert "Saved as output/exact/a_00001_.mov" in server.run(graph).notes("export").replace("\\", "/")
    path = server.base / "output/exact/a_00001_.mov"
    assert int(ffprobe.streams(path, "video")[0]["nb_frames"]) == 48
    assert np.array_equal(ffprobe.samples(path), ffprobe.samples(song)[:, 24_000:120_000])
