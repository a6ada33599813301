"""What a film records of its passes and media, what then is refused, and options that could do nothing."""

import pytest

from comfyui_h3 import H3Error, H3Pipeline
from comfyui_h3.h3.media.film import Film, Segment, settings_of_clips
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film, save_film
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.pictures import picture
from support.command import h3, refusal
from support.compare import told

QUIET = {"steps": 1, "callback": lambda event: None}
SMALL = {"width": 32, "height": 32, "num_frames": 5, "allow_untrained_length": True, **QUIET}
PICTURE = picture(32, 32)
FACE = {"role": "reference", "name": "Reference face.png", "label": "<Picture 1>"}


@pytest.fixture(scope="module")
def pipe(tiny, tmp_path_factory):
    return H3Pipeline.from_pretrained(tiny, state_dir=tmp_path_factory.mktemp("records"))


@pytest.fixture
def saved(tmp_path):
    def saved(*records, overlap=0, frames=5):
        latents = [random_latents(32, 32, frames=frames, seed=n) for n in range(len(records))]
        segments = tuple(Segment(each, overlap if n else 0) for n, each in enumerate(latents))
        save_film(Film(segments, settings=settings_of_clips(records)), tmp_path / "film")
        return tmp_path / "film"

    return saved


def shots(count):
    return [{"prompt": f"Shot {n}.", "seed": 100 + n, "steps": 20} for n in range(count)]


def test_refining_keeps_each_clips_first_pass_in_the_file(pipe, saved, tmp_path):
    once = pipe.refine(saved(*shots(3)), scale=1, seed=5, **QUIET)
    once.save_latents(tmp_path / "once")
    records = load_film(tmp_path / "once").clip_settings
    assert [each["seed"] for each in records] == [5, 6, 7]
    assert [each["refine"]["source"] for each in records] == shots(3)
    assert pipe.refine(once.only_clip(2), scale=1, **QUIET).settings["refine"]["source"] == records[1]


def test_a_redo_keeps_the_old_settings_only_if_it_begins_from_the_old_clip(pipe, saved):
    varied, anew = (pipe.redo(saved(*shots(2)), 1, denoise=denoise, **QUIET) for denoise in (0.5, 1))
    assert varied.settings["earlier"][0]["redo"]["source"] == shots(2)[0]
    assert not anew.settings["earlier"][0].keys() & {"redo", "refine"}


def test_an_edit_of_several_clips_stays_on_record_when_the_film_is_worked_on(pipe, saved):
    edited = pipe.edit(saved(*shots(2), frames=22), "Rain.", end=0.5, seed=9, **SMALL | {"num_frames": 22})
    refined = pipe.refine(edited, scale=1, **QUIET).only_clip(1).settings["refine"]["source"]
    for record in refined, edited.only_clip(1).settings:
        (edit,) = record["edits"]
        assert (record["seed"], edit["seed"], edit["prompt"], edit["edit"]["end"]) == (100, 9, "Rain.", 0.5)


def test_a_clip_that_had_references_is_redone_with_them_or_drops_them_on_purpose(pipe, tiny, tmp_path):
    PICTURE.save(face := tmp_path / "face.png")
    clip = pipe.generate("A woman waves.", references=[face], **SMALL)
    (entry,) = clip.settings["media"]
    assert entry.items() >= FACE.items()
    for prompt in "Rain.", None:
        with pytest.raises(H3Error, match=r"made with Reference face\.png as <Picture 1>.*drop_media"):
            pipe.redo(clip, 1, prompt, **QUIET)
    assert pipe.redo(clip, 1, "Rain.", references=[face], **QUIET).settings["media"] == [entry]

    clip.save_latents(tmp_path / "film")
    command = "redo", tmp_path / "film", "--clip=1", "--steps=1", f"--model={tiny}", "-o", tmp_path / "a.wav"
    assert "face.png" in refusal(*command)
    assert h3(*command, "--drop-media", "--save-latents", tmp_path / "plain")["media"] == []
    assert pipe.redo(tmp_path / "plain", 1, **QUIET).settings["media"] == []


def test_a_batchs_film_records_each_clips_media(pipe, tmp_path):
    rows = [{"prompt": "A pier.", "overlap": 5}, {"prompt": "A tram.", "first_frame": PICTURE}]
    pipe.batch(rows, tmp_path / "film.wav", save_latents=tmp_path / "film", **SMALL)
    records = load_film(tmp_path / "film").clip_settings
    assert [each["media"] for each in records] == [[], [{"role": "first_frame"}]]


def test_keyframes_and_guides_are_asked_for_by_a_redo_and_noted_by_refining(pipe):
    media = {"first_frame": PICTURE, "last_frame": PICTURE, "guides": [(PICTURE, 2)]}
    clip = pipe.generate("A pier.", **media, **SMALL)
    names = {"first_frame": "a first frame", "last_frame": "a last frame", "guides": "Guide 1 at frame 2"}
    for lacking, name in names.items():
        with pytest.raises(H3Error, match=rf"made with {name}\. "):
            pipe.redo(clip, 1, **{key: media[key] for key in media if key != lacking}, **QUIET)
    assert pipe.redo(clip, 1, **media, **QUIET).settings["media"] == clip.settings["media"]
    assert told(pipe.refine(clip, scale=1, **QUIET).notes, "refined without", *names.values())


def test_a_keyframe_is_not_asked_for_at_an_end_that_is_held(pipe, saved):
    film = saved({"prompt": "A pier.", "media": [{"role": "last_frame"}]}, {}, overlap=5, frames=22)
    assert pipe.redo(film, 1, **QUIET).settings["earlier"][0]["media"] == []


def test_refining_asks_for_references_and_does_not_make_the_film_forget_them(pipe, saved):
    film = saved({"prompt": "A pier."}, {"prompt": "A woman.", "media": [FACE]})
    with pytest.raises(H3Error, match=r"Clip 2 was made with Reference face\.png.*To refine"):
        pipe.refine(film, scale=1, **QUIET)
    refined = pipe.refine(film, scale=1, drop_media=True, **QUIET)
    assert told(refined.notes, "Clip 2 is refined without", "face.png")
    with pytest.raises(H3Error, match=r"face\.png"):
        pipe.redo(refined, 2, **QUIET)


def test_fewer_references_and_an_edit_without_any_are_noted(pipe, saved):
    film = saved({"prompt": "A woman.", "media": [FACE, FACE | {"name": "Reference hat.png"}]})
    assert told(pipe.redo(film, 1, references=[PICTURE], **QUIET).notes, "hat.png", "only 1 now")
    assert told(pipe.edit(film, "Rain.", **SMALL).notes, "hat.png", "this edit has no references")


@pytest.mark.parametrize(
    ("prompt", "model", "words", "enough"),
    [
        ("A woman.", "minimax_h3_ref2va_pruned.safetensors", "references .*model was minimax", "references"),
        ("A woman.", "transformer_ref", "references .*model was transformer_ref", "references"),
        ("<Picture 1> dances as in <Video 1>.", "transformer", "references .*1>, <Video 1>", "references"),
        ("<Picture 1> waves.", "transformer", "keyframes or references .*<Picture 1>", "first_frame"),
    ],
)
def test_an_earlier_releases_film_tells_by_its_labels_or_its_model(pipe, saved, prompt, model, words, enough):
    film = saved({"prompt": prompt, "model": model})
    with pytest.raises(H3Error, match=f"made with {words}"):
        pipe.redo(film, 1, "Rain.", **QUIET)
    media = {"references": [PICTURE], "first_frame": PICTURE}
    assert len(pipe.redo(film, 1, "Rain.", **{enough: media[enough]}, **QUIET).settings["media"]) == 1


@pytest.mark.parametrize(
    "record",
    [
        {"model": "fl2va_ref2va_hybrid.safetensors"},
        {"model": "minimax_h3_ref2va.safetensors", "media": []},
        {"media": [1, {"role": []}], "refine": [], "edit": {"source": 3}},
    ],
)
def test_a_record_that_tells_of_no_media_refuses_nothing(pipe, saved, record):
    assert pipe.redo(saved(record), 1, "Rain.", **QUIET).settings["prompt"] == "Rain."


@pytest.mark.parametrize("option", [{"cut": True}, {"overlap": 5}, {"new_part_only": True}], ids=str)
def test_a_join_with_nothing_before_is_refused(pipe, saved, option):
    film = saved({})
    for call, arguments in (pipe.generate, ()), (pipe.edit, (film,)), (pipe.redo, (film, 1)):
        with pytest.raises(H3Error, match=f"{next(iter(option))} is for a clip that follows another"):
            call(*arguments, "Rain.", **option, **SMALL)


def test_other_options_that_could_do_nothing_are_refused(pipe, saved):
    for option, words in [
        ({"allow_untrained_length": "no"}, "must be True or False"),
        ({"previous": saved({}), "cut": True, "overlap": 5}, "A cut has no overlap"),
    ]:
        with pytest.raises(H3Error, match=words):
            pipe.generate("Rain.", **SMALL | option)


def test_a_shape_or_an_area_that_is_overruled_is_noted(pipe, saved):
    shape = {"aspect_ratio": "1:2", "megapixels": 0.002}
    unsized = SMALL | shape | {"width": 0, "height": 0}
    for clip, expected in [
        (pipe.generate("Rain.", **unsized), []),
        (pipe.generate("Rain.", first_frame=PICTURE, **unsized), ["aspect_ratio"]),
        (pipe.generate("Rain.", **SMALL | shape), list(shape)),
        (pipe.generate("Rain.", fit="pad", reference_size="max", **SMALL), ["fit", "reference_size"]),
        (pipe.extend(saved({}), "Rain.", cut=True, **unsized), list(shape)),
    ]:
        assert [
            name for name in (*shape, "fit", "reference_size") if told(clip.notes, f"{name} is not used")
        ] == expected
