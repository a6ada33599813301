"""Lists as people save them, and tables as spreadsheets open them."""

import csv
import io
import json

import pytest

from comfyui_h3.h3.base import records as reader
from comfyui_h3.h3.base import tables
from comfyui_h3.h3.base.records import read_records, spans, write_table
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
        ("a.txt", f"prompt,mood\n{QUOTED},\n{BOAT},", [2, 3]),
        ("a.csv", f"Prompt\n,prompt\n0,{QUOTED}\n1,{BOAT}", [3, 4]),
        ("a.txt", f"\tprompt\n0\t{QUOTED}\n1\t{BOAT}", [2, 3]),
        ("a.csv", "\n" * 25 + f"prompt\n{KITE}\n{BOAT}", [27, 28]),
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


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(
    "line",
    ["text", "\ttext", "text,seed", "Text, seed", "A sign\ttext\train", "prompt,blinking cursor", "seed,soil"],
)
def test_no_line_of_a_prompt_file_is_taken_for_a_header(tmp_path, line, place):
    lines = ["A kite.", "A boat, blue, slow", "A gull."]
    lines.insert(place, line)
    try:
        assert [each.content for each in read(tmp_path, "a.txt", "\n".join(lines))] == list(
            map(str.strip, lines)
        )
    except H3Error as error:
        assert f"line {place + 1}, could be a table's header or a prompt" in str(error)


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("prompt\nA kite.\nA sign, text, seed, rain\nA, b", ["A kite.", "A sign, text, seed, rain", "A, b"]),
        ("id,prompt,mode,kind\n1,A kite.,reference,text\n2,A boat.,,", ["A kite.", "A boat."]),
    ],
)
def test_a_row_with_more_known_words_than_the_header_is_still_a_row(tmp_path, text, prompts):
    assert [record.fields()["prompt"] for record in read(tmp_path, "a.csv", text)] == prompts


def test_a_title_is_passed_over_with_a_note(tmp_path):
    (tmp_path / "a.txt").write_text("My shots\nprompt,seed\nA kite.,1")
    assert len(read_records(tmp_path / "a.txt", "list", KNOWN, note=(notes := []).append)) == 1
    assert notes == ["Line 2 of a.txt is its header, so what stands above it is not read."]


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [
        ("a.txt", "", "A.\n\n", ""),
        ("a.csv", "prompt,seed\n", "A.,1\n,\n", ""),
        ("a.jsonl", "", '{"prompt": "A."}\n', ""),
        ("a.json", "[", '{"prompt": "A."}', "]"),
    ],
)
def test_reading_stops_at_the_limit_on_rows(tmp_path, monkeypatch, name, start, row, end):
    def read_rows(count):
        return read(tmp_path, name, start + ("," if end else "").join([row] * count) + end)

    def count(owner, function):
        real = getattr(owner, function)
        monkeypatch.setattr(owner, function, lambda *given, **named: parsed.append(1) or real(*given, **named))

    monkeypatch.setattr(reader, "MAX_ROWS", 50)
    assert len(read_rows(50)) == 50
    parsed = []
    count(json, "loads")
    count(tables, "_by_column")
    with pytest.raises(H3Error, match=rf"{name} has over 50 rows\. Split it"):
        read_rows(500)
    assert len(parsed) <= 51


def test_a_million_rows_are_refused(tmp_path):
    with pytest.raises(H3Error, match="over 100,000 rows"):
        read(tmp_path, "a.txt", b"A.\n" * 10**6)


def test_naming_lines_takes_a_few_comparisons_for_each():
    class Line(int):
        __hash__ = int.__hash__

        def __eq__(self, other):
            compared.append(1)
            return int(self) == other

    compared = []
    assert spans(list(map(Line, range(1, 1001)))) == "1 to 1000"
    assert len(compared) < 5000
    assert spans(range(0, 2000, 2)).endswith("36, 38 and 980 more")


@pytest.mark.parametrize(
    ("cell", "remedy"),
    [("a" * 144_000, "Shorten it"), ('"A kite\n' + "A boat,1\n" * 16_000, "Close its quote")],
    ids=["long", "open"],
)
def test_a_huge_cell_is_refused_by_its_cause_and_the_csv_module_keeps_its_limit(tmp_path, cell, remedy):
    limit = csv.field_size_limit()
    said = faults(read(tmp_path, "a.csv", f"prompt,seed\nA.,1\n{cell},2"))
    assert said[3].startswith(f"it has a cell of over {limit:,} characters. {remedy}")
    assert csv.field_size_limit() == limit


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
        ("a.csv", "prompt\nA kite.\0", "line 2: .* a NUL"),
        ("a.txt", "```\nA kite.\n```\n", "code block"),
        ("a.csv", "My shots\n```\nprompt\nA kite.\n```", "code block"),
        ("a.txt", "id,prompt\n1,A kite.", "line 1, could be a table's header or a prompt"),
        ("a.txt", "A kite.\nterminal,prompt,cursor\nA boat.", "line 2, could be"),
        ("a.txt", "id, prompt, notes\na, A kite., mine", "line 1, could be"),
        ("a.txt", "Shot number, text, my notes\n1, A kite., mine", "line 1, could be"),
        ("a.txt", "My shots\nPrompt\nA kite.", "line 2, could be"),
        ("a.csv", "A kite.\nOld terminal, prompt, blinking cursor\nA boat, blue", "its header or a row"),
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
