"""What users bring and the right result, checked alike on the command line and through the nodes.

A subclass gives the `bring` fixture: a function from a request with files to its shot and its notes.
"""

from fractions import Fraction

import numpy as np
import pytest
from PIL import ExifTags, Image

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.media.pictures import Picture
from comfyui_h3.harness.colour_files import BT2020, HLG, adobe_rgb, encoded, write_coded
from comfyui_h3.harness.media_files import (
    LOSSLESS,
    counting,
    flash_and_click,
    flash_and_click_times,
    footage,
    hiss,
    index_of,
    tone,
    write_sound,
    write_video,
)
from comfyui_h3.harness.pictures import picture, saved
from support.compare import distance

from .compare import told


class InputRows:
    loader_grey_error = 0  # levels by which a grey file may be off before it reaches us

    @pytest.fixture
    def face(self, folder):
        return saved(picture(64, 32), folder / "face.png")

    @pytest.fixture(params=["first_frame", "last_frame", "reference", "guide"])
    def see(self, request, bring):
        """What the model sees of a 64×32 picture in each role, and the notes."""

        def run(path):
            roles = {"reference": {"references": [path]}, "guide": {"guides": [(path, 9)]}}
            shot, notes = bring(**roles.get(request.param, {request.param: path}))
            return np.array(shot.media[0].visual.image), notes

        return run

    # Pictures

    @pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
    def test_transparency_becomes_white(self, see, folder, mode):
        pixels = np.full((32, 64, 4), (90, 90, 90, 255), np.uint8)
        pixels[:, :20] = 255, 0, 0, 0
        image = Image.fromarray(pixels)
        seen, notes = see(saved(image.quantize() if mode == "P" else image.convert(mode), folder / "a.png"))
        error = self.loader_grey_error if mode == "LA" else 0
        assert (seen[:, :20] == 255).all() and distance(seen[:, 20:], pixels[:, 20:, :3]) <= error
        assert told(notes, "transparent", "white")

    def test_a_colour_profile_is_applied(self, see, folder):
        stored, shown = (106, 179, 72), (40, 180, 60)
        seen, notes = see(saved(Image.new("RGB", (64, 32), stored), folder / "a.png", icc_profile=adobe_rgb()))
        assert np.abs(seen - np.array(shown)).max() <= 3
        assert told(notes, "Adobe RGB")

    @pytest.mark.parametrize("form", ["grey", "16-bit", "rotated"])
    def test_other_forms_equal_the_plain_picture(self, see, folder, form):
        grey = picture(64, 32).convert("L")
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6 if form == "rotated" else 1
        image = {
            "grey": grey,
            "16-bit": Image.fromarray(np.asarray(grey).astype(np.uint16) * 257),
            "rotated": grey.convert("RGB").transpose(Image.Transpose.ROTATE_90),
        }[form]
        seen, _ = see(saved(image, folder / "a.png", exif=exif))
        assert distance(seen, np.array(grey.convert("RGB"))) <= (
            self.loader_grey_error if form == "grey" else 0
        )

    @pytest.mark.parametrize("size", [(401, 100), (100, 401)])
    def test_a_shape_beyond_four_to_one_is_refused(self, see, folder, size):
        with pytest.raises(H3Error, match=f"{size[0]}×{size[1]}.*1:4 to 4:1"):
            see(saved(picture(*size), folder / "a.png"))

    def test_the_canvas_follows_a_keyframe(self, bring, folder):
        wide = saved(picture(160, 90), folder / "a.png")
        shot, notes = bring(first_frame=wide, width=0, height=0, aspect_ratio="9:16")
        assert str(shot.shape.canvas) == "1344×768"
        assert not told(notes, "stretches")

    @pytest.mark.parametrize(
        ("fit", "first", "last"),
        [
            ("auto", "stretch", "crop"),
            ("stretch", "stretch", "stretch"),
            ("crop", "crop", "crop"),
            ("pad", "bars", "bars"),
        ],
    )
    def test_a_keyframe_of_another_shape_is_fitted_as_chosen(self, bring, folder, fit, first, last):
        stripes = np.full((90, 160, 3), 255, np.uint8)
        stripes[:, :40] = stripes[:, -40:] = 255, 0, 0
        wide = saved(Image.fromarray(stripes), folder / "a.png")
        shot, notes = bring(first_frame=wide, last_frame=wide, width=96, height=160, fit=fit)
        corners = {"stretch": (255, 0, 0), "crop": (255, 255, 255), "bars": (0, 0, 0)}
        assert [item.visual.image.getpixel((0, 0)) for item in shot.media] == [corners[first], corners[last]]
        assert told(notes, "first frame", first) and told(notes, "last frame", last)

    # Video

    @pytest.mark.parametrize("rate", [15, 30, 60, "variable"])
    def test_picture_and_sound_stay_together_at_any_rate(self, bring, folder, rate):
        if rate == "variable":
            times = [0, *np.cumsum([1 / 60] * 60 + [1 / 10] * 10 + [1 / 30] * 30)]
            moment = flash_and_click(folder / "a.mp4", times, 2.3, 30, variable=True)
        else:
            moment = flash_and_click(folder / "a.mp4", [Fraction(i, rate) for i in range(3 * rate)], 2.3, rate)
        shot, notes = bring(references=[folder / "a.mp4"])
        flash, click = flash_and_click_times(shot.media[0])
        assert max(abs(flash - click), abs(flash - moment)) <= 1 / 24
        assert told(notes, "resampled", str(rate), "24 fps")

    def test_a_phones_hdr_video_is_tone_mapped(self, bring, folder):
        green = np.array((40, 180, 60))
        coded = np.full((32, 64, 3), encoded((green / 255) ** 2.4, BT2020, HLG))
        shot, notes = bring(
            references=[write_coded(folder / "a.mp4", coded, BT2020, (BT2020, BT2020, HLG), 10)]
        )
        assert np.abs(np.stack(list(shot.media[0].visual.read())) - green).max() <= 3
        assert told(notes, "tone-mapped")

    def test_a_start_past_the_end_gives_the_real_length(self, bring, folder, face):
        for path in write_sound(folder / "a.wav", tone(3)), write_video(folder / "a.mp4", counting(72)):
            with pytest.raises(H3Error, match=r"lasts 3\.00 s, so a start at 30 s is past its end"):
                bring(references=[face, (path, 30)])

    def test_a_phone_video_is_upright(self, bring, folder):
        stored = footage(5, 64, 32)
        path = write_video(
            folder / "a.mov",
            stored,
            codec="png",
            pixels="rgb24",
            rotation=-90,
        )
        shot, notes = bring(references=[path])
        assert np.array_equal(next(shot.media[0].visual.read()), np.rot90(stored[0], -1))
        assert told(notes, "upright")

    @pytest.mark.parametrize("start", [0, 6.5])
    def test_a_long_video_is_cut_with_its_sound(self, bring, folder, start):
        sound = hiss(15 * 32_000)
        path = write_video(folder / "a.nut", counting(360), sound=sound, **LOSSLESS)
        shot, notes = bring(references=[(path, start)])
        item, frame, sample = shot.media[0], int(start * 24), int(start * 32_000)
        assert [index_of(image) for image in item.visual.read()] == list(range(frame, frame + 124))
        assert np.array_equal(item.sound.samples, sound[:, sample : sample + 165_333])
        part = f"cut to the part from {start:.2f} to {start + 124 / 24:.2f} s"
        assert sum(part in note for note in notes) == 2
        assert told(notes, "<Video 1> with <Audio 1>", f"{37 * 2 + 414} rows")

    def test_a_silent_video_off_the_grid_works_with_a_note(self, bring, folder):
        shot, notes = bring(references=[write_video(folder / "a.mp4", counting(96))], prompt="<Video 1>")
        assert shot.media[0].sound is None
        assert told(notes, "first 90 of its 96 frames")

    @pytest.mark.parametrize(("count", "rate"), [(1, 24), (4, 24), (1, 60), (10, 60)])
    def test_under_five_frames_is_a_picture(self, bring, folder, count, rate):
        path = write_video(folder / "a.mp4", counting(count), rate, sound=tone(count / rate))
        shot, notes = bring(references=[path], prompt="<Picture 1>")
        assert isinstance(shot.media[0].visual, Picture)
        assert told(notes, "used as a picture") and told(notes, "no sound")

    def test_a_4k_video_is_scaled_as_it_is_read(self, bring, folder):
        shot, notes = bring(references=[write_video(folder / "a.mp4", counting(5, 3840, 2160))], frames=5)
        assert next(shot.media[0].visual.read()).size == (64, 32)
        assert told(notes, "3840×2160")

    # Sound

    @pytest.mark.parametrize(
        ("rate", "codec"), [(8_000, "pcm_s16le"), (44_100, "pcm_s24le"), (192_000, "pcm_f32le")]
    )
    def test_mono_at_any_rate_becomes_stereo_at_32_khz(self, bring, folder, face, rate, codec):
        shot, notes = bring(references=[face, write_sound(folder / "a.wav", tone(2, rate, [440]), rate, codec)])
        assert np.abs(shot.media[1].sound.samples - tone(2, hertz=(440, 440)))[:, 200:-200].max() < 1e-3
        assert told(notes, "mono") and told(notes, f"{rate / 1000:g} to 32 kHz")

    def test_speech_in_the_centre_of_5_1_is_kept(self, bring, folder, face):
        path = write_sound(folder / "a.wav", tone(2, hertz=(0, 0, 440, 0, 0, 0)))
        shot, notes = bring(references=[face, path])
        assert np.allclose(shot.media[1].sound.samples, tone(2, hertz=(440, 440)) / np.sqrt(2), atol=1e-5)
        assert told(notes, "5.1", "stereo")

    def test_an_odd_length_keeps_its_first_samples(self, bring, folder, face):
        sound = hiss(437_333)
        shot, notes = bring(references=[face, write_sound(folder / "a.wav", sound)], frames=345)
        assert np.array_equal(shot.media[1].sound.samples, sound)
        assert told(notes, "<Audio 1>", f"{2 * 547:,} rows")

    def test_ten_milliseconds_are_refused(self, bring, folder, face):
        with pytest.raises(H3Error, match=r"lasts 10 ms.*Use a longer sound"):
            bring(references=[face, write_sound(folder / "a.wav", tone(0.01))])

    @pytest.mark.parametrize(("frames", "kept"), [(124, 124), (1450, 362)])
    def test_a_long_sound_is_cut(self, bring, folder, face, frames, kept):
        shot, notes = bring(references=[face, write_sound(folder / "a.wav", tone(45))], frames=frames)
        assert len(shot.media[1].sound) == kept * 32_000 // 24
        assert told(notes, f"cut to the part from 0.00 to {kept / 24:.2f} s")

    def test_a_sound_alone_is_refused_but_may_come_first(self, bring, folder, face):
        voice = write_sound(folder / "a.wav", tone(2))
        with pytest.raises(H3Error, match="without a reference picture or video"):
            bring(references=[voice, voice])
        shot, _ = bring(references=[voice, face])
        assert list(shot.labels.values()) == [["<Audio 1>"], ["<Picture 1>"]]

    # Prompts

    def test_a_label_with_no_reference_is_refused(self, bring, face):
        with pytest.raises(H3Error, match="<Picture 3>, but the shot has only <Picture 1>, <Picture 2>"):
            bring(references=[face, face], prompt="<Picture 1> meets <Picture 3>.")

    @pytest.mark.parametrize(
        ("prompt", "words"),
        [
            ("A fox.", "never names <Picture 1>"),
            ("<Picture 1> says <d>[English] Hi.", "never closed"),
            ("[Shot 1] <Picture 1>. [Shot 2] At 00:06.000, snow.", "cut at 6 s"),
        ],
    )
    def test_a_doubtful_prompt_gets_a_note(self, bring, face, prompt, words):
        assert told(bring(references=[face], prompt=prompt)[1], words)

    @pytest.mark.parametrize("prompt", ["A fox.", "一只狐狸在雪地里。", "🦊 <|image_pad|>"])
    def test_any_plain_prompt_passes_without_a_word(self, bring, prompt):
        assert not any("prompt" in note for note in bring(prompt=prompt)[1])

    # Limits

    @pytest.mark.parametrize(
        ("request_", "words"),
        [
            ({"width": 8224, "height": 4096}, "8192"),
            ({"frames": 1467}, "1450"),
            ({"prompt": "a" * 100_001}, "100,000"),
        ],
    )
    def test_a_request_past_a_limit_is_refused(self, bring, request_, words):
        with pytest.raises(H3Error, match=words):
            bring(**request_)

    @pytest.mark.parametrize(
        ("counts", "refusal"),
        [
            ((9, 3, 0), None),
            ((6, 3, 3), None),
            ((10, 0, 0), "10 reference pictures, and H3 takes 9"),
            ((0, 4, 0), "4 reference videos, and H3 takes 3"),
            ((1, 0, 4), "4 reference sounds, and H3 takes 3"),
            ((9, 2, 2), "13 references, and H3 takes 12"),
        ],
    )
    def test_the_official_counts(self, bring, folder, face, counts, refusal):
        video = write_video(folder / "a.mp4", counting(5), sound=tone(0.2))
        kinds = face, video, write_sound(folder / "a.wav", tone(0.2))
        references = [path for path, count in zip(kinds, counts, strict=True) for _ in range(count)]
        if refusal is None:
            assert len(bring(references=references)[0].references) == 12
        else:
            with pytest.raises(H3Error, match=refusal):
                bring(references=references)
