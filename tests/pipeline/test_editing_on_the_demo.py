"""That edits do what they are for: on the demo model, judged from the written files."""

import av
import numpy as np
import pytest
import torch

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.diffusion.geometry import samples_in
from comfyui_h3.h3.diffusion.latents import Masks
from comfyui_h3.h3.pipeline.placements import edit as edit_module
from comfyui_h3.h3.training.data import demo_clips
from comfyui_h3.h3.weights.demo import COLOURS, DEMO_MODEL, FRAMES, HEIGHT, WIDTH
from comfyui_h3.harness.demo_judge import LARGEST_STEP, agreement, watch
from comfyui_h3.harness.media_files import write_video

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pipe():
    return H3Pipeline.from_pretrained(DEMO_MODEL, resume=False)


@pytest.fixture
def edited(pipe, tmp_path):
    """Gives the written file. With `held` off, the model makes every row, and all else is the same."""

    def edit(source, prompt, held=True, **keywords):
        with pytest.MonkeyPatch.context() as patch:
            if not held:
                patch.setattr(edit_module, "_window_masks", lambda edit, number: Masks())
            clip = pipe.edit(source, prompt, steps=8, seed=1, callback=lambda event: None, **keywords)
        clip.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.mp4")
        return path

    return edit


def filmed(path, start, direction, frames=FRAMES, has_sound=True):
    """A video of a red ball that the model did not make."""
    way = demo_clips.straight_path(torch.tensor(start), direction, frames)
    pictures = (demo_clips.draw(COLOURS["red"], "ball", way) * 255).round().byte().numpy()
    return write_video(path, pictures, sound=demo_clips.play(way).numpy() if has_sound else None)


def pictures(path):
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]).astype(float)


def test_a_retake_takes_the_new_colour_and_joins_at_both_ends(edited, tmp_path):
    source = filmed(tmp_path / "source.mp4", [0.3, 0.1], "right")
    seen, control = (
        watch(edited(source, "A green ball moves right.", held, start=34 / 24, end=68 / 24))
        for held in (True, False)
    )
    steps, control_steps = ([each.steps[30:36].max(), each.steps[66:72].max()] for each in (seen, control))
    print(f"Largest step at each end: {steps}; without held rows: {control_steps}")
    print(f"Largest step anywhere: {seen.steps.max()}")
    assert [seen.part(*part).colour() for part in ((0, 32), (34, 68), (70,))] == ["red", "green", "red"]
    assert seen.steps.max() <= LARGEST_STEP < min(control_steps)


def test_an_inpainted_region_changes_and_the_rest_does_not(pipe, edited, tmp_path):
    """From latents, so that only the held rows keep the rest."""
    size = {"width": WIDTH, "height": HEIGHT, "num_frames": FRAMES}
    source = pipe.generate("A red ball moves right.", steps=8, seed=5, callback=lambda event: None, **size)
    source.save(before := tmp_path / "source.mp4")
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[:, 64:] = True
    after, control = (edited(source, "A green ball moves right.", held, mask=mask) for held in (True, False))
    (rest, region), (control_rest, _) = (
        [np.abs(pictures(path) - pictures(before))[:, :, part].mean() for part in (slice(56), slice(64, None))]
        for path in (after, control)
    )
    print(f"Mean change in levels: region {region}, rest {rest}; rest without held rows: {control_rest}")
    seen = watch(after)
    assert (seen.part(0, 15).colour(), seen.part(-15).colour()) == ("red", "green")
    assert rest < 1 and min(region, control_rest) > 5


def test_added_sound_follows_the_picture_whose_packets_are_the_sources(edited, tmp_path):
    def packets(path):
        with av.open(path) as file:
            return [(bytes(packet), packet.pts) for packet in file.demux(video=0)]

    seen, controls = [], []
    for start, direction in ([0.2, 0.2], "right"), ([0.8, 0.1], "down"):
        source = filmed(tmp_path / f"{direction}.mp4", start, direction, has_sound=False)
        prompt = f"A red ball moves {direction}."
        seen.append(watch(result := edited(source, prompt, keep="picture")))
        controls.append(watch(edited(source, prompt, held=False, keep="picture")))
        assert packets(result) == packets(source)
    print(f"Pitch with height, and pan with place: {agreement(seen)}; without held rows: {agreement(controls)}")
    assert min(agreement(seen)) >= 0.9 > min(agreement(controls))


@pytest.mark.parametrize("from_latents", [False, True], ids=["video", "latents"])
def test_a_loop_has_no_jump_and_no_click(pipe, edited, tmp_path, from_latents):
    def join_and_others(path):
        """Each as the object's step, and as the sound's bend, which a click makes sharp."""
        centres = watch(path).centres
        with av.open(path) as file:
            sound = np.concatenate([piece.to_ndarray() for piece in file.decode(audio=0)], axis=1)
        sound = sound[:, : samples_in(len(centres))]
        steps = np.linalg.norm(np.roll(centres, -1, axis=0) - centres, axis=1)
        bends = np.abs(np.diff(np.roll(sound, 100, axis=1), 2)).max(0)
        return np.array([steps[-1], bends[:200].max()]), np.array([steps[:-1].max(), bends[200:].max()])

    source = before = filmed(tmp_path / "source.mp4", [0.3, 0.4], "right", frames=73)
    if from_latents:
        size = {"width": WIDTH, "height": HEIGHT, "num_frames": 73, "allow_untrained_length": True}
        source = pipe.generate("A red ball moves right.", steps=8, seed=5, callback=lambda event: None, **size)
        source.save(before)
    result, control = (edited(source, "A red ball moves right.", held, loop=True) for held in (True, False))
    (join, others), (cut, uncut), unheld = map(join_and_others, (result, before, control))
    print(f"Step and bend at the join: {join}, elsewhere {others}; the source's: {cut}, elsewhere {uncut}")
    print(f"Without held rows: {unheld}")
    assert watch(result).has_one_object and (join <= others).all() and (cut > uncut).all()
    # The way back is spread over many frames, and is not one jump at another place.
    assert others[0] < cut[0] / 4 < max(step for step, _ in unheld)
