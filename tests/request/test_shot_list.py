"""A list's columns and cells, as people and spreadsheets write them."""

import json

import pytest

from comfyui_h3 import H3Error, Trim
from comfyui_h3.h3.base.records import column_name
from comfyui_h3.h3.request.shot_list import COLUMNS, FOR_ALL_ROWS, read_shot_list, refuse, typed_prompts
from support.interface import command_interface


def read(folder, text, name="a.csv"):
    (folder / name).write_bytes(text.encode())
    return read_shot_list(folder / name, (notes := []).append), notes


def cell(folder, column, text):
    (row,), _ = read(folder, f'prompt,{column}\nA.,"{text}"')
    return row


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return (
        f"{value.media.name} from {value.start}" if isinstance(value, Trim) else getattr(value, "name", value)
    )


def test_every_flag_is_a_column_or_is_for_the_whole_list():
    flags = {column_name(flag.partition(",")[0]) for flag in command_interface()["batch"]["flags"]}
    assert flags - {"h", "help", "json", "o", "start"} == {*COLUMNS, *FOR_ALL_ROWS} - {"loras", "cut"}
    assert set(command_interface()["generate"]["flags"]) < set(command_interface()["batch"]["flags"])


@pytest.mark.parametrize(
    ("column", "text", "keyword", "value"),
    [
        ("Frames", "124.0", "num_frames", 124),
        ("--seed", "'18446744073709551615", "seed", 2**64 - 1),
        ("种子", "\uff17", "seed", 7),
        ("seeds", "1, 5 8 - 10;5", "seeds", [1, 5, 8, 9, 10]),
        ("Seconds", "5,5", "seconds", 5.5),
        ("aspect ratio", "09:16:00", "aspect_ratio", "09:16"),
        ("solver", "Adams", "solver", "adams"),
        ("cut", "FALSE", "cut", False),
        ("Name", "风筝 1", "output", "风筝 1"),
        ("first-frame", '""media\\a b.png""', "first_frame", "a b.png"),
        (
            "reference 2",
            "a.png; b,c.jpeg; d.mp4 --start 1.5",
            "references",
            ["a.png", "b,c.jpeg", "d.mp4 from 1.5"],
        ),
        (
            "guide",
            "my pose.png -1\nb.mp4 17 --start 2",
            "guides",
            [["my pose.png", -1], ["b.mp4 from 2.0", 17]],
        ),
    ],
)
def test_a_cell_as_it_is_typed(tmp_path, column, text, keyword, value):
    row = cell(tmp_path, column, text)
    assert not row.faults and plain(row.keywords[keyword]) == value


@pytest.mark.parametrize(
    ("column", "text", "words"),
    [
        ("seed", "1.23457E+17", "a spreadsheet has rounded"),
        ("seed", "1,234", "call the column seeds"),
        ("seeds", "8-Jan", "makes a date"),
        ("seeds", "0-99999999999", "1 to 100 seeds"),
        ("seconds", "1,250", "decimals or thousands"),
        ("steps", "8.5", "whole number"),
        ("cut", "maybe", "yes or no"),
        ("cut", "x", "yes or no"),
        ("seeds", "8~11", "Write seeds as in"),
        ("output", "../a.mp4", "short name"),
        ("output", "NUL.mp4", "short name"),
        ("guide", "a.png", "then a frame"),
        ("start", "2", "after its file"),
        ("lora", "a", "Give --lora for the whole list"),
        ("widht", "64", "Write width"),
        ("image", "a.png", "Call it first_frame"),
        ("text", "B.", "given twice"),
    ],
)
def test_a_cell_that_cannot_be_trusted_is_a_fault(tmp_path, column, text, words):
    assert [words in fault for fault in cell(tmp_path, column, text).faults] == [True]


def test_json_and_a_table_give_the_same_row(tmp_path):
    table = "Prompt;num_frames;reference;reference;Notes\nA.;124;;m/a.mp4 --start 1,5;mine"
    given = {"prompt": "A.", "frames": 124, "references": ["m/a.mp4 --start 1.5"], "notes": 1, "seed": None}
    for text, name in (table, "a.csv"), (json.dumps(given), "a.jsonl"):
        (row,), notes = read(tmp_path, text, name)
        (reference,) = row.keywords.pop("references")
        assert (reference.media, reference.start) == (tmp_path / "m" / "a.mp4", 1.5)
        assert row.keywords == {"prompt": "A.", "num_frames": 124}
        assert notes == ["These columns are not used: notes."]


def test_a_row_overrides_the_flags_and_adds_to_their_references():
    (row,) = read_shot_list([{"seconds": 5, "aspect_ratio": "1:1", "seed": 3, "reference": 2}], print)
    shared = {"prompt": "A.", "num_frames": 124, "width": 64, "seeds": [1, 2], "references": [1]}
    assert row.over(shared) == row.keywords | {"prompt": "A.", "references": [1, 2], "guides": []}


def test_a_row_of_totals_is_no_shot(tmp_path):
    rows, _ = read(tmp_path, "prompt,seconds\nA total eclipse.,5.5E+00\nTotal,5.5")
    assert [["row of totals" in fault for fault in row.faults] for row in rows] == [[], [True]]


def test_comments_in_a_text_file_are_skipped_with_a_note(tmp_path):
    rows, notes = read(tmp_path, "# Day one\n#draft\n#1 fan cheers.\nA boat.", "a.txt")
    assert [row.keywords["prompt"] for row in rows] == ["A boat."]
    assert notes == ["Lines that start with # are skipped: 1 to 3."]
    assert typed_prompts("# Day one\r\n\r\nFan #1 cheers.\r\n", notes.append) == ["Fan #1 cheers."]
    assert notes[1:] == ["Lines that start with # are skipped: 1."]


def test_rows_with_one_fault_are_named_together(tmp_path):
    rows, _ = read(tmp_path, "prompt,steps\nA,x\nB,x\nC,x\nD,1\nE,y\nF,x")
    with pytest.raises(H3Error, match=r"2 faults.*\na.csv, line 2 \(also 3 to 4, 7\): .*\na.csv, line 6: "):
        refuse((row, fault) for row in rows for fault in row.faults)
