"""Datasets as other trainers describe them, and what those trainers and our own runs leave in their folders."""

import csv
import json

import numpy as np
import pytest

from comfyui_h3.h3.base.reporting import H3Error, no_notes, no_progress
from comfyui_h3.h3.pipeline.batch import ledger
from comfyui_h3.h3.training.checkpoint import file_identities
from comfyui_h3.h3.training.data.buckets import Limits, sort_into_buckets
from comfyui_h3.h3.training.data.clips import read_clips
from comfyui_h3.h3.training.data.prompts import read_dataset
from comfyui_h3.h3.training.run_folder import FinetuneFolder
from comfyui_h3.harness.media_files import footage, tone, write_sound, write_video
from comfyui_h3.harness.pictures import picture
from support.command import h3
from support.links import make_link
from support.training import finetune_arguments, write_rows

FACE = {"type": "image", "path": "face.png"}
ROW = {"video": "a.mp4", "prompt": "A."}


def touch(folder, *names, text=""):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def read(path, **keywords):
    """The names of each clip's files, and all that was noted."""
    notes = []
    clips = read_clips(path, note=notes.append, **keywords)
    return [[source.path.name for source in clip.sources] for clip in clips], "\n".join(notes)


def digest_of(clips):
    dataset = [(clip.row.prompt, clip.sources) for clip in clips]
    return file_identities({"dataset": dataset})["dataset"]["data"][:16]


def bucketed(path):
    return sort_into_buckets(read_clips(path), Limits(), "auto", no_notes, no_progress)


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    picture(64, 32).save(folder / "face.png")
    write_video(folder / "a.mp4", footage(5, 64, 32))
    write_video(folder / "dance.mp4", footage(10, 64, 32), sound=tone(1, hertz=(480, 480)))
    write_sound(folder / "voice.wav", tone(1, hertz=(960, 960)))
    return folder


def pitch(item):
    if item.sound is None:
        return None
    spectrum = np.abs(np.fft.rfft(item.sound.samples[0], 32_000))
    return int(round(spectrum.argmax(), -1))


@pytest.mark.parametrize(
    ("entry", "labels", "hertz"),
    [
        (FACE, "<Picture 1>", None),
        ({"type": "audio", "path": "voice.wav"}, "<Audio 1>", 960),
        ({"type": "video", "path": "dance.mp4"}, "<Audio 1> <Video 1>", 480),
        ({"type": "video", "path": "dance.mp4", "audio_path": "voice.wav"}, "<Audio 1> <Video 1>", 960),
        ({"type": "video", "path": "dance.mp4", "audio_path": None}, "<Video 1>", None),
        ({"type": "image", "image": "face.png", "video": None}, "<Picture 1>", None),
        ({"type": "audio", "audio": "dance.mp4"}, "<Audio 1>", 480),
        ({"type": "video", "video": "dance.mp4"}, "<Video 1>", None),
        ({"type": "video_audio", "video": "dance.mp4", "audio": "dance.mp4"}, "<Audio 1> <Video 1>", 480),
        ({"type": "video_audio", "video": "dance.mp4", "audio": "voice.wav"}, "<Audio 1> <Video 1>", 960),
    ],
)
def test_each_reference_keeps_its_place_and_has_the_sound_that_its_trainer_gives_it(
    media, entry, labels, hertz
):
    (clip,) = bucketed(write_rows(media / "rows.jsonl", ROW | {"references": [entry, FACE]}))
    shot = clip.shot()
    first, second = shot.conformed_references
    assert (" ".join(shot.labels[first]), pitch(first), second.name) == (labels, hertz, "face.png")
    assert ("its sound is left out" in " ".join(shot.notes)) == (labels == "<Video 1>")


def test_references_that_differ_only_in_their_sound_are_other_datasets(media):
    video = {"type": "video", "path": "dance.mp4"}
    rows = (
        ROW | {"references": [video | more]} for more in ({}, {"audio_path": None}, {"audio_path": "voice.wav"})
    )
    assert len({digest_of(read_clips(write_rows(media / "rows.jsonl", row))) for row in rows}) == 3


def test_a_diffsynth_folder_trains_the_reference_model_even_on_a_silent_clip(tiny, tmp_path):
    picture(64, 32).save(tmp_path / "0.png")
    write_video(tmp_path / "a.mp4", footage(5, 64, 32))
    row = ROW | {"input_audio": "a.mp4", "references": [{"type": "image", "image": "0.png"}], "frame_rate": 24}
    (tmp_path / "metadata.json").write_text(json.dumps([row], indent=2))
    result = h3(*finetune_arguments(tiny, tmp_path, tmp_path / "run"))
    assert result["losses"][0] > 0 and "These fields are not used: frame_rate." in result["notes"]
    (checked,) = h3(*finetune_arguments(tiny, tmp_path, tmp_path / "run", "--check"))["rows"]
    assert (checked["task"], checked["media"], checked["has_sound"]) == ("references", 1, False)


def test_references_may_be_one_object_a_tables_cell_or_empty(tmp_path):
    touch(tmp_path, "a.mp4", "face.png")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([[*ROW, "References"], [*ROW.values(), json.dumps([FACE])]])
    for path in tmp_path / "a.csv", write_rows(tmp_path / "a.jsonl", ROW | {"references": FACE}):
        assert [clip.row.task for clip in read_clips(path)] == ["references"]
    for empty in [], "[]", None:
        assert read(write_rows(tmp_path / "a.jsonl", ROW | {"references": empty})) == ([["a.mp4"]], "")


def test_reward_training_reads_references_and_leaves_a_rewards_own_field_of_that_name(tmp_path):
    path = touch(tmp_path, "face.png") / "a.jsonl"
    (row,) = read_dataset(write_rows(path, {"prompt": "A.", "references": [FACE]}))
    assert (row.task, row.fields) == ("references", {})
    for own in [], ["A kite."], "face.png", [{"type": "caption", "text": "A kite."}]:
        (row,) = read_dataset(write_rows(path, {"prompt": "A.", "references": own}))
        assert (row.task, row.fields) == ("text", {"references": own})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"references": ["face.png"]}, 'references holds "face.png". Write JSON such as'),
        ({"references": [FACE, {"type": "mask", "path": "face.png"}]}, "with the types image, video"),
        ({"references": [{"type": "image", "file": "face.png"}]}, "names no file"),
        ({"references": [FACE | {"audio_path": "voice.wav"}]}, '"audio_path" means nothing for the type image'),
        ({"references": [FACE | {"type": "video", "audio_path": "voice.wav"}]}, "face.png is no video"),
        ({"references": [FACE | {"path": "gone.png"}]}, "gone.png is not a file"),
        ({"references": [FACE], "images": ["face.png"]}, "their order is unknown"),
        ({"references": [{"type": "video", "video": "a.mp4"}] * 13}, "12 at most"),
        ({"control_path_0": "face.png"}, "control_path_0 does not say what the picture is for"),
        ({"input_image": "face.png", "first_frame": "face.png"}, "first_frame is given twice"),
        ({"video": "."}, "which is a folder"),
        ({"video": "https://example.invalid/a.mp4"}, "is a web address"),
        ({"start_time_seconds": "1,500"}, "decimals or thousands"),
    ],
)
def test_what_cannot_be_read_as_its_trainer_means_it_is_refused_by_name(media, fields, words):
    with pytest.raises(H3Error, match=f"line 1: .*{words}"):
        bucketed(write_rows(media / "rows.jsonl", ROW | fields))


def test_references_are_never_keyframes_and_stay_within_the_folder(tmp_path):
    inner = touch(tmp_path, "voice.wav", "inner/a.mp4", "inner/face.png") / "inner"
    with pytest.raises(H3Error, match="references, which are no keyframes"):
        read_clips(write_rows(inner / "a.jsonl", ROW | {"references": [FACE]}), "keyframes")
    outside = {"type": "video", "path": "a.mp4", "audio_path": "../voice.wav"}
    with pytest.raises(H3Error, match="not a relative path within"):
        read_clips(write_rows(inner / "a.jsonl", ROW | {"references": [outside]}), within=inner)


def test_a_sound_beside_a_listed_clip_is_used_as_in_musubi_tuner_and_otherwise_noted(tmp_path):
    path, musubi = (
        touch(tmp_path, "a.mp4", "A.WAV", "b.wav") / "a.jsonl",
        {"video_path": "a.mp4", "caption": "A."},
    )
    assert read(write_rows(path, musubi, musubi | {"audio_path": "b.wav"})) == (
        [["a.mp4", "A.WAV"], ["a.mp4", "b.wav"]],
        "",
    )
    files, said = read(write_rows(path, ROW))
    assert files == [["a.mp4"]] and "A.WAV" in said
    with pytest.raises(H3Error, match=r"A\.WAV or a\.mp3 could be its sound"):
        read(write_rows(touch(tmp_path, "a.mp3") / "a.jsonl", musubi))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["metadata.json", "Metadata.JSON", "metadata.json.txt"])
@pytest.mark.parametrize("text", [json.dumps([ROW], indent=1), json.dumps(ROW)])
def test_a_folders_metadata_json_lists_its_clips(tmp_path, name, encoding, text):
    (touch(tmp_path, "a.mp4", "b.png") / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read(tmp_path) == ([["a.mp4"]], f"The clips are those that {name} lists.")


@pytest.mark.parametrize(
    "content",
    [{"title": "Rex"}, [{"file": "a.mp4", "views": 3}], {"a.mp4": {"path": "a.mp4", "caption": "B."}}],
)
def test_a_metadata_json_that_is_no_list_is_noted(tmp_path, content):
    touch(touch(tmp_path, "a.mp4", "b.png"), "metadata.json", text=json.dumps(content))
    files, said = read(tmp_path, caption="A.")
    assert files == [["a.mp4"], ["b.png"]] and "not read" in said and "metadata.json" in said
    with pytest.raises(H3Error, match=r"no caption.* metadata\.json is not read"):
        read(tmp_path)


def test_a_broken_metadata_json_is_refused_unless_a_table_stands_for_the_folder(tmp_path):
    touch(touch(tmp_path, "a.mp4", "b.png"), "metadata.json", text=json.dumps([ROW])[:-1])
    with pytest.raises(H3Error, match=r"metadata\.json, line 1, item 2: this is not JSON"):
        read(tmp_path, caption="A.")
    files, said = read(touch(tmp_path, "metadata.csv", text="image,prompt\nb.png,B."))
    assert files == [["b.png"]] and "metadata.json is not read" in said


@pytest.mark.parametrize(
    ("helpers", "named"),
    [
        (["rex-masklabel.png", "rex-condlabel.png"], "rex-condlabel.png, rex-masklabel.png"),
        (["_controls/rex.depth.jpg"], "_controls/"),
        (["masks/rex.png", "control_1/rex_0.png"], "control_1/rex_0.png, masks/rex.png"),
        (["_latent_cache/rex.safetensors", "_t_e_cache/rex.safetensors"], "_latent_cache/, _t_e_cache/"),
        (["cache/minimax_h3/metadata/grouping_keys.json"], "cache/"),
        (["out/samples/1767225600000__000000250_0.mp4"], "out/samples/1767225600000__000000250_0.mp4"),
        (
            ["out/sample/rex_e000001_00_20260101120000_42.mp4"],
            "out/sample/rex_e000001_00_20260101120000_42.mp4",
        ),
        (["run/samples/0 - rex/2026-01-01_12-00-00-training-sample-0-0-0.jpg"], "training-sample-0-0-0.jpg"),
        ([f"shots/{ledger.FOLDER}/record.json", "shots/shots_001.mp4"], "shots/shots_001.mp4"),
        ([f"{ledger.FOLDER}/record.json", "shots_001_seeds.png"], "shots_001_seeds.png"),
        (["dataset.toml"], "dataset.toml"),
        (["captions.json"], "captions.json"),
        (["more.tar"], "more.tar"),
    ],
)
def test_a_trainers_helper_files_are_left_out_with_one_note(tmp_path, helpers, named):
    files, said = read(touch(tmp_path, "rex.png", *helpers), caption="Rex.")
    assert files == [["rex.png"]] and said.endswith(f"{named}.") and "\n" not in said


@pytest.mark.parametrize("left", [["checkpoint"], ["plot", "metrics"], ["encoded", "strip"]])
def test_our_own_run_is_left_out_with_or_without_its_checkpoint(tmp_path, left):
    run = FinetuneFolder(tmp_path / "run")
    touch(tmp_path, "rex.png", "run/samples/00250-1.mp4", *(getattr(run, name) for name in left))
    assert read(tmp_path, caption="Rex.") == ([["rex.png"]], "The folders of training runs are left out: run/.")


def test_the_users_own_clips_are_kept_in_folders_with_such_names(tmp_path):
    own = ["cache/a.png", "masks/rex.png", "masks/venice.png", "output/b.mp4", "rex.png", "samples/c.mp4"]
    own += ["shots/kept.mp4"]
    touch(tmp_path, *own, "masks/rex.txt", "shots/kept.txt", f"shots/{ledger.FOLDER}/record.json")
    assert read(tmp_path, caption="A.") == ([[name.split("/")[-1]] for name in own], "")
    assert read(touch(tmp_path, "shots/made.mp4") / "shots", caption="A.")[0] == [["kept.mp4"], ["made.mp4"]]


def test_many_caches_hide_no_misnamed_caption(tmp_path):
    caches = [f"a{number}_mmh3_te.safetensors" for number in range(30)]
    _, said = read(touch(tmp_path, "rex.png", "rexx.txt", *caches), caption="Rex.")
    warning, others = said.split("\n")
    assert warning.startswith("Warning") and warning.endswith("rexx.txt.") and others.endswith("and 25 more.")


def test_a_linked_folder_is_noted(tmp_path):
    touch(tmp_path, "data/rex.png", "elsewhere/a.png")
    make_link(tmp_path / "data" / "more", tmp_path / "elsewhere")
    files, said = read(tmp_path / "data", caption="Rex.")
    assert files == [["rex.png"]] and said.endswith("more/.")


def test_a_placeholder_and_a_trainers_settings_are_named(tmp_path):
    touch(touch(tmp_path, "rex.png"), "rex.txt", text="[trigger] runs.")
    assert "[trigger] is learned as it is written" in read(tmp_path)[1]
    with pytest.raises(H3Error, match="another trainer's settings"):
        read(touch(tmp_path, "dataset.toml") / "dataset.toml")


def test_a_lists_folder_is_scanned_once_however_many_rows_it_has(tmp_path, monkeypatch):
    scans, glob = [], type(tmp_path).glob
    monkeypatch.setattr(type(tmp_path), "glob", lambda path, pattern: scans.append(path) or glob(path, pattern))
    assert len(read_clips(write_rows(touch(tmp_path, "a.mp4") / "a.jsonl", *[ROW] * 20))) == 20
    assert scans == [tmp_path]


def test_datasets_keep_the_digests_that_their_runs_have_stored(tmp_path):
    for name in "B.mp4", "B.txt", "B.wav", "a.png", "more/c.mov", "face.png", "metadata.json":
        touch(tmp_path, name, text=name)
    keyframes = {"video": "B.mp4", "prompt": "A.", "input_audio": "B.mp4", "end_image": "a.png"}
    references = {"video": "B.mp4", "prompt": "A.", "images": ["a.png"], "videos": ["more/c.mov"]}
    found = [digest_of(read_clips(tmp_path, caption="A."))]
    for row in keyframes | {"start_time_seconds": "1,5"}, references:
        found.append(digest_of(read_clips(write_rows(tmp_path / "a.jsonl", row))))
    assert found == ["5fff1e0c6de896fe", "3d8a549ef9c23bac", "85daa1ebf5bf1ccd"]
