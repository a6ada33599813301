import codecs
import tracemalloc
from contextlib import suppress
from unittest.mock import patch

import pytest

from comfyui_h3.h3.base.reporting import Reporter
from comfyui_h3.h3.cli.parser import build_parser
from comfyui_h3.h3.pipeline import reading
from comfyui_h3.h3.pipeline.components import Components
from comfyui_h3.harness.media_files import counting, write_video
from comfyui_h3.harness.pictures import claimed_png, picture, saved
from support.command import refusal
from support.compare import told
from support.input_rows import InputRows

COMMAND = "generate", "--model", ".", "-o", "out.mp4"  # an empty folder, since requests are read first


def read(*flags):
    """The prompt, the shot and the notes of a command, which stops where it would open the model."""
    with (
        patch.object(reading, "review_request", wraps=reading.review_request) as review,
        patch.object(Components, "dit", side_effect=InterruptedError),
        suppress(InterruptedError),
    ):
        options = build_parser().parse_args([*COMMAND, *map(str, flags)])
        options.run(options, reporter := Reporter())
    return *review.call_args.args, reporter.notes


class TestOnTheCommandLine(InputRows):
    @pytest.fixture
    def folder(self, tmp_path):
        (tmp_path / "mes vidéos 素材").mkdir()
        return tmp_path / "mes vidéos 素材"

    @pytest.fixture
    def bring(self):
        def run(references=(), guides=(), **settings):
            flags = ["--allow-untrained-length"]
            for name, value in ({"prompt": "A fox.", "width": 64, "height": 32} | settings).items():
                flags += ["--" + name.replace("_", "-"), value]
            for given in references:
                path, start = given if isinstance(given, tuple) else (given, 0)
                flags += ["--reference", path, "--start", start]
            for guide in guides:
                flags += ["--guide", *guide]
            return read(*flags)[1:]

        return run


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("flag", ["--first-frame", "--reference"])
@pytest.mark.parametrize("side", [12_500, 60_000])
def test_a_huge_picture_is_refused_from_its_header(tmp_path, flag, side):
    path = claimed_png(tmp_path / "a.png", side, side)
    assert "150 megapixels" in refusal(*COMMAND, "--prompt", "", flag, path)


def test_too_many_references_are_refused_before_any_is_opened():
    assert "13 references" in refusal(*COMMAND, "--prompt", "", *["--reference", "missing.mp4"] * 13)


def test_a_huge_prompt_file_is_refused_unread(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(100_000_000)
    read("--prompt", "")  # the imports
    tracemalloc.start()
    message = refusal(*COMMAND, "--prompt-file", "a.txt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "100,000 characters" in message and peak < 5_000_000


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_a_prompt_file_equals_the_clean_text(tmp_path, mark, encoding, newline):
    text = "Un renard 🦊 à l'aube.\n\n<d>[Chinese] 你好。</d>"
    (tmp_path / "a.txt").write_bytes(mark + (text + "\n").replace("\n", newline).encode(encoding))
    assert read("--prompt-file", "a.txt")[0] == text


@pytest.mark.parametrize("encoding", ["gbk", "utf-16-le"])
def test_a_prompt_file_in_an_encoding_that_cannot_be_told_is_refused(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("一只狐狸. A fox.".encode(encoding))
    assert "Save it as UTF-8" in refusal(*COMMAND, "--prompt-file", "a.txt")


def test_an_empty_prompt_file_gets_a_note(tmp_path):
    (tmp_path / "a.txt").touch()
    assert read("--prompt-file", "a.txt")[2][-1].startswith("The prompt is empty, so")


def test_an_rtf_prompt_file_gets_a_warning_that_names_rtf(tmp_path):
    (tmp_path / "a.txt").write_text(r"{\rtf1\ansi\ansicpg1252 \f0\fs24 A kite.}")
    assert ["the prompt is RTF" in note for note in read("--prompt-file", "a.txt")[2]] == [True]


def test_a_start_time_belongs_to_the_flag_before_it(tmp_path):
    write_video(tmp_path / "a.mp4", counting(72))
    flags = "--reference", "a.mp4", "--guide", "a.mp4", -22, "--start", 1, "--reference", "a.mp4", "--start", 2
    _, shot, notes = read("--prompt", "", *flags)
    assert [(item.frame, item.visual.frames) for item in shot.media] == [(102, 22), (None, 72), (None, 24)]
    assert told(notes, "Guide a.mp4", "from 1.00 to 1.92 s")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--start", 1, "--reference", "a.png"], "must follow"),
        (["--reference", "a.png", "--start", 0, "--start", 2], "must follow"),
        (["--reference", "a.png", "--start", 1], "is a picture"),
        (["--guide", "a.png", "last"], "frame number"),
        (["--guide", "a.png", 124], "0 to 123"),
        (["--guide", "a.png", -125], "0 to 123"),
        (["--reference", "b.png"], "cannot read"),
        (["--reference", "a.png", "-o", "a.png"], "overwrite"),
    ],
)
def test_misused_flags_are_refused(tmp_path, flags, words):
    saved(picture(64, 32), tmp_path / "a.png")
    assert words in refusal(*COMMAND, "--prompt", "", *flags)


@pytest.mark.parametrize(
    ("size", "picture_size", "video_size"),
    [("match", (608, 416), "608×416"), ("max", (896, 608), "1152×768"), ("official", (3072, 2048), "1152×768")],
)
def test_the_size_choice(tmp_path, size, picture_size, video_size):
    references = saved(picture(900, 600), tmp_path / "a.png"), write_video(tmp_path / "a.mp4", counting(5))
    flags = [part for path in references for part in ("--reference", path)]
    _, shot, _ = read("--prompt", "", "--width", 640, "--height", 384, "--reference-size", size, *flags)
    assert (shot.media[0].visual.image.size, str(shot.media[1].visual.canvas)) == (picture_size, video_size)
