"""Datasets as people save them, and their mistakes."""

import json

import pytest

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.training.data.prompts import read_dataset
from support.command import refusal
from support.training import ROWS, train_arguments, write_media, write_rows

PROMPTS = ["A café, “late”.", "风筝 🪁\u2028again", "[Shot 1] {braces}"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_media(tmp_path_factory.mktemp("数据 é"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", ["a.txt", "a.JSONL", "a.jsonl.txt"])
def test_every_way_of_saving_gives_the_same_prompts(tmp_path, name, newline, encoding):
    keyed = zip(("prompt", "Text", "caption"), PROMPTS, strict=True)
    lines = PROMPTS if name == "a.txt" else [json.dumps({k: v}, ensure_ascii=False) for k, v in keyed]
    (tmp_path / name).write_bytes(newline.join(["", lines[0], "  ", f"{lines[1]} ", lines[2]]).encode(encoding))
    rows = read_dataset(tmp_path / name)
    assert [(row.location, row.prompt) for row in rows] == [
        (f"{name}, line {number}", prompt) for number, prompt in zip((2, 4, 5), PROMPTS, strict=True)
    ]


def test_a_comment_is_no_prompt(tmp_path):
    (tmp_path / "a.txt").write_text("# Kites\nA kite.")
    (row,) = read_dataset(tmp_path / "a.txt", note=(notes := []).append)
    assert row.prompt == "A kite."
    assert notes == ["Lines that start with # are skipped: 1."]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '[\n  {"prompt": "A, b.", "id": "1"},\n  {"prompt": "C."}\n]'),
        ("a.txt", '# Mine\n{"prompt": "A, b.", "id": "1"}\n{"prompt": "C."}'),
        ("a.txt", 'prompt\tid\n"A, b."\t1\nC.\t'),
        ("a.csv", "Caption;ID\nA, b.;1\nC.;"),
    ],
)
def test_arrays_and_tables_are_datasets_too(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    rows = read_dataset(tmp_path / name)
    assert [(row.prompt, row.fields) for row in rows] == [("A, b.", {"id": "1"}), ("C.", {})]


def test_a_line_that_starts_with_a_hash_is_a_comment_as_in_a_batch(tmp_path):
    (tmp_path / "a.txt").write_text("# Kites\nA kite, #1.\n  #A boat.\n")
    notes = []
    assert [row.prompt for row in read_dataset(tmp_path / "a.txt", note=notes.append)] == ["A kite, #1."]
    assert notes == ["Lines that start with # are skipped: 1, 3."]


def test_unmarked_utf_16_is_never_read_the_wrong_way_round(tmp_path):
    (tmp_path / "a.txt").write_bytes("一只猫\n".encode("utf-16-le"))
    with pytest.raises(H3Error, match=r"line 1: .* Save it as UTF-8"):
        read_dataset(tmp_path / "a.txt")


def test_what_is_nested_in_a_rewards_field_keeps_its_spelling(tmp_path):
    (row,) = read_dataset(write_rows(tmp_path / "a.jsonl", {"Prompt": "A.", "Gts": {"Cat": 1, "cat": 2}}))
    assert row.fields == {"gts": {"Cat": 1, "cat": 2}}


def test_media_are_found_from_the_file_in_each_spelling(folder):
    first, last = folder / "media" / "first.png", folder / "media" / "last.png"
    spellings = [
        ({"images": []}, []),
        ({"image": "media\\first.png"}, [("first_frame", first, 0)]),
        ({"last_frame": str(last), "videos": None}, [("last_frame", last, 0)]),
        (
            {"images": ["./media/first.png", "media/last.png"]},
            [("first_frame", first, 0), ("last_frame", last, 0)],
        ),
    ]
    path = write_rows(folder / "keyframes.jsonl", *({"prompt": "A.", "id": 7} | row for row, _ in spellings))
    assert [(list(row.media), row.fields) for row in read_dataset(path)] == [
        (m, {"id": 7}) for _, m in spellings
    ]


def test_images_are_references_beside_other_references_or_when_asked(folder):
    size = {"width": 64, "height": 32, "frames": 5}
    pictures, full = read_dataset(write_rows(folder / "mixed.jsonl", ROWS["keyframes"], ROWS["references"]))
    assert len(pictures.shot(size).references) == 2
    assert float(full.shot(size).references[1].media.time_range.start) == 0.1
    path = write_rows(folder / "pictures.jsonl", ROWS["keyframes"])
    assert [item.frame for item in read_dataset(path)[0].shot(size).media] == [0, 4]
    assert read_dataset(path, "references")[0].task == "references"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"prompt": "A", }', "not JSON"),
        ('["A"]', "not a JSON object"),
        ('{"promt": "A"}', "the row has promt"),
        ('{"prompt": 5}', "no text"),
        ('{"prompt": "A", "prompt": "B"}', "twice"),
        ('{"prompt": "\\ud800"}', "not valid Unicode"),
        ('{"prompt": "A", "images": ["gone.png"]}', "gone.png is not a file"),
        ('{"prompt": "A", "images": [3]}', "Give a path"),
        ('{"prompt": "A", "videos": [{"path": "media/clip.mp4", "start": 1}]}', "Give a path"),
        ('{"prompt": "A", "videos": [{"path": "media/clip.mp4", "start_time_seconds": -1}]}', "out of range"),
        ('{"prompt": "A", "images": ["bad.jsonl"]}', "not a picture, video or sound"),
        ('{"prompt": "A", "audios": ["media/tone.wav"]}', "no sound as a reference without"),
        ('{"prompt": "<Picture 2>", "images": ["media/first.png"]}', "has only <Picture 1>"),
        ('{"prompt": "A"}', "no references, in a dataset of references"),
        (json.dumps({"prompt": "A", "images": ["media/first.png"] * 10}), "9 at most"),
    ],
)
def test_a_bad_row_is_refused_by_its_line_before_the_model_is_opened(folder, tmp_path, line, words):
    (path := folder / "bad.jsonl").write_text(f"{json.dumps(ROWS['references'])}\n\n{line}\n")
    message = refusal(*train_arguments(tmp_path / "no model", path, tmp_path / "out"))
    assert message.startswith("h3: bad.jsonl, line 3: ") and words in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", "A.\r\nCafé.".encode("cp1252"), "line 2: its encoding"),
        ("a.txt", b"A.\n\noverall_soundscape: Wind.", "line 3: overall_soundscape belongs to the prompt above"),
        ("a.txt", b"\xef\xbb\xbf\r\n", "is empty"),
        ("a.yaml", b"prompt: A.", "must be a .jsonl"),
        ("a.txt", rb"{\rtf1\ansi A kite.}", "is RTF"),
    ],
)
def test_a_file_that_cannot_be_read_rightly_is_refused(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(H3Error, match=words):
        read_dataset(tmp_path / name)


def test_media_can_be_confined_to_a_folder(folder):
    (inner := folder / "inner").mkdir()
    for name in "../media/first.png", "..\\media\\first.png", str(folder / "media" / "first.png"):
        path = write_rows(inner / "a.jsonl", {"prompt": "A.", "image": name})
        assert read_dataset(path)[0].task == "keyframes"
        with pytest.raises(H3Error, match=r"line 1: .* not a relative path within"):
            read_dataset(path, within=inner)
