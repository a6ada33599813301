"""Lists as people save them, and tables as spreadsheets open them."""

import csv
import io
import json

import pytest

from comfyui_h3.h3.base.records import read_records, write_table
from comfyui_h3.h3.base.reporting import H3Error

KNOWN = "prompt", "text", "seed", "first_frame", "reference"
KITE, BOAT = 'A kite, "red"; 风筝.', "[Shot 1] {braces} # 2"
QUOTED = '"A kite, ""red""; 风筝."'
OBJECTS = [{"prompt": KITE}, {"Prompt": BOAT}]
LINES = "\n".join(map(json.dumps, OBJECTS))


def read(folder, name, text):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_records(folder / name, "list", KNOWN, ["reference"])


def faults(records):
    return {record.line: str(record.content) for record in records if isinstance(record.content, H3Error)}


@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        ("a.txt", f"\n{KITE}\n\n{BOAT}\t\n", [2, 4]),
        ("a.txt", json.dumps([KITE, BOAT], indent=2), [2, 3]),
        ("a.txt", json.dumps(OBJECTS, indent=2), [2, 5]),
        ("a.json", json.dumps(OBJECTS), [1, 1]),
        ("a.csv", f"// Mine\n[\n{json.dumps(KITE)},\n  # The boat\n{json.dumps(BOAT)}\n]", [3, 5]),
        ("a.txt", f"# My prompts\n{LINES}", [2, 3]),
        ("a.jsonl", f"// My prompts\n{LINES}\n# The end", [2, 3]),
        ("a.txt", f"My shots\t\nPrompt\tSeed\n{QUOTED}\t\n\t\n{BOAT}\t\n", [3, 5]),
        ("a.txt", f"My shots\nprompt;seed\n{QUOTED};\n{BOAT};", [3, 4]),
        ("a.txt", f"Prompt, Seed\n{QUOTED}\n{BOAT}", [2, 3]),
        ("a.txt", f"Prompt\n{QUOTED}\n{BOAT}", [2, 3]),
        ("a.txt", f"prompt,mood\n{QUOTED}\n{BOAT}", [2, 3]),
        ("a.csv", f"prompt\n{KITE}\n{BOAT}", [2, 3]),
        ("a.csv.txt", f'"Best" shots\n;PROMPT\n0;{QUOTED}\n\n1;{BOAT}\n\x1a', [3, 5]),
        ("a.csv", f"sep=|\n\uff30rompt|seed\n{KITE}\n{BOAT}", [3, 4]),
    ],
)
def test_every_form_gives_the_same_prompts_with_their_lines(tmp_path, name, text, lines):
    records = read(tmp_path, name, text)
    assert [record.fields() for record in records] == [{"prompt": KITE}, {"prompt": BOAT}]
    assert [record.line for record in records] == lines


@pytest.mark.parametrize(
    "first", [BOAT, "{braces} first", "A neon sign, text, rain", "# 1 fan", '"OPEN", it says']
)
def test_prompts_that_look_a_little_like_json_or_a_header_stay_prompts(tmp_path, first):
    assert [record.content for record in read(tmp_path, "a.txt", f"{first}\ntext\n")] == [first, "text"]


@pytest.mark.parametrize("space", [" ", "\xa0"])
@pytest.mark.parametrize("place", range(5))
def test_a_prompt_that_names_a_column_is_no_header(tmp_path, place, space):
    prompts = ["A kite, red, high", "A boat, blue, slow", "A gull, white, loud", "A pier, old, wet"]
    prompts.insert(place, "Old terminal, prompt, blinking cursor".replace(" ", space))
    assert [record.content for record in read(tmp_path, "a.txt", "\n".join(prompts))] == prompts


def test_the_items_of_an_array_on_one_line_are_told_apart(tmp_path):
    assert read(tmp_path, "a.json", '["A", "B"]')[1].location == "a.json, line 1, item 2"


def test_columns_go_by_any_spelling_and_some_may_repeat(tmp_path):
    (record,) = read(tmp_path, "a.csv", "Reference,--first-frame,reference,Reference\na,b,,c")
    assert record.fields() == {"reference": ["a", "c"], "first_frame": "b"}


@pytest.mark.parametrize(
    ("name", "text", "found"),
    [
        (
            "a.jsonl",
            '{"prompt": "A"\n{"prompt": "B"}\n7\n{"a": 1, "A": 2}',
            {1: "not JSON", 3: "object", 4: "twice"},
        ),
        ("a.json", '[\n"A",\n"B"', {3: "not JSON"}),
        ("a.json", '["A"]\n["B"]', {2: "Extra data"}),
        ("a.json", '[\n"A",\n7,\n{"a": 1, "a": 2}]', {3: "object", 4: "twice"}),
        ("a.json", '{"prompts": [\n"A"]}', {1: "one object on each line", 2: "one object on each line"}),
        ("a.jsonl", '{"prompt": "A"},\n{"prompt": "B"}', {1: "not JSON"}),
        ("a.csv", "prompt,seed\nA,1\n\ufeffprompt,seed\nB,2", {3: "repeats the header"}),
        ("a.txt", "[{'prompt': 'A'}]", {1: "double quotes"}),
        ("a.txt", f"My prompts\n{LINES}", {2: "Put a #", 3: "Put a #"}),
        (
            "a.csv",
            'prompt,seed\nA,b,1\nB,2\nC,d,3\n"E,4\nF,5',
            {2: "3 cells", 4: "3 cells", 5: "do not pair up"},
        ),
    ],
)
def test_each_bad_row_has_its_own_fault(tmp_path, name, text, found):
    said = faults(read(tmp_path, name, text))
    assert said.keys() == found.keys() and all(found[line] in said[line] for line in found)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", "A kite.\t1\nA boat.\t2", "tabs between them"),
        ("a.txt", r"{\rtf1\ansi A kite.\par}", "is RTF"),
        ("a.csv", "<!DOCTYPE html>\n<html>", "is HTML"),
        ("a.csv", b"PK\x03\x04\x14\x00", "xlsx"),
        ("a.csv", "A kite.,1", "no header"),
        ("a.txt", "```\nA kite.\n```\n", "code block"),
        ("a.csv", "My shots\n```\nprompt\nA kite.\n```", "code block"),
        ("a.txt", "id,prompt\n1,A kite.", "line 1, could be a table's header or a prompt"),
        ("a.txt", "A kite.\nterminal,prompt,cursor\nA boat.", "line 2, could be"),
        ("a.txt", "A kite.\nText, seed\nA boat.", "line 2, could be"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_by_its_cause(tmp_path, name, content, words):
    with pytest.raises(H3Error, match=words):
        read(tmp_path, name, content)


def test_a_written_table_keeps_text_as_text(tmp_path):
    formulas = ["=1+1", "+1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\uff1d1"]
    write_table(tmp_path / "a.csv", [formulas, [KITE, "a;=1+1\nb", -3, 2**63]])
    data = (tmp_path / "a.csv").read_bytes()
    assert data.startswith(b"\xef\xbb\xbf")
    guarded, others = csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""))
    assert guarded == [f"'{text}" for text in formulas] and others == [KITE, "a;=1+1\nb", "-3", f"'{2**63}"]
