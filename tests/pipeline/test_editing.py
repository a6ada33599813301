"""Edits on the tiny model: what changes, what stays, and what is refused before any weights load."""

from fractions import Fraction

import av
import numpy as np
import pytest

from comfyui_h3 import H3Error, H3Pipeline
from comfyui_h3.h3.diffusion.geometry import samples_in
from comfyui_h3.h3.media.files import read_media
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.media.soundtrack import Soundtrack
from comfyui_h3.h3.models.dit.network import DiT
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.pipeline.components import Components
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film, save_film
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.media_files import footage, hiss, tone, write_video
from comfyui_h3.harness.pictures import picture
from support.command import h3, refusal
from support.compare import distance
from support.forking import KILLED
from support.interface import KEPT
from support.killing import run_until
from support.ranks import require_gloo

SMALL = {"num_frames": 56, "allow_untrained_length": True, "steps": 1, "callback": lambda event: None}
AAC_SETTLED = 6 * 1024  # samples. FFmpeg's encoder is coarse in a stream's first frames
FLAGS = "--prompt=Rain.", "--frames=39", "--allow-untrained-length", "--steps=2"


@pytest.fixture(scope="module")
def pipe(tiny):
    return H3Pipeline.from_pretrained(tiny, resume=False)


@pytest.fixture
def edit(pipe):
    return lambda source, **keywords: pipe.edit(source, "Rain.", **SMALL | keywords)


def smooth(count, width=100, height=60):
    """Frames that H.264 keeps well, each a little brighter than the last."""
    ramp = np.linspace(0, 60, width)[None, :, None] + np.array([30, 60, 10])
    return np.stack([np.broadcast_to(ramp + index % 120, (height, width, 3)) for index in range(count)]).astype(
        np.uint8
    )


@pytest.fixture(scope="module")
def phone(tmp_path_factory):
    """Five seconds of 100×60 at 30 fps, with sound at 44.1 kHz."""
    path = tmp_path_factory.mktemp("phone") / "phone.mp4"
    return write_video(path, smooth(150), 30, sound=tone(5, 44_100), sound_rate=44_100)


@pytest.fixture
def chain(tmp_path):
    """Latents of 39 + 34 + 17 frames."""
    overlaps = enumerate((0, 5, 22))
    save_film(
        Film(tuple(Segment(random_latents(frames=39, seed=n), by) for n, by in overlaps)), tmp_path / "chain"
    )
    return tmp_path / "chain"


@pytest.fixture
def forwards(monkeypatch):
    """The latents, conditions and masks of each."""
    seen, forward = [], DiT.forward
    monkeypatch.setattr(DiT, "forward", lambda *a: seen.append((a[1], a[4], a[6])) or forward(*a))
    return seen


def pictures(path):
    return np.stack(
        [np.asarray(f.load().image) for f in read_media(path, "It").frames(Fraction(0), print)]
    ).astype(int)


def samples(path):
    with av.open(path) as file:
        stream = file.streams.audio[0]
        sound = np.concatenate([piece.to_ndarray() for piece in file.decode(stream)], axis=1)
        return sound[:, : stream.duration], stream.codec_context.rate


def packets(path, kind):
    with av.open(path) as file:
        return [
            (bytes(packet), packet.pts * packet.time_base) for packet in file.demux(**{kind: 0}) if packet.size
        ]


def changed(before, after, least):
    return np.flatnonzero(np.abs(after - before).reshape(len(before), -1).mean(1) > least)


def latents_changed(before, after):
    """For each segment and stream, the places in time that differ at all."""
    pairs = zip(before.segments, after.segments, strict=True)
    return [
        [
            (a != b).movedim(axis, 0).flatten(1).any(1).nonzero()[:, 0].tolist()
            for a, b, axis in zip(one.latents, other.latents, (2, 3), strict=True)
        ]
        for one, other in pairs
    ]


def saved(clip, path):
    clip.save_latents(path)
    return load_film(path)


def test_a_retake_changes_its_range_and_the_rest_is_the_videos_own(edit, phone, tmp_path, monkeypatch):
    encoded, encode = [], VideoVae.encode
    monkeypatch.setattr(VideoVae, "encode", lambda *a: encoded.append(a[1].shape) or encode(*a))
    clip = edit(phone, start=2, end=2.5)
    assert encoded == [(56, 64, 96, 3)]
    assert (
        "The edit covers 2.00 to 2.57 s, widened from 2.00 to 2.50 s to whole groups of 17 frames."
        in clip.notes
    )
    assert (clip.width, clip.height, clip.fps, clip.num_frames, clip.seconds) == (100, 60, 30, 150, 5)
    before, frames = pictures(phone), np.stack([*clip.frames()])
    assert changed(before, frames, 0).tolist() == list(range(58, 79))  # frames 60 to 76, and the fades
    steps = np.abs(frames - before).mean((1, 2, 3))
    assert steps[58] < steps[59] < 0.8 * steps[60:77].min()

    clip.save(output := tmp_path / "out.mp4")
    assert changed(before, pictures(output), 3).tolist() == list(range(58, 79))
    assert [time for _, time in sorted(packets(output, "video"), key=lambda p: p[1])] == [
        Fraction(n, 30) for n in range(150)
    ]
    (own, _), (heard, rate) = samples(phone), samples(output)
    assert rate == 44_100 and abs(heard.shape[1] - 5 * rate) <= 1
    errors = np.abs(heard[:, : 5 * rate - 100] - own[:, : 5 * rate - 100]).max(0)
    assert max(errors[AAC_SETTLED : int(1.94 * rate)].max(), errors[int(2.63 * rate) : -2000].max()) < 0.02
    assert errors[2 * rate : int(2.56 * rate)].mean() > 0.1
    assert "holds 56 frames from 1.43 s on" in (clip.save_latents(tmp_path / "part"), clip.notes[-2])[1]


def test_an_inpainted_region_changes_with_soft_edges_and_the_sound_is_copied(edit, tmp_path):
    source = write_video(tmp_path / "v.mp4", smooth(22, 128, 64), sound=tone(22 / 24))
    mask = np.zeros((64, 128), bool)
    mask[:10, 70:80] = True
    clip = edit(source, mask=mask, num_frames=22)
    assert any("covers 1% of the picture, and 12% in whole rows" in line for line in clip.notes)
    before = pictures(source)
    moved = np.abs(np.stack([*clip.frames()]) - before).mean((0, 3))
    near = np.zeros((64, 128), bool)
    near[:42, 54:106] = True
    assert not moved[~near].any() and moved[:32, 64:96].min() > 5
    assert 0 < moved[:32, 57].mean() < moved[:32, 61].mean() < moved[:32, 64:96].mean()
    clip.save(output := tmp_path / "out.mp4")
    moved = np.abs(pictures(output) - before).mean((0, 3))
    assert moved[~near].mean() < 2 and moved[:32, 64:96].mean() > 20
    assert packets(output, "audio") == packets(source, "audio")


def test_a_mask_for_each_frame_picks_its_own_moments_and_rows(edit, phone, forwards):
    mask = np.zeros((150, 60, 100), np.float32)
    mask[60:65, :5, :5] = mask[70:75, -5:, -5:] = 1
    edit(phone, mask=mask)
    ((_, _, masks),) = forwards
    rows = masks.video[0, 0, :, ::2, ::2].nonzero().tolist()
    assert rows == [[5, 0, 0], [6, 0, 0], [8, 1, 2], [9, 1, 2]] and not masks.audio.any()


@pytest.mark.parametrize("name", ["turned.mp4", "v.mkv"])
def test_under_new_sound_the_pictures_packets_are_the_sources(edit, tmp_path, name):
    source = write_video(
        tmp_path / name,
        footage(22, 64, 32),
        rotation=90 if "turned" in name else 0,
    )
    edit(source, keep="picture", num_frames=22).save(output := tmp_path / "out.mp4")
    assert [data for data, _ in packets(output, "video")] == [data for data, _ in packets(source, "video")]
    assert np.array_equal(pictures(output), pictures(source))
    sound, _ = samples(output)
    assert sound.shape[1] == pytest.approx(samples_in(22), abs=40) and sound.std() > 0.01


@pytest.mark.slow
def test_a_voice_is_kept_while_the_sound_around_it_is_made(edit, tmp_path):
    source = write_video(tmp_path / "v.mov", smooth(56), sound=hiss(samples_in(56)), sound_codec="pcm_f32le")
    by_range = edit(source, keep="picture", start=0.76, end=1.49, outside=True)
    assert any("0.00 to 0.78 s and 1.48 to 2.33 s, widened" in line for line in by_range.notes)
    by_mask = edit(source, keep="picture", mask=[1] * 18 + [0] * 18 + [1] * 20)
    for clip in by_range, by_mask:
        errors = np.abs(clip.sound - hiss(samples_in(56))).max(0)
        assert not errors[25_700:46_300].any() and min(errors[:24_000].mean(), errors[48_000:].mean()) > 0.05


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        ((99, 61), {"codec": "ffv1", "pixels": "bgr0"}),
        ((100, 60), {"rotation": 90}),
        ((100, 60), {"times": np.cumsum([0, *[0.03, 0.07] * 24, 0.03]).tolist()}),
    ],
    ids=["odd RGB", "turned", "variable rate"],
)
def test_other_kinds_of_video_keep_their_pixels_and_times(edit, tmp_path, size, settings):
    source = write_video(
        tmp_path / ("v.mkv" if "codec" in settings else "v.mp4"), smooth(50, *size), **settings
    )
    edit(source, end=0.5, num_frames=22).save(output := tmp_path / "out.mp4")
    moved = changed(pictures(source), pictures(output), 3)
    assert moved[0] == 0 and 14 < moved[-1] < 20
    before, after = (sorted(float(time) for _, time in packets(path, "video")) for path in (source, output))
    assert after == pytest.approx(before, abs=1e-3)
    with av.open(output) as file:
        assert not file.streams.audio  # a silent video stays so


def test_from_latents_the_rest_stays_bit_for_bit_across_a_join(edit, chain, tmp_path):
    before, after = load_film(chain), saved(edit(chain, start=1.5, end=2), tmp_path / "after")
    assert latents_changed(before, after) == [
        [[10, 11], list(range(56, 65))],
        [[0, 1, 2, 3, 4], list(range(28))],
        [[], []],
    ]
    assert distance(after.segments[0].latents.video[:, :, 10:], after.segments[1].latents.video[:, :, :2]) == 0
    assert after.settings["edit"]["start"] == 1.5


def test_a_long_edit_goes_on_from_window_to_window(edit, chain, forwards, tmp_path):
    clip = edit(chain, keep="sound", denoise=0.2, num_frames=39)
    after = saved(clip, tmp_path / "after")
    assert "It is sampled in 4 windows of 39 frames." in clip.notes
    assert latents_changed(load_film(chain), after) == [[list(range(12)), []]] * 3
    assert [masks.video is None or masks.video[0, 0, :, 0, 0].tolist() for *_, masks in forwards] == [True] + [
        [0] * 7 + [1] * 5
    ] * 3
    held, made = forwards[1][0].video[:, :, :7], after.segments[0].latents.video[:, :, 5:]
    assert (
        distance(held, made) < 0.01 < distance(held, load_film(chain).segments[0].latents.video[:, :, 5:]) / 10
    )
    stronger = edit(chain, keep="sound", num_frames=39).latents.video
    assert distance(stronger, after.latents.video) > 0.1


def test_a_loop_of_latents_plays_each_frame_once_and_is_stored(edit, pipe, chain, tmp_path):
    clip = edit(chain, loop=True, num_frames=73)
    film = saved(clip, tmp_path / "loop")
    assert (clip.num_frames, film.loops) == (85, True)
    assert distance(film.segments[0].latents.video[:, :, :2], film.latents.video[:, :, -2:]) == 0
    assert [video for video, _ in latents_changed(load_film(chain), film)] == [
        [0, 1, 2, 3, 4],
        [10, 11],
        list(range(5, 12)),
    ]
    assert np.array_equal(pipe.load(tmp_path / "loop").sound, clip.sound)


def test_the_kept_loop_still_opens():
    film = load_film(KEPT / "loop_v2.h3latent")
    assert (film.loops, film.frames) == (True, 17)


@pytest.mark.slow
def test_guides_count_in_the_source_and_references_reach_every_window(edit, phone, forwards):
    media = {"guides": [(picture(100, 60), 72)], "references": [picture(64, 64)], "allow_hybrid": True}
    edit(phone, start=2, end=3.1, **media)
    assert [[condition.frame for condition in conditions] for _, conditions, _ in forwards] == [[47, None]]
    forwards.clear()
    edit(phone, start=2, end=3.1, **media, num_frames=39)
    assert [[condition.frame for condition in conditions] for _, conditions, _ in forwards] == [
        [None],
        [30, None],
    ]


@pytest.mark.slow
def test_a_soundtrack_replaces_the_sound_and_steers_the_picture(edit, phone, chain, tmp_path):
    for source in phone, chain:
        one, other = (
            edit(source, end=0.5, num_frames=22, soundtrack=(hiss(64_000, seed), 32_000)) for seed in (0, 1)
        )
        assert distance(one.sound[:, :64_000], hiss(64_000)) == 0 and not one.sound[:, 64_000:].any()
        videos = (saved(clip, tmp_path / "x").segments[0].latents.video for clip in (one, other))
        assert distance(*videos) > 0.01


@pytest.mark.slow
def test_a_films_own_soundtrack_is_kept_or_replaced_whole(edit, tmp_path):
    save_film(Film((Segment(random_latents()),), Soundtrack(hiss(samples_in(22)))), source := tmp_path / "sung")
    assert distance(edit(source, end=0.5).sound, hiss(samples_in(22))) == 0
    assert distance(edit(source, keep="picture").sound, hiss(samples_in(22))) > 0.1
    with pytest.raises(H3Error, match="cannot be changed in part"):
        edit(source, keep="picture", end=0.5)


@pytest.mark.slow
def test_an_extended_video_keeps_all_of_the_original(pipe, phone, tmp_path):
    small = SMALL | {"num_frames": 22, "overlap": 5, "megapixels": 0.002}
    film = pipe.extend(pipe.extend(phone, "Rain.", **small), "Snow.", **small)
    film.save(output := tmp_path / "out.mp4")
    frames, (sound, rate) = pictures(output), samples(output)
    assert frames.shape == (150 + 34, 60, 100, 3) and len(frames) == film.num_frames
    assert not len(changed(pictures(phone), frames[:150], 3))
    assert sound.shape[1] / rate == pytest.approx(5 + 34 / 30, abs=1e-3)
    assert np.abs(sound[:, AAC_SETTLED:215_000] - samples(phone)[0][:, AAC_SETTLED:215_000]).max() < 0.02
    assert [segment.frames for segment in film.health.segments] == [17, 17]


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"mask": np.zeros((64, 64))}, "mask is empty"),
        ({"mask": np.ones((40, 60, 100))}, "has 40 frames.* source's 150 frames"),
        ({"mask": np.eye(64)}, "another shape"),
        ({"mask": [1] + [0] * 149, "start": 1}, "empty within the range"),
        ({"start": 4, "end": 6}, "not within the source, which lasts 5.00 s"),
        ({"start": float("nan")}, "not within"),
        ({"start": 3, "end": 2}, "is empty"),
        ({"outside": True}, "nothing lies outside"),
        ({"keep": "both"}, "picture or sound"),
        ({"keep": "picture", "mask": np.ones((60, 100))}, "does nothing"),
        ({"keep": "picture", "soundtrack": (hiss(8000), 32_000)}, "nothing is left"),
        ({"loop": True, "start": 1, "end": 2}, "across the join"),
        ({"loop": True, "start": 2.2, "end": 2.1}, "too little"),
        ({"end": 1, "guides": [(picture(100, 60), 100)]}, "frames 0 to 44"),
        ({"first_frame": picture(100, 60)}, "as a guide"),
        ({"num_frames": 5}, "5 frames at a time"),
    ],
)
def test_a_bad_edit_is_refused_before_any_model_file_is_opened(edit, phone, monkeypatch, keywords, words):
    monkeypatch.delattr(Components, "dit")
    with pytest.raises(H3Error, match=words):
        edit(phone, **keywords)


def test_a_part_of_a_video_is_not_taken_for_the_whole(edit, pipe, phone):
    clip = edit(phone, end=0.5, num_frames=22)
    for again in pipe.edit, pipe.extend:
        with pytest.raises(H3Error, match="only the sampled part"):
            again(clip, "Snow.")


@pytest.mark.slow
def test_the_command_line_gives_pythons_latents_and_spares_its_inputs(edit, tiny, phone, tmp_path):
    picture(100, 60).convert("L").save(mask := tmp_path / "mask.png")
    command = (
        "edit",
        phone,
        f"--model={tiny}",
        *FLAGS,
        "--from=1",
        "--to=1.5",
        "--denoise=0.5",
        f"--mask={mask}",
    )
    result = h3(*command, "-o", tmp_path / "out.mp4", "--save-latents", tmp_path / "out")
    assert (result["frames"], result["width"], result["denoise"]) == (150, 100, 0.5)
    same = {"start": 1, "end": 1.5, "mask": mask, "num_frames": 39, "steps": 2}
    assert distance(load_film(tmp_path / "out").latents, edit(phone, **same, denoise=0.5).latents) == 0
    assert distance(load_film(tmp_path / "out").latents, edit(phone, **same).latents) > 0.05
    assert "would overwrite" in refusal(*command, "-o", phone)
    assert "not a video" in refusal("edit", mask, f"--model={tiny}", *FLAGS, "-o", tmp_path / "no.mp4")


@pytest.mark.slow
@pytest.mark.forks
def test_a_killed_edit_resumes_exactly(tiny, tmp_path, forwards):
    source = write_video(tmp_path / "v.mp4", footage(73, 64, 32), sound=tone(3))

    def command(name, *flags):
        outputs = "-o", tmp_path / f"{name}.mp4", "--save-latents", tmp_path / name
        return "edit", source, f"--model={tiny}", *FLAGS, "--to=2", *outputs, *flags

    log = tmp_path / "log"
    assert run_until(-1, command("whole", "--state-dir", tmp_path / "one"), log) == 0
    steps = [index for index, name in enumerate(log.read_text().splitlines()) if name == "DiT"]
    assert len(steps) == 4
    assert run_until(steps[3], command("killed", "--state-dir", tmp_path / "two"), log) == KILLED
    assert "Resuming after step 1 of 2." in h3(*command("killed", "--state-dir", tmp_path / "two"))["notes"]
    assert len(forwards) == 1
    whole, resumed = (load_film(tmp_path / name) for name in ("whole", "killed"))
    assert latents_changed(whole, resumed) == [[[], []]] * 2
    assert (tmp_path / "whole.mp4").read_bytes() == (tmp_path / "killed.mp4").read_bytes()


@pytest.mark.slow
def test_two_ranks_give_the_same_edit(tiny, phone, tmp_path):
    require_gloo()
    for name, devices in ("one", 1), ("two", 2):
        outputs = "-o", tmp_path / f"{name}.mp4", "--save-latents", tmp_path / name
        h3("edit", phone, f"--model={tiny}", *FLAGS, "--to=2", "--no-resume", f"--devices={devices}", *outputs)
    one, two = (load_film(tmp_path / name) for name in ("one", "two"))
    assert len(two.segments) == 3 and distance(one.latents, two.latents) < 1e-4
