"""Users' media through ComfyUI's own loaders and our nodes."""

import io
import uuid
from fractions import Fraction

import numpy as np
import pytest
import torch

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.harness.media_files import LOSSLESS, counting, hiss, index_of, write_video
from comfyui_h3.harness.pictures import as_frames, picture
from support.compare import told
from support.input_rows import InputRows
from support.stages import call, from_load_image

pytestmark = pytest.mark.usefixtures("comfyui")


def empty(**inputs):
    return call("shot.NewShot", **{"width": 64, "height": 32, "allow_untrained_length": True} | inputs)


def refer(**inputs):
    result = call("shot.AddReference", shot=empty()[0], **inputs)
    return result[0], result.ui["notes"]


def guide(**inputs):
    result = call("shot.AddGuide", shot=empty()[0], **inputs)
    return result[0], result.ui["notes"]


def audio(*sounds):
    return {"waveform": torch.from_numpy(np.stack(sounds)), "sample_rate": 32_000}


def pictures(count):
    return as_frames(*(picture(64, 32, seed) for seed in range(count)))


class TestThroughTheNodes(InputRows):
    loader_grey_error = 1  # Load Image itself gives 254.008 for an 8-bit grey of 255

    @pytest.fixture
    def folder(self, comfyui):
        (folder := comfyui / "input" / f"mes vidéos 素材 {uuid.uuid4().hex}").mkdir(parents=True)
        return folder

    @pytest.fixture
    def bring(self, comfyui):
        from comfy_extras.nodes_audio import LoadAudio
        from comfy_extras.nodes_video import LoadVideo
        from nodes import LoadImage

        from comfyui_h3.h3.request.prompt_structure import review_request
        from comfyui_h3.nodes.conditioning import TextEncode

        def load(path):
            name = str(path.relative_to(comfyui / "input"))
            if path.suffix == ".png":
                return dict(zip(("image", "mask"), LoadImage().load_image(name), strict=True))
            if path.suffix == ".wav":
                return {"audio": LoadAudio.execute(name)[0]}
            return {"video": LoadVideo.execute(name)[0]}

        def run(prompt="A fox.", references=(), guides=(), frames=124, **settings):
            files = {}
            for end in "first", "last":
                if path := settings.get(f"{end}_frame"):
                    files[f"{end}_frame"] = path
                    settings[f"{end}_frame"], settings[f"{end}_mask"] = load(path).values()
            results = [empty(hidden=from_load_image(**files), num_frames=frames, **settings)]
            for given in references:
                path, start = given if isinstance(given, tuple) else (given, 0)
                inputs = {"shot": results[-1][0], "start_time": start, **load(path)}
                results += [call("shot.AddReference", from_load_image(image=path), **inputs)]
            for path, frame in guides:
                inputs = {"shot": results[-1][0], "frame": frame, **load(path)}
                results += [call("shot.AddGuide", from_load_image(image=path), **inputs)]
            shot = results[-1][0]
            assert TextEncode.check_lazy_status(None, shot, prompt) == ["clip"]  # it refuses before loading
            return shot, [note for result in results for note in result.ui["notes"]] + review_request(
                prompt, shot
            )

        return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_one_channel_equals_the_grey_picture(dtype):
    grey = picture(64, 32).convert("L")
    image = as_frames(grey)[..., None].to(dtype)
    for shot in empty(first_frame=image)[0], refer(image=image)[0], guide(image=image)[0]:
        assert np.array_equal(shot.media[0].visual.image, grey.convert("RGB"))


def test_each_of_a_batch_is_a_reference_with_its_own_mask():
    mask = torch.zeros(3, 32, 64)
    mask[1] = 1
    shot, notes = refer(image=pictures(3), mask=mask, audio=audio(hiss(64_000), hiss(64_000, 1)))
    seen = as_frames(*(item.visual.image for item in shot.media[:3]))
    assert torch.equal(seen, torch.maximum(pictures(3), mask[..., None]))
    assert np.array_equal(shot.media[4].sound.samples, hiss(64_000, 1))
    assert told(notes, "Reference 3 is <Picture 3>", "2 rows") and told(notes, "Reference 5 is <Audio 2>")


def test_a_node_tells_only_of_its_own_reference():
    shot, _ = refer(image=as_frames(picture(640, 320)))
    (note,) = call("shot.AddReference", shot=shot, image=pictures(1)).ui["notes"]
    assert note.startswith("Reference 2 is <Picture 2>")


def test_a_batch_in_a_keyframe_gets_a_note():
    result = empty(last_frame=pictures(3))
    assert np.array_equal(result[0].media[0].visual.image, picture(64, 32, 0))
    assert told(result.ui["notes"], "last frame", "first of a batch of 3")


def test_a_batch_in_a_guide_is_a_clip():
    shot, notes = guide(image=pictures(7), audio=audio(hiss(8000), hiss(8000)), frame=10)
    assert torch.equal(as_frames(*shot.media[0].visual.read()), pictures(7))
    assert told(notes, "first 5 of its 7") and told(notes, "sound", "first of a batch of 2")


def test_every_kind_of_video_gives_the_same_frames_and_sound(tmp_path):
    from comfy_api.latest import InputImpl, Types

    frames, sound = counting(240), hiss(4 * 32_000)
    path = write_video(tmp_path / "a.nut", frames, 60, sound=sound, **LOSSLESS)
    parts = Types.VideoComponents(torch.tensor(frames) / 255, Fraction(60), audio(sound))
    videos = [
        (InputImpl.VideoFromFile(str(path)), 1),
        (InputImpl.VideoFromFile(io.BytesIO(path.read_bytes())), 1),
        (InputImpl.VideoFromFile(str(path)).as_trimmed(0.25), 0.75),
        (InputImpl.VideoFromComponents(parts), 1),
    ]
    for video, start in videos:
        (item,) = refer(video=video, start_time=start)[0].media
        assert [index_of(image) for image in item.visual.read()] == [61 + 5 * slot // 2 for slot in range(72)]
        assert np.array_equal(item.sound.samples, sound[:, 32_000:])
    (item,) = refer(video=videos[0][0].as_trimmed(1, 2))[0].media
    assert (item.visual.frames, len(item.sound)) == (48, 64_000)
    assert refer(video=videos[0][0], video_sound=False)[0].media[0].sound is None


def test_a_playlist_posing_as_a_video_is_refused(tmp_path):
    from comfy_api.latest import InputImpl

    write_video(tmp_path / "real.ts", counting(24))
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile real.ts\n")
    with pytest.raises(H3Error, match="playlist"):
        refer(video=InputImpl.VideoFromFile(str(tmp_path / "a.mp4")))


@pytest.mark.parametrize("add", [refer, guide])
@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({}, "has nothing to"),
        ({"mask": torch.ones(1, 32, 64)}, "mask but no picture"),
        ({"image": pictures(1), "mask": torch.ones(1, 64, 64)}, "1 of 64×32, but its mask is 1 of 64×64"),
        ({"image": torch.ones(32, 64, 3)}, "an IMAGE is"),
        ({"image": torch.ones(0, 32, 64, 3)}, "an IMAGE is"),
        ({"image": torch.full((1, 32, 64, 3), torch.nan)}, "NaN"),
        ({"image": torch.ones(1).expand(1, 60_000, 60_000, 3)}, "150 megapixels"),
        ({"audio": {"waveform": torch.ones(2, 9000), "sample_rate": 32_000}}, "an AUDIO is"),
        ({"audio": audio(hiss(9000)), "start_time": -1}, "-1 s"),
    ],
)
def test_bad_inputs_are_refused(add, inputs, words):
    with pytest.raises(H3Error, match=words):
        add(**inputs)


def test_a_batch_of_video_frames_is_refused_as_references_unread():
    with pytest.raises(H3Error, match="100000 references"):
        refer(image=torch.ones(1).expand(100_000, 1080, 1920, 3))


def test_the_prompt_node_follows_its_shot():
    shot = empty(num_frames=141, last_frame=pictures(1))[0]
    prompt = call("prompt.Prompt", shot=shot, description="A fox.", soundscape="Wind.", music="")[0]
    assert "5.88-second mark" in prompt and prompt.endswith(
        "overall_soundscape: Wind.\n\nnon_diegetic_music: N/A"
    )


def test_an_edit_says_how_to_load_a_mask_that_has_no_transparency():
    from comfy_api.latest import InputImpl, Types

    video = InputImpl.VideoFromComponents(Types.VideoComponents(pictures(22), Fraction(24)))
    inputs = {
        "shot": empty(num_frames=22)[0],
        "start_time": 0,
        "end_time": 0,
        "keep": "neither",
        "video": video,
    }
    with pytest.raises(H3Error, match=r"Load Image \(as Mask\)"):
        call("placements.Edit", **inputs, mask=torch.zeros(1, 64, 64))
    notes = call("placements.Edit", **inputs, mask=torch.full((22, 32, 64), 0.5)).ui["notes"]
    assert "each of the source's 22" in str(notes) and "at most 50% of its strength" in str(notes)
