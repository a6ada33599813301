"""The latents file, and decoding the film that it holds."""

import json

import av
import pytest
import safetensors.torch
import torch

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.media.soundtrack import Soundtrack
from comfyui_h3.h3.pipeline.deliver.decoding import film_frames, film_sound
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film, save_film
from comfyui_h3.h3.pipeline.deliver.playback import Playback
from comfyui_h3.harness.films import noise, random_film, random_latents
from support import networks
from support.command import h3, refusal
from support.compare import distance

FIRST, SECOND = random_latents(frames=22, seed=1), random_latents(frames=39, seed=2)
SETTINGS = {"prompt": '风筝 "kite" \\ 🪁\n', "seed": 2**64 - 1, "shifts": [12.0, 3.0]}
# The last two share their tensors, which safetensors refuses as they are.
SEGMENTS = Segment(FIRST), Segment(SECOND, overlap=5), Segment(SECOND, overlap=22)
FILM = Film(SEGMENTS, Soundtrack(0.1 * noise(2, 50_000).numpy()), SETTINGS)
PLAIN = FIRST._asdict()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "film.safetensors"


def test_round_trip(path):
    save_film(FILM, path)
    film = load_film(path)
    assert [segment.overlap for segment in film.segments] == [0, 5, 22]
    assert distance([s.latents for s in film.segments], [s.latents for s in SEGMENTS]) == 0
    assert distance(film.soundtrack.samples, FILM.soundtrack.samples) == 0
    assert film.settings == SETTINGS


def test_safetensors_itself_finds_the_documented_layout(path):
    save_film(FILM, path)
    with safetensors.safe_open(path, "pt") as file:
        earlier = {f"earlier.{index}.{stream}" for index in (0, 1) for stream in ("video", "audio")}
        assert set(file.keys()) == {"video", "audio", "soundtrack"} | earlier
        assert distance(file.get_tensor("video"), SECOND.video) == 0
        assert distance(file.get_tensor("earlier.0.audio"), FIRST.audio) == 0
        metadata = file.metadata()
    assert json.loads(metadata.pop("settings")) == SETTINGS
    soundtrack = {"soundtrack_start": "0", "soundtrack_source": ""}
    assert (
        metadata == {"format": "h3pack.latents", "format_version": "2", "overlaps": "[0, 5, 22]"} | soundtrack
    )


def test_a_scripts_plain_file_opens(path):
    safetensors.torch.save_file({name: stream.half() for name, stream in PLAIN.items()}, path)
    film = load_film(path)
    assert (film.frames, film.soundtrack, film.latents.video.dtype) == (22, None, torch.float32)
    assert distance(film.latents, [stream.half() for stream in FIRST]) == 0


@pytest.mark.parametrize(
    ("tensors", "metadata", "words"),
    [
        (PLAIN, {"format_version": "3"}, "Update the pack"),
        ({"renamed": FIRST.video}, {"format": "h3pack.latents", "format_version": "3"}, "Update the pack"),
        ({"weight": FIRST.video}, {}, "not an H3 latents file"),
        (PLAIN, {"format_version": "one"}, "damaged"),
        (PLAIN, {"settings": "{"}, "damaged"),
        (PLAIN, {"overlaps": "[]"}, "damaged"),
        (PLAIN, {"overlaps": "[Infinity]"}, "damaged"),
        (PLAIN, {"overlaps": "[0, 5]"}, "damaged"),
        (PLAIN | {"earlier.0.video": SECOND.video, "earlier.0.audio": SECOND.audio}, {}, "earlier.0"),
        (PLAIN, {"overlaps": "[22]"}, "cannot overlap by 22"),
        (PLAIN | {"audio": SECOND.audio}, {}, "same clip"),
        (PLAIN | {"video": noise(1, 16, 7, 2, 4)}, {}, "not H3 latents"),
        (PLAIN | {"video": noise(2, 24, 7, 2, 4)}, {}, "batch of 2"),
        (PLAIN | {"video": noise(1, 24, 8, 2, 4)}, {}, "grid"),
        (PLAIN | {"video": noise(1, 24, 0, 2, 4)}, {}, "0 frames"),
        (PLAIN | {"soundtrack": noise(100)}, {}, "soundtrack"),
    ],
)
def test_a_file_that_does_not_add_up_is_refused(tiny, path, tensors, metadata, words):
    safetensors.torch.save_file(tensors, path, metadata)
    message = refusal("decode", path, "--model", tiny, "-o", path.with_suffix(".mp4"))
    assert words in message
    assert str(path) in message


@pytest.mark.parametrize(("kept", "words"), [(0, "empty"), (20, "truncated"), (-1, "truncated")])
def test_a_cut_file_is_refused(tiny, path, kept, words):
    save_film(FILM, path)
    path.write_bytes(path.read_bytes()[:kept])
    assert words in refusal("decode", path, "--model", tiny, "-o", path.with_suffix(".mp4"))


def test_a_nan_in_the_picture_is_reported_and_the_clip_still_written(tiny, path):
    film = random_film(frames=5)
    film.latents.video[0, 0, 0, 0, 0] = torch.nan
    save_film(film, path)
    result = h3("decode", path, "--model", tiny, "-o", path.with_suffix(".mp4"))
    assert "NaN and are black" in result["notes"][0] and result["health"]["black_frames"] == 5
    assert h3("check", result["output"])["frames"] == 5


def test_decode_plays_every_segment_with_the_soundtrack(tiny, path):
    save_film(FILM, path)
    result = h3("decode", path, "--model", tiny, "-o", path.with_suffix(".mp4"))
    assert (result["frames"], result["prompt"]) == (22 + 34 + 17, SETTINGS["prompt"])
    with av.open(result["output"]) as container:
        assert container.streams.video[0].frames == 73
        heard = torch.cat([torch.from_numpy(piece.to_ndarray()) for piece in container.decode(audio=0)], dim=1)
    assert torch.cosine_similarity(heard[:, :50_000], torch.from_numpy(FILM.soundtrack.samples)).min() > 0.9
    assert heard[:, 53_000:].abs().max() < 1e-3


def test_overlaps_are_left_out_and_any_frame_can_be_had_alone(tiny):
    decode = networks.video_vae(tiny).decode_window
    first, second = (list(film_frames(decode, Film((Segment(latents),)))) for latents in (FIRST, SECOND))
    frames = list(film_frames(decode, FILM))
    assert distance(frames, first + second[5:] + second[22:]) == 0
    for index in range(-1, FILM.frames):
        assert distance(Playback(FILM).images(decode, index)[0], frames[index]) == 0
    with pytest.raises(H3Error, match="use 0 to 72"):
        Playback(FILM).images(decode, 73)


def test_sound_stays_with_the_picture_over_many_segments():
    def clock(latent):
        return torch.arange(latent.shape[-1] * 800.0).expand(2, -1)

    film = Film((Segment(SECOND), *[Segment(SECOND, overlap=22)] * 30))
    sound = film_sound(clock, film, pytest.fail)[0]
    assert len(sound) == round(film.frames * 32_000 / 24)
    joins = [round(frame * 32_000 / 24) for frame in range(39, film.frames, 17)]
    assert sound[joins].tolist() == [round(22 * 32_000 / 24)] * 30


def test_broken_sound_is_silenced_and_reported():
    notes = []
    sound = film_sound(lambda latent: torch.full((2, 10), torch.nan), random_film(), notes.append)
    assert not sound.any()
    assert len(notes) == 1 and "20 sound samples" in notes[0]
