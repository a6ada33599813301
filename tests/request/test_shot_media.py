"""How a shot plans its references and guides, and hands them to the VAEs."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from comfyui_h3.h3.diffusion.geometry import Canvas
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.media.pictures import Picture
from comfyui_h3.h3.media.sound import track_from_array
from comfyui_h3.h3.media.video import video_from_pictures
from comfyui_h3.h3.pipeline.encode.media import encode_conditions
from comfyui_h3.h3.pipeline.placements.finish import Finish
from comfyui_h3.h3.pipeline.placements.refinement import Refinement
from comfyui_h3.h3.request.media import Guide, Reference
from comfyui_h3.h3.request.shot import plan_shot
from comfyui_h3.harness.media_files import hiss
from comfyui_h3.harness.pictures import picture
from support.compare import told

FACE = Picture("The face", picture(300, 200))


def sound(samples, seed=0):
    return track_from_array(hiss(samples, seed), 32_000, "The sound")


def video(count, track=None, load=lambda index: FACE):
    return video_from_pictures(load, count, Fraction(24), "The video", track)


def empty(**request):
    return plan_shot(**{"width": 64, "height": 32} | request)


def test_labels_count_by_kind_with_keyframes_first_and_guides_not_at_all():
    shot = empty(last_frame=FACE).with_guides(Guide(FACE, 9), Guide(sound(9000), 9))
    media = sound(9000), video(22, sound(9000)), FACE, video(22), video(3)
    shot = shot.with_references(*map(Reference, media))
    labels = [" ".join(labels) for labels in shot.labels.values()]
    assert labels == [
        "<Picture 1>",
        "<Audio 1>",
        "<Audio 2> <Video 1>",
        "<Picture 2>",
        "<Video 2>",
        "<Picture 3>",
    ]
    assert len(shot.shown()) == 7


def test_adding_leaves_the_earlier_shot_alone_and_reads_nothing_twice():
    loads = []
    first = empty().with_references(Reference(video(48, load=lambda index: loads.append(index) or FACE)))
    second = first.with_references(Reference(FACE)).with_guides(Guide(FACE, 3))
    assert (len(first.media), len(second.media), loads) == (1, 3, [0])


def test_a_new_canvas_starts_again_from_the_originals():
    def planned(**size):
        shot = empty(first_frame=FACE, **size).with_references(Reference(FACE), Reference(video(5)))
        return shot.with_guides(Guide(video(5), 9))

    draft = Film((Segment(Latents(*(stream + 1 for stream in Latents.empty(planned().shape)))),))
    grown, direct = (
        Refinement(draft, Finish()).shot_like(planned(), Canvas(192, 96), 0),
        planned(width=192, height=96),
    )
    for ours, theirs in zip(
        *(encode_conditions(shot, torch.clone, None) for shot in (grown, direct)), strict=True
    ):
        assert torch.equal(ours.video, theirs.video)
    assert grown.notes == direct.notes != planned().notes


def test_sound_is_padded_on_the_right():
    shot = empty(frames=345).with_references(Reference(sound(437_333)))
    padded = encode_conditions(shot, None, torch.clone)[0].audio
    assert padded.shape == (2, 547 * 800)
    assert np.array_equal(padded[:, :437_333], hiss(437_333)) and not padded[:, 437_333:].any()


@pytest.mark.parametrize(
    ("frame", "anchor", "frames", "latents"),
    [(0, 0, 56, 207), (100, 100, 22, 40), (-5, 119, 5, 8), (-1, 123, 1, 2)],
)
def test_a_guide_is_cut_where_the_clip_ends(frame, anchor, frames, latents):
    shot = empty().with_guides(Guide(video(60, sound(200_000)), frame))
    (guide,) = encode_conditions(shot, torch.clone, torch.clone)
    assert (guide.frame, guide.video.shape, guide.audio.shape) == (
        anchor,
        (frames, 32, 64, 3),
        (2, latents * 800),
    )
    assert told(shot.notes, "The sound: cut")


def test_a_guide_can_take_another_sound():
    shot = empty().with_guides(Guide(video(22, sound(8000)), 0, sound(8000, seed=1)))
    assert np.array_equal(shot.media[0].sound.samples, hiss(8000, seed=1))
    assert told(shot.notes, "replaces its own")


def test_a_video_whose_sound_ends_before_the_start_is_silent():
    shot = empty().with_references(Reference(video(96, sound(16_000)).trimmed(1)))
    assert shot.media[0].sound is None
    assert told(shot.notes, "a start at 1 s is past its end", "left out")


def test_trims_nest():
    (item,) = empty().with_references(Reference(video(240, sound(320_000)).trimmed(2, 3).trimmed(1))).media
    assert item.visual.frames == 48
    assert np.array_equal(item.sound.samples, hiss(320_000)[:, 96_000:160_000])


def test_what_is_outside_the_training_gets_a_note():
    assert told(empty().with_references(Reference(video(22))).notes, "0.92 s", "2 s or more")
    assert told(empty().with_references(*[Reference(video(124))] * 3).notes, "15.5 s together")
    assert told(empty(first_frame=FACE).with_guides(Guide(FACE, 0)).notes, "2 pictures", "frame 0")
