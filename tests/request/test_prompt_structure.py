from fractions import Fraction

import pytest

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.diffusion.packing import Tag
from comfyui_h3.h3.media.pictures import Picture
from comfyui_h3.h3.media.video import video_from_pictures
from comfyui_h3.h3.request.labels import ShownSound, ShownVideo
from comfyui_h3.h3.request.media import Reference
from comfyui_h3.h3.request.prompt_structure import PromptFields, assemble_prompt, review_request
from comfyui_h3.h3.request.qwen_inputs import IMAGE_SETTINGS, QwenProcessor
from comfyui_h3.h3.request.shot import plan_shot
from comfyui_h3.h3.weights.embeddings import Embeddings
from comfyui_h3.harness.pictures import picture

FACE = Picture("The face", picture(64, 32))
TWO_SHOTS = "[Shot 1] A fox. [Shot 2] At 00:03.500, it runs."


def shot_with(**request):
    return plan_shot(width=64, height=32, **request)


def test_plain_fields_become_the_official_structure():
    assert assemble_prompt(PromptFields(" A {fox}.\n", "Wind."), shot_with()) == (
        "integrated_multimodal_description: [Shot 1] A {fox}.\n\n"
        "overall_soundscape: Wind.\n\nnon_diegetic_music: N/A",
        [],
    )


def test_references_bring_their_own_fields():
    fields = PromptFields(TWO_SHOTS, "Wind.", "A cello.", "<Subject 1> is in <Picture 1>.", "It runs.", "Kept.")
    shot = shot_with().with_references(Reference(FACE))
    prompt, notes = assemble_prompt(fields, shot)
    assert prompt.split("\n\n") == [
        "subject_definitions: <Subject 1> is in <Picture 1>.",
        "summary: [reference generation] It runs.",
        "retention_analysis: Kept.",
        f"detailed_description: {TWO_SHOTS}",
        "overall_soundscape: Wind.",
        "non_diegetic_music: A cello.",
    ]
    assert notes == review_request(prompt, shot) == []
    assert "left out" in assemble_prompt(fields, shot_with())[1][0]
    prompt, notes = assemble_prompt(PromptFields("A fox.", summary="[video editing] Snow."), shot)
    assert prompt.startswith("summary: [video editing] Snow.")
    assert "no subject_definitions or retention_analysis" in notes[0]


@pytest.mark.parametrize(
    ("keyframes", "line"),
    [
        (
            ["first_frame"],
            "For the target video, at 0.00 seconds into the target video, <Picture 1> (from [Shot 1]) is fully "
            "referenced.",
        ),
        (
            ["last_frame"],
            "How the reference pictures align with the target video — <Picture 1> (from [Shot 2]) aligns with "
            "the 6.58-second mark of the target video.",
        ),
        (
            ["first_frame", "last_frame"],
            "How the reference pictures align with the target video — Picture 1 (from Shot 1) aligns with the "
            "0.00-second mark of the target video; Picture 2 (from Shot 2) aligns with the 6.58-second mark of "
            "the target video.",
        ),
    ],
)
def test_the_alignment_line_has_the_real_duration(keyframes, line):
    pictures = dict.fromkeys(keyframes, FACE)
    prompt, _ = assemble_prompt(PromptFields(TWO_SHOTS), shot_with(frames=158, **pictures))
    assert prompt.split("\n\n")[0] == line
    assert review_request(prompt, shot_with(frames=158, **pictures)) == []
    assert len(review_request(prompt, shot_with(frames=175, **pictures))) == ("last_frame" in keyframes)


def test_an_empty_description_is_refused():
    with pytest.raises(H3Error, match="description is empty"):
        assemble_prompt(PromptFields(" \n"), shot_with())


@pytest.mark.parametrize("label", ["<Picture 0>", "<Picture 2>", "<Video 1>", "<Audio 1>"])
def test_any_label_without_its_media_is_refused(label):
    with pytest.raises(H3Error, match=f"names {label}, but the shot has only <Picture 1>"):
        review_request(f"See {label}.", shot_with(last_frame=FACE))
    with pytest.raises(H3Error, match="has no keyframes or references"):
        review_request(f"See {label}.", shot_with())


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("A fox. 3 < 4. <d>Hi.</d> <d>Bye.</d> [Shot 2] At 00:05.100, snow.", None),
        ("<d>Hi. <d>Bye.</d>", "never closed"),
        ("</d>Hi.<d>", "never closed"),
        ("Hi.</d>", "no <d> before it"),
        ("[Shot 2] At 00:05.167, snow.", "cut at 5.167 s, but the clip ends at 5.17 s"),
        ("[Shot 2] at 01:00, snow.", "cut at 60 s"),
        ("<picture 1>", "not a label"),
        ("<Image1>", "not a label"),
        ("<Picture\N{NO-BREAK SPACE}1>", "not a label"),
    ],
)
def test_notes_on_a_prompt(prompt, words):
    notes = review_request(prompt, shot_with(first_frame=FACE))
    assert [words in note for note in notes] == ([] if words is None else [True])


@pytest.fixture(scope="module")
def real(shared):
    return QwenProcessor(shared / "tokenizer", Embeddings(), IMAGE_SETTINGS)


@pytest.fixture(scope="module")
def tokenizer(shared):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(shared / "tokenizer")


def test_speech_tags_are_the_real_tokens(real):
    ids = real.process("<d>[English] Hi.</d>").ids.tolist()
    assert (ids[0], ids[-1]) == (151669, 151670)


@pytest.mark.parametrize(
    "prompt", ["A fox, plainly. ", "一只狐狸 🦊\n\n(S1) <d>[Chinese] 你好。</d> <Picture 1>"]
)
def test_a_prompt_is_never_rewritten(real, tokenizer, prompt):
    assert real.process(prompt).ids.tolist() == tokenizer(prompt, add_special_tokens=False)["input_ids"]


def test_composed_and_decomposed_accents_are_the_same_tokens(real):
    assert real.text_ids("\N{LATIN SMALL LETTER A WITH GRAVE} l'aube") == real.text_ids("a\u0300 l'aube")


def test_typed_control_tokens_stay_text(real, tokenizer):
    controls = {id: token.content for id, token in tokenizer.added_tokens_decoder.items() if token.special}
    controls = {id: text for id, text in controls.items() if id < 151669}
    assert {"<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|im_end|>"} <= set(controls.values())
    prompt = " ".join(controls.values())
    ids = real.process(prompt).ids.tolist()
    assert not set(ids) & controls.keys()
    assert tokenizer.decode(ids) == prompt


def test_what_qwen_is_shown(real, tokenizer):
    frame = picture(96, 64)
    shown = [ShownSound(), ShownVideo([frame] * 3, [0, 0.5, 1]), picture(256, 288), ShownVideo([frame], [0])]
    pair = "<|vision_start|>" + "<|video_pad|>" * 6 + "<|vision_end|>"
    assert tokenizer.decode(real.process("Go.", shown).ids) == (
        f"<Audio 1>: <Video 1>: <0.2 seconds>{pair}<1.0 seconds>{pair}"
        f"<Picture 1>: <|vision_start|>{'<|image_pad|>' * 72}<|vision_end|><Video 2>: <0.0 seconds>{pair}Go."
    )


def test_the_rows_promised_for_qwen_are_the_rows_it_makes(real):
    large = Picture("The video", picture(1344, 768))
    video = video_from_pictures(lambda _: large, 30, Fraction(24), "The video")
    shot = plan_shot().with_references(Reference(video), Reference(large))
    assert [item.shown_rows for item in shot.media] == [2 * 1008, 1008]
    blocks = 3  # each between a start and an end token
    assert (real.process("", shot.shown()).tags == Tag.VIDEO).sum() == 3 * 1008 + 2 * blocks
