"""Labels and tags as people type them."""

import json
from pathlib import Path

import pytest

from comfyui_h3.h3.media.pictures import Picture
from comfyui_h3.h3.request.media import Reference
from comfyui_h3.h3.request.prompt_structure import PromptFields, assemble_prompt, review_request
from comfyui_h3.h3.request.shot import plan_shot
from comfyui_h3.h3.request.spelling import misspelt_tags
from comfyui_h3.harness.pictures import picture

FACE = Picture("The face", picture(64, 32))
PLAIN = plan_shot(width=64, height=32)
ONE_REFERENCE = PLAIN.with_references(Reference(FACE))


def wide(text):
    return "".join(chr(ord(c) + 0xFEE0) if "!" <= c <= "~" else c for c in text)


def only_note(prompt, shot=ONE_REFERENCE):
    (note,) = review_request(prompt, shot)
    return note


@pytest.mark.parametrize(
    "typed",
    [
        *(
            "Image 1",
            "@Image1",
            "@image 1",
            "image_1",
            "Picture 1",
            "Photo #1",
            "IMG01",
            "[Image 1]",
            "{image1}",
        ),
        *("(Picture 1)", "<picture 1>", "<Picture1>", "< Picture 1 >", "<ref_image_1>", wide("<Picture 1>")),
        *(
            "图片1",
            "图1",
            "@图片 1",
            "<图像1>",
            "【图一】",
            "《圖片1》",
            "图一",
            "第一张图片",
            "图片" + wide("1"),
        ),
    ],
)
def test_another_spelling_of_a_label_is_quoted_with_the_right_one(typed):
    for prompt in f"The cat of {typed} naps.", f"让{typed}中的猫睡觉。":
        note = only_note(prompt)
        assert f'"{typed}"' in note and note.endswith("Write <Picture 1>.")


@pytest.mark.parametrize("typed", ["@Image2", "Picture 2", "图片2", "Video 1", "视频1", "@音频1", "<audio 1>"])
def test_another_spelling_of_a_label_that_the_shot_lacks_is_quoted(typed):
    assert f'says "{typed}", but the shot has only <Picture 1>' in only_note(f"<Picture 1> meets {typed}.")
    assert "has no keyframes or references" in only_note(f"See {typed}.", PLAIN)


@pytest.mark.parametrize(
    "prose",
    [
        "Image 4K, a photo 35mm, image 16:9, Video 5 seconds long, an epic 3 act play, Picture 1920s Paris.",
        "Bells sound 3 times. A video 2.5 times as fast, the subject 5-foot tall. Shot 2 is wide. Plan (d).",
        "视频5秒。声音一直很轻。她试图一次跳过去。",
    ],
)
def test_everyday_words_are_left_alone(prose):
    assert review_request(f"<Picture 1>. {prose}", ONE_REFERENCE) == review_request(prose, PLAIN) == []


@pytest.mark.parametrize(
    ("prompt", "undefined"),
    [
        ("<Picture 1>. <Subject 7> is running.", "<Subject 7>"),
        ("subject_definitions: <Subject 1>, in <Picture 1>.\n\nsummary: <Subject 2> is a cat.", "<Subject 2>"),
        ("subject_definitions: <Subject 1>, in <Picture 1>.\n\nsummary: <Subject 1> naps.", None),
        ("<Subject 1> (S1) is the cat. <Subject 2>, who is in <Picture 1>, naps. <Subject 3>是狗。", None),
    ],
)
def test_a_subject_must_be_defined(prompt, undefined):
    notes = review_request(prompt, ONE_REFERENCE)
    assert [f"names {undefined}, but never says" in note for note in notes] == ([True] if undefined else [])


@pytest.mark.parametrize(
    ("prompt", "typed", "right"),
    [
        ("{}Hi.</d>", wide("<d>"), "<d>"),
        ("{}Hi.</d>", "<D>", "<d>"),
        ("<d>Hi.{}", "<\\d>", "</d>"),
        ("<d>Hi.{}", "&lt;/d&gt;", "</d>"),
        ("<d>{} 你好。</d>", "【Chinese】", "[Chinese]"),
        ("{} A cat.", "【镜头2】", "[Shot 2]"),
        ("{} A cat.", "[shot2]", "[Shot 2]"),
        ("A cat {} says", wide("(") + "S1" + wide(")"), "(S1)"),
        ("{} Wind.", "Overall Soundscape" + wide(":"), "overall_soundscape:"),
        ("{} is a cat.", "<主体1>", "<Subject 1>"),
    ],
)
def test_another_spelling_of_a_tag_is_quoted_with_the_right_one(prompt, typed, right):
    note = only_note(prompt.format(typed), PLAIN)
    assert note.startswith(f'"{typed}"') and right in note.partition("Write")[2]
    assert review_request(prompt.format(right), PLAIN) == []


@pytest.mark.parametrize("prompt", ["", " \n", "\u3000\u200b"])
def test_an_empty_prompt_gets_a_note(prompt):
    assert "prompt is empty" in only_note(prompt, PLAIN)


def test_a_prompt_for_two_keyframes_gets_notes_when_one_is_left_out():
    both = plan_shot(width=64, height=32, first_frame=FACE, last_frame=FACE)
    first, last = (plan_shot(width=64, height=32, **{end: FACE}) for end in ("first_frame", "last_frame"))
    prompt, _ = assemble_prompt(PromptFields("From Picture 1 to Picture 2."), both)
    assert review_request(prompt, both) == []
    assert 'says "Picture 2", but the shot has only <Picture 1>' in only_note(prompt, first)
    assert "with no first frame it is the last" in review_request(prompt, last)[1]
    assert "it is the first frame" in only_note(assemble_prompt(PromptFields("A cat."), last)[0], first)


def test_the_examples_spell_their_tags_rightly():
    graphs = (
        json.loads(path.read_bytes()) for path in Path(__file__).parents[2].glob("example_workflows/api/*")
    )
    inputs = [node["inputs"] for graph in graphs for node in graph.values()]
    prompts = [
        text for given in inputs for text in map(given.get, ("prompt", "description")) if type(text) is str
    ]
    assert len(prompts) > 10
    assert not [wrong for prompt in prompts for wrong in misspelt_tags(prompt)]
