"""Datasets of clips, as people and the other trainers save them, and the buckets that the clips fall into."""

import json
import unicodedata

import pytest

from comfyui_h3.h3.base.reporting import H3Error, no_progress
from comfyui_h3.h3.training.data.buckets import Limits, sort_into_buckets
from comfyui_h3.h3.training.data.clips import read_clips
from comfyui_h3.harness.media_files import footage, tone, write_sound, write_video
from comfyui_h3.harness.pictures import picture

KITE, BOAT = 'A kite, "red"; 风筝.\nIt climbs.', "=1+1 boats"
QUOTED = '"A kite, ""red""; 风筝.\nIt climbs."'
LISTS = {
    "DiffSynth.csv": f"video,prompt\nclips/a.mp4,{QUOTED}\nb.png,{BOAT}\n",
    "Excel.CSV": f"sep=;\nMy clips;;\n;;\nFile Name; Text ;\nclips\\a.mp4;{QUOTED};\n;;\nb.png;{BOAT};\n",
    "titled.tsv": f"video\n\nCaption\tvideo\n{QUOTED}\tclips/a.mp4\n{BOAT}\tb.png",
    "musubi.jsonl.txt": "\n\n".join(
        map(
            json.dumps,
            [{"video_path": "clips/a.mp4", "caption": KITE}, {"image_path": "b.png", "caption": BOAT}],
        )
    ),
}


def touch(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def read(path, **keywords):
    return [(clip.clip.path.name, clip.row.prompt) for clip in read_clips(path, **keywords)]


@pytest.mark.parametrize("name", LISTS)
@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_every_way_of_saving_a_list_gives_the_same_clips(tmp_path, name, newline, encoding):
    touch(tmp_path, {"clips/a.mp4": "", "b.png": ""})
    (tmp_path / name).write_bytes(LISTS[name].replace("\n", newline).encode(encoding))
    assert read(tmp_path / name) == [("a.mp4", KITE), ("b.png", BOAT)]


def test_a_folder_pairs_each_clip_with_its_caption_and_says_what_it_leaves_out(tmp_path):
    files = {"A.MP4": "", "a.TXT": f"\ufeff{KITE}\r\n", "b.v2.png": "", "b.v2.txt.txt": BOAT, "lost.txt": "?"}
    files |= {"more/é.mov": "", unicodedata.normalize("NFD", "more/é.mov.txt"): "Rain.", "more/é.wav": ""}
    files |= {"z.jpg": "", "._A.MP4": "", "Thumbs.db": "", "run/checkpoint.h3train": "", "run/loss.png": ""}
    notes = []
    clips = read(touch(tmp_path, files), caption="A zib.", note=notes.append)
    assert clips == [("A.MP4", KITE), ("b.v2.png", BOAT), ("é.mov", "Rain."), ("z.jpg", "A zib.")]
    assert [note.split()[-1] for note in notes] == ["lost.txt.", "run/."]
    assert [bool(clip.sound) for clip in read_clips(tmp_path, caption="A.")] == [False, False, True, False]
    with pytest.raises(H3Error, match=r"z\.jpg: it has no caption. Write one in z\.txt"):
        read(tmp_path)
    assert read(touch(tmp_path, {"Metadata.csv": "image,text\nz.jpg,Listed."})) == [("z.jpg", "Listed.")]


@pytest.mark.parametrize(("stored", "listed"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_a_list_finds_a_name_whose_accents_macos_wrote(tmp_path, stored, listed):
    table = unicodedata.normalize(listed, "video,prompt\né.mp4,A.")
    (clip,) = read_clips(
        touch(tmp_path, {unicodedata.normalize(stored, "é.mp4"): "It.", "metadata.csv": table})
    )
    assert clip.clip.path.read_text() == "It."


def test_other_trainers_columns_give_sound_keyframes_and_a_start(tmp_path):
    table = "video;prompt;input_audio;end_image;start_time_seconds\na.mp4;A.;a.wav;b.png;1,5"
    (clip,) = read_clips(touch(tmp_path, {"a.mp4": "", "a.wav": "", "b.png": "", "metadata.csv": table}))
    assert [(kind, path.name, start) for kind, path, start in clip.sources] == [
        ("clip", "a.mp4", 1.5),
        ("sound", "a.wav", 0),
        ("last_frame", "b.png", 0),
    ]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", b"video,prompt\na.mp4,A kite, red", "line 2: it has 3 cells for 2 columns. Put quotes"),
        ("a.csv", b"video,prompt,\na.mp4,A kite, red", "line 2: 'red' is in a column without a name"),
        ("a.csv", b'video,prompt\n\na.mp4,"A kite\na.mp4,Rain.', "line 3: its quotes do not pair up"),
        ("a.csv", b"a.mp4,A kite.", "has no header"),
        ("a.csv", b"video,prompt,Prompt\na.mp4,A,B", "'prompt' is given twice"),
        ("a.csv", b"video,prompt\na.mp4,Caf\xe9", "line 2: its encoding cannot be told"),
        ("a.csv", b"video,prompt\nb.mp4,A.", "line 2: clip names 'b.mp4'"),
        ("a.csv", b"video,prompt\na.mp4,", "line 2: it has no caption"),
        ("a.csv", b"video,prompt", "has no clips"),
        ("a.jsonl", b'{"prompt": "A."}', "line 1: it names no clip"),
        ("a.txt", b"A kite.", "use h3 train"),
    ],
)
def test_a_bad_list_is_refused_by_its_cause(tmp_path, name, content, words):
    (touch(tmp_path, {"a.mp4": ""}) / name).write_bytes(content)
    with pytest.raises(H3Error, match=words):
        read(tmp_path / name)


def test_each_clip_gets_the_nearest_shape_and_length_and_is_never_enlarged(tmp_path):
    write_video(tmp_path / "long.mp4", footage(45, 256, 128))
    write_sound(tmp_path / "long.wav", tone(1))
    write_video(tmp_path / "short.mp4", footage(30, 64, 128))
    write_sound(tmp_path / "short.wav", 0 * tone(1))
    picture(60, 34).save(tmp_path / "small.png")
    clips, notes = read_clips(tmp_path, caption="A."), []

    def buckets(task="auto", **limits):
        return sort_into_buckets(clips, Limits(frames=39, **limits), task, notes.append, no_progress)

    def sizes(items):
        return [(str(item.shape.canvas), item.shape.frames) for item in items]

    long, short, still = items = buckets("first-and-last", megapixels=0.008)
    assert sizes(items) == [("128×64", 39), ("64×128", 22), ("64×32", 5)]
    assert long.sound().shape == (2, 65 * 800) and short.sound() is None and still.sound() is None
    frames = list(short.visual().read())
    assert [item.visual.image for item in short.shot().media] == [
        frames[0],
        frames[21],
    ] and not still.shot().media
    said = " ".join(notes)
    assert "long.mp4: cut to the part from 0.00 to 1.62 s" in said and "first 22 of 30 frames" in said
    assert "Silent clips: 1." in said
    assert sizes(buckets(width=96, height=32)) == [("96×32", 39), ("96×32", 22), ("96×32", 5)]
