"""A list's columns and cells, as people and spreadsheets write them."""

import difflib
import itertools
import json

import numpy as np
import pytest

from comfyui_h3 import H3Error, Trim
from comfyui_h3.h3.base.tables import column_name
from comfyui_h3.h3.request.cells import to_seeds
from comfyui_h3.h3.request.shot_list import (
    COLUMNS,
    FOR_ALL_ROWS,
    check_prompts,
    read_shot_list,
    refuse,
    typed_shot_list,
)
from support.interface import command_interface

NAMES = "风\u3000筝", "a\xa0b", "\U0001f469\u200d\U0001f680", "\U0001fae9", "console", "COM10"
STRUCTURED = "detailed_description: A kite.\n\noverall_soundscape: Wind.\n\nnon_diegetic_music: N/A"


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
    assert set(command_interface()["generate"]["flags"]) - {"--like"} < set(
        command_interface()["batch"]["flags"]
    )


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
        *(("output", name, "output", name) for name in NAMES),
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
        ("output", "shot_%02d.png", "short name"),
        *(
            ("output", name, "for a device")
            for name in ("NUL.mp4", "COM¹", "lpt³.mov", "CONIN$", "conout$", "con .a")
        ),
        ("output", "a\tb", "U+0009"),
        ("output", "a\u202eb", "U+202E"),
        ("output", "a.", "the dot"),
        ("output", "风" * 61, "Shorten it"),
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
    (row,) = typed_shot_list("# Day one\r\n\r\nFan #1 cheers.\r\n", notes.append, ["prompt"])
    assert (row.line, row.keywords) == (3, {"prompt": "Fan #1 cheers."})
    assert notes[1:] == ["Lines that start with # are skipped: 1."]


def test_rows_with_one_fault_are_named_together(tmp_path):
    rows, _ = read(tmp_path, "prompt,steps\nA,x\nB,x\nC,x\nD,1\nE,y\nF,x")
    with pytest.raises(H3Error, match=r"2 faults.*\na.csv, line 2 \(also 3 to 4, 7\): .*\na.csv, line 6: "):
        refuse((row, fault) for row in rows for fault in row.faults)


@pytest.mark.parametrize("is_typed", [False, True])
@pytest.mark.parametrize(
    ("text", "found"),
    [
        (STRUCTURED, {3: "belongs to the prompt above", 5: "belongs to the prompt above"}),
        ("A kite.\nOverall Soundscape\uff1aWind.", {2: "belongs to the prompt above"}),
        (
            "subject_definitions: <Subject 1> is a dog.\nsummary: [reference generation] It runs.\n"
            "retention_analysis: Its fur.\ndetailed_description:\n[Shot 1] It runs.\n"
            "[Shot 2] At 00:03.500, it sits.",
            dict.fromkeys([1, 2, 3, 4, 6], "only a part"),
        ),
        (
            "For the target video, at 0.00 seconds into the target video, <Picture 1> (from [Shot 1]) is fully "
            "referenced.\nA kite.",
            {1: "only a part"},
        ),
        (
            "positive: A kite.\nnegative: blur\n-----\npositive:A boat.",
            {1: "label", 2: "label", 3: "dividing", 4: "label"},
        ),
        (
            "Prompts\n# Mine\nA kite.\nNegative prompt: blur\nSteps: 20, Sampler: Euler",
            {4: "label", 5: "label"},
        ),
        ('A kite. --w 512 --d 1\n--prompt "A boat."', {1: "--w is another", 2: "--prompt is another"}),
        (
            "Negative space: a kite -- alone.\n[Shot 2] A boat.\nSummary: rain.\n"
            + STRUCTURED.replace("\n", " "),
            {},
        ),
        ("subject_definitions: <Subject 1> is a dog. detailed_description: It runs.", {}),
        ("detailed_description: [Shot 1] A baker lifts a tray.\n[Shot 2] The loaves cool.", {2: "only a part"}),
        ("Prompt 1:\nA cat.\nPrompt 2:\nA dog.", {1: "only a part", 3: "only a part"}),
    ],
)
def test_a_line_that_is_not_one_prompt_is_a_fault_in_a_file_and_when_typed(tmp_path, text, found, is_typed):
    rows = typed_shot_list(text, print, ["prompt"]) if is_typed else read(tmp_path, text, "a.txt")[0]
    said = {row.line: row.faults[0] for row in rows if row.faults}
    assert said.keys() == found.keys() and all(found[line] in said[line] for line in found)


def test_typed_text_may_be_whatever_a_text_file_may():
    for text in "prompt\tseed\nA kite.\t3", '{"prompt": "A kite.", "seed": 3}':
        (row,) = typed_shot_list(text, print, ["prompt", "seed"])
        assert row.keywords == {"prompt": "A kite.", "seed": 3}
    with pytest.raises(H3Error, match="The typed list has the ``` lines"):
        typed_shot_list("```\nA kite.\n```", print, ["prompt"])


def test_endless_rows_and_seeds_are_refused():
    with pytest.raises(H3Error, match="The list has over 100,000 rows"):
        read_shot_list(itertools.repeat("A kite."), print)
    for seeds in range(10**9), itertools.count():
        with pytest.raises(H3Error, match="1 to 100 seeds"):
            to_seeds("seeds", seeds)


def test_numpy_gives_one_seed_or_several():
    assert (to_seeds("seeds", np.array(3)), to_seeds("seeds", np.arange(2))) == ([3], [0, 1])


def test_a_misspelt_column_is_looked_up_once_for_all_its_rows(tmp_path, monkeypatch):
    asked, real = [], difflib.get_close_matches
    monkeypatch.setattr(difflib, "get_close_matches", lambda *given: asked.append(1) or real(*given))
    rows, _ = read(tmp_path, "prompt,heigth\n" + "A.,64\n" * 1000)
    with pytest.raises(H3Error, match=r"1 fault.*\na.csv, line 2 \(also 3 to 1001\): .* Write height"):
        check_prompts(rows)
    assert len(asked) <= 1


def test_a_report_of_very_many_faults_stays_short(tmp_path):
    rows, _ = read(tmp_path, "prompt,steps\n" + "".join(f"A.,x{number}\n" for number in range(1000)))
    with pytest.raises(H3Error, match=r"1000 faults.*\n(.*\n){100}The other 900 are on later rows.$"):
        check_prompts(rows)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"seconds": 1%s}' % ("0" * 400), "far smaller number"),
        ('{"output": "a\\ud800"}', "U+D800"),
        ('{"first_frame": "~a\\u0000://b"}', "not a path"),
    ],
    ids=["digits", "surrogate", "NUL"],
)
def test_json_values_that_python_chokes_on_are_faults(tmp_path, text, words):
    (row,), _ = read(tmp_path, text, "a.jsonl")
    assert [words in fault for fault in row.faults] == [True]
