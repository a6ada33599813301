"""For any range, window and film: each wanted latent is made exactly once, and nothing else changes."""

import random
from weakref import WeakSet

import pytest
import torch

from comfyui_h3.h3.base import scratch
from comfyui_h3.h3.base.reporting import no_notes
from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape, latent_at
from comfyui_h3.h3.diffusion.latents import Condition, Latents
from comfyui_h3.h3.diffusion.schedule import SamplerSettings
from comfyui_h3.h3.media.files import to_media
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.media.pictures import Fit
from comfyui_h3.h3.pipeline.deliver.latent_file import saving_notes
from comfyui_h3.h3.pipeline.encode.media import Vaes
from comfyui_h3.h3.pipeline.placements.edit_plan import Editing
from comfyui_h3.h3.pipeline.placements.extension import after_video
from comfyui_h3.h3.pipeline.sample.denoiser import Sampled
from comfyui_h3.h3.pipeline.sample.passes import Plan, Take, encode_shots, run_passes
from comfyui_h3.h3.request.edit import film_source, video_source
from comfyui_h3.h3.request.shot import Shot
from support.compare import distance, told

CANVAS = Canvas(32, 32)


def ones(frames):
    return Latents(*(stream + 1 for stream in Latents.empty(ClipShape(CANVAS, frames))))


def any_source(draw):
    if draw.random() < 0.5:
        rate = draw.choice([12, 24, 30])
        return video_source(to_media((torch.zeros(draw.randint(3 * rate, 8 * rate), 32, 32, 3), rate), "It"))
    overlaps = [draw.choice([0, 22]), *draw.choices([5, 22], k=draw.randint(0, 2))]
    return film_source(Film(tuple(Segment(ones(draw.choice([107, 124])), overlap) for overlap in overlaps)))


def counted(shot):
    """The film after a sampler that adds 1 to whatever it makes."""

    def add_one(job):
        assert job.given.clip_shape() == shot.shape and job.given.video.all()
        return Latents(*(x + (1 if m is None else m) for x, m in zip(job.given, job.masks, strict=True)))

    return sampled(shot, add_one)


def sampled(shot, sample, conditions=(), encode_frames=lambda levels: ones(len(levels)).video):
    vaes = Vaes(encode_frames, lambda sound: torch.ones(1, 32, 2, sound.shape[1] // 800), None)
    plan = Plan(encode_shots([shot], vaes)[0], [Take(shot.placement, None, None, conditions)])
    return run_passes(plan, SamplerSettings(), lambda _, job: Sampled(sample(job), {}), no_notes)


@pytest.mark.parametrize("kind", ["range", "outside", "loop"])
def test_every_frame_that_was_asked_for_is_made_once(kind):
    for seed in range(40):
        draw = random.Random(seed)
        source = any_source(draw)
        start, end = sorted(draw.sample(range(source.frames), 2))
        if kind == "loop":
            start, end = source.frames - draw.randint(1, 15), draw.randint(1, 15)
        pace = float(source.pace)
        request = Editing(source, start / pace, end / pace, outside=kind == "outside", loop=kind == "loop")
        shot = Shot(ClipShape(CANVAS, draw.choice([22, 39, 56, 124]))).placed(request)
        film = counted(shot)
        shown = [
            int(segment.latents.video[0, 0, latent_at(frame), 0, 0])
            for segment in film.segments
            for frame in range(segment.overlap, segment.latents.clip_shape().frames)
        ]
        first = source.frames - film.frames if source.film else shot.placement.first
        made = {
            (first + at) % source.frames if kind == "loop" else first + at
            for at, n in enumerate(shown)
            if n == 2
        }
        asked = (
            {*range(start, end)}
            if kind == "range"
            else {*range(source.frames)} - {*range(*sorted((start, end)))}
        )
        asked -= {*range(first)} if source.film else set()
        assert max(shown) == 2 and asked <= made, seed
        assert all(
            min(abs(frame - other) for other in asked | {first}) <= 22
            for frame in made
            if 0 <= frame < source.frames
        ), seed
        assert max(int(segment.latents.audio.max()) for segment in film.segments) <= 2, seed
        for segment in film.segments if kind == "range" else ():
            assert ((segment.latents.audio[0, 0, 0] == 2).nonzero()[:, 0].diff() == 1).all(), seed


@pytest.mark.parametrize(("most", "frames"), [(124, 107), (39, 39)])
def test_a_short_video_is_padded_to_a_trained_length_but_never_to_a_second_window(most, frames):
    source = video_source(to_media(torch.zeros(30, 32, 32, 3), "It"))
    shot = Shot(ClipShape(CANVAS, most)).placed(Editing(source))
    assert (shot.shape.frames, shot.placement.windows) == (frames, (0,))


@pytest.mark.parametrize("keep", [None, "picture"])
def test_windows_with_nothing_to_make_are_neither_encoded_nor_counted(keep):
    source = video_source(to_media(torch.zeros(300, 32, 32, 3), "It"))
    shot = Shot(ClipShape(CANVAS, 56)).placed(Editing(source, 0.5, 11.5, keep=keep, outside=True))
    encoded = []

    def encode_frames(levels):
        encoded.append(ones(len(levels)).video * (len(encoded) + 1))
        return encoded[-1]

    given = []
    film = sampled(shot, lambda job: given.append(job.given.video) or job.given, encode_frames=encode_frames)
    assert len(shot.placement.windows) == 9 and told(shot.notes, f"sampled in {len(given)} windows")
    assert len(encoded) == len(given) <= 3
    assert distance(given[1], encoded[1]) == 0  # also where it overlaps a window that was skipped
    assert told(saving_notes(film), "stand still")


@pytest.mark.parametrize("is_video", [True, False], ids=["video", "latents"])
def test_an_edit_in_a_temporary_file_equals_one_in_ram_and_leaves_its_source_alone(monkeypatch, is_video):
    film = Film(tuple(Segment(ones(124), overlap) for overlap in (0, 22, 22)))
    source = video_source(to_media(torch.zeros(328, 32, 32, 3), "It")) if is_video else film_source(film)
    shot = Shot(ClipShape(CANVAS, 56)).placed(Editing(source, 2, 11.5, outside=True))
    monkeypatch.setattr(scratch, "_MAPPINGS", WeakSet())
    in_ram = counted(shot)
    assert not scratch._MAPPINGS
    monkeypatch.setattr(scratch, "_MOST_IN_RAM", 0)
    in_file = counted(shot)
    assert scratch._MAPPINGS and in_file.latents.video.max() == 2
    for one, other in zip(in_ram.segments, in_file.segments, strict=True):
        assert distance(one.latents, other.latents) == 0
    assert all(distance(segment.latents, ones(124)) == 0 for segment in film.segments)


def test_a_guide_that_runs_past_a_window_is_cut_to_it():
    shot = Shot(ClipShape(CANVAS, 56)).placed(Editing(film_source(Film((Segment(ones(90)),)))))
    video, audio = (torch.arange(stream.numel()).view_as(stream) for stream in ones(39))
    guides = [Condition(video, audio, frame) for frame in (10, 34, 53, 60)]
    jobs = []
    sampled(shot, lambda job: jobs.append(job) or job.given, guides)
    seen = jobs[0].conditions
    sizes = [(each.frame, each.video.shape[2], each.audio.shape[-1]) for each in seen]
    assert sizes == [(10, 12, 65), (34, 7, 36), (53, 1, 4)]
    assert distance([seen[1].video, seen[1].audio], [video[:, :, :7], audio[..., :36]]) == 0


@pytest.mark.parametrize(
    ("size", "fit", "words"),
    [
        ((64, 32), Fit.AUTO, "all of it is kept, and the result is 128×64"),
        ((32, 32), Fit.AUTO, "every frame is cropped and scaled to the canvas, and the result is 32×32"),
        ((32, 32), Fit.PAD, "every frame is padded and scaled to the canvas, and the result is 32×32"),
    ],
)
def test_an_extended_video_is_said_to_be_kept_only_if_it_is(size, fit, words):
    previous = after_video(to_media(torch.zeros(30, 64, 128, 3), "It"), 5)
    notes = Shot(ClipShape(Canvas(*size), 22), fit=fit).placed(previous).notes
    assert told(notes, words) and told(notes, "all of it") == (size == (64, 32))
