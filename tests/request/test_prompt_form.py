"""Structured prompts outside the canvas, and the notes on a prompt that is not in H3's form."""

import pytest

from comfyui_h3 import H3Error, H3Pipeline
from comfyui_h3.h3.cli import main
from comfyui_h3.h3.request.prompt_form import bare_prompt_notes, speech_notes
from comfyui_h3.h3.weights.demo import DEMO_MODEL
from comfyui_h3.harness.pictures import picture
from support.command import h3, refusal
from support.compare import told

STILL = {"width": 32, "height": 32, "num_frames": 5, "steps": 1, "callback": lambda event: None}
WRITTEN = """\
How the reference pictures align with the target video — <Picture 1> (from [Shot 1]) aligns with the \
5.88-second mark of the target video.

integrated_multimodal_description: [Shot 1] 风筝 climbs.

overall_soundscape: Wind.

non_diegetic_music: N/A"""


@pytest.mark.parametrize(
    ("prompt", "tagged"),
    [
        ('A baker says, "Just in time."', "[English] Just in time."),
        ("She whispers to him: \u201cRun!\u201d", "[English] Run!"),
        ('"Just in time," the baker says.', "[English] Just in time"),
        ("她笑着说\uff1a\u201c你好\uff01\u201d", "[Chinese] 你好\uff01"),
        ('(S1) says <d>[English] Hi.</d> He replies "Go."', "[English] Go."),
    ],
)
def test_quoted_speech_is_shown_in_its_tags(prompt, tagged):
    (note,) = speech_notes(prompt)
    assert note.endswith(f"(S1) says <d>{tagged}</d>")


@pytest.mark.parametrize(
    "prompt",
    [
        'A sign that says "OPEN".',
        'A sign reads "OPEN". A baker says nothing.',
        '(S1) says <d>[English] She says "no" to me.</d> under a sign that reads "OPEN".',
        'A so-called "kite" climbs, and a girl sings.',
    ],
)
def test_writing_and_tagged_speech_get_no_note(prompt):
    assert speech_notes(prompt) == []


def test_only_a_line_without_sections_is_bare():
    assert told(bare_prompt_notes("A kite.\n"), "integrated_multimodal_description: [Shot 1]")
    assert not any(map(bare_prompt_notes, ["", WRITTEN, WRITTEN.replace("\n", " "), "A kite.\nWind."]))


def test_a_render_has_both_notes_unless_the_model_is_the_demo(tiny):
    notes = H3Pipeline.from_pretrained(tiny).generate('A boy says "Hi."', **STILL).notes
    assert told(notes, "one bare line") and told(notes, "<d>[English] Hi.</d>")
    assert not told(H3Pipeline.from_pretrained(DEMO_MODEL).generate("A red ball.", **STILL).notes, "bare")


def test_the_command_and_python_write_the_same_prompt(tiny, tmp_path, capsysbinary):
    picture(32, 32).save(last := tmp_path / "last.png")
    command = ["prompt", "风筝 climbs.", "--soundscape=Wind.", f"--last-frame={last}", "--seconds=5.5"]
    assert main(command) == 0
    assert capsysbinary.readouterr().out.decode() == f"{WRITTEN}\n"
    pipe = H3Pipeline.from_pretrained(tiny)
    assert pipe.prompt("风筝 climbs.", soundscape="Wind.", last_frame=last, seconds=5.5) == WRITTEN
    for _ in range(2):  # its own file may be replaced
        assert h3(*command, "-o", tmp_path / "kite.txt")["prompt"] == WRITTEN
    assert (tmp_path / "kite.txt").read_text(encoding="utf-8") == f"{WRITTEN}\n"


def test_a_prompt_that_cannot_work_is_refused_and_no_other_text_is_replaced(tiny, tmp_path):
    assert "names <Picture 1>" in refusal("prompt", "<Picture 1> dances.")
    assert "description is empty" in refusal("prompt", " ")
    (mine := tmp_path / "list.txt").write_text("A kite.")
    assert "list.txt" in refusal("prompt", "A boat.", "-o", mine) and mine.read_text() == "A kite."
    with pytest.raises(H3Error, match="music is None"):
        H3Pipeline.from_pretrained(tiny).prompt("A kite.", music=None)
