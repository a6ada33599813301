"""Notes and refusals in Chinese, on the node and in the frontend's own panel and dialog."""

import re
from urllib.error import HTTPError

import pytest
from playwright.sync_api import expect

from comfyui_h3.harness import graphs
from support import browser
from support.canvas import IDS, SLOWLY
from support.messages import english_of_ours
from support.staging import set_setting, show

pytestmark = pytest.mark.slow

SWAPPED = {"shot": {"first_frame": ["first", 0]}, "conditioning": {"vae": ["loader", 3]}}
UNTRAINED = {"shot": {"allow_untrained_length": False}}
# What is changed in a graph that works, the node that refuses it, and some of its words.
MISTAKES = {
    "a length off the grid": ({"shot": {"num_frames": 130}}, "shot", "130 帧不在 H3 的 17k+5 网格上"),
    "an untrained length": (UNTRAINED, "shot", "请打开“允许未训练的长度”"),
    "an odd width": ({"shot": {"width": 100}}, "shot", "“宽度”100 不是 32 的倍数"),
    "no soundtrack": ({"shot": {"length_from_soundtrack": True}}, "text", "已打开“长度跟随音轨”"),
    "a picture that is not there": (
        {"text": {"prompt": "<Picture 1> waves."}},
        "text",
        "但镜头没有关键帧或参考",
    ),
    "the wrong VAE": (SWAPPED, "conditioning", "输入“视频 VAE”接的是 H3 的音频 VAE"),
    "steps against sigmas": ({"sampler": {"sigmas": "1, 0.5, 0"}}, "sampler", "“步数”为 3"),
    "a denoise from nothing": ({"sampler": {"denoise": 0.5}}, "sampler", "“降噪”为 0.5"),
    "references for FL2VA": (
        {"reference": graphs.node("H3PackReference", shot=["shot", 0]), "text": {"shot": ["reference", 0]}},
        "sampler",
        "但有参考的镜头需要 Ref2VA",
    ),
    "a missing wire": (
        {"text": graphs.node("H3PackTextEncode", shot=["shot", 0], prompt="Hi.")},
        "text",
        "输入“CLIP”",
    ),
}


@pytest.fixture(scope="module", autouse=True)
def in_chinese(page):
    browser.use_language(page, "zh")


def run(page, changes, key):
    """Presses Run on a graph with these changes. Gives the notes box of one node."""
    first = {"first": graphs.node("LoadImage", image="first_frame.png")} if changes is SWAPPED else {}
    node = show(page, graphs.clip_graph(**first, **changes), key)
    page.get_by_test_id("queue-button").click()
    return node


def refusal(page):
    return page.locator(".h3pack-notes [data-kind=refusal]")


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_common_mistake_is_refused_in_chinese(page, mistake):
    changes, key, words = MISTAKES[mistake]
    browser.use_renderer(page, browser.RENDERERS[list(MISTAKES).index(mistake) % 2])
    run(page, changes, key)
    expect(refusal(page)).to_contain_text(words, **SLOWLY)
    shown = "\n".join(page.locator(".h3pack-notes").all_text_contents())
    assert not english_of_ours(shown) and "--" not in shown


@pytest.mark.parametrize("mistake", ["a length off the grid", "the wrong VAE"])
def test_the_frontends_panel_and_dialog_have_the_refusal_in_chinese(page, mistake):
    """The first is refused before it is queued, and the second as it runs."""
    changes, key, words = MISTAKES[mistake]
    run(page, changes, key)
    expect(refusal(page)).to_contain_text(words, **SLOWLY)
    page.get_by_test_id("error-overlay-see-errors").click()
    panel = page.get_by_test_id("properties-panel")
    expect(panel).to_contain_text(words, **SLOWLY)
    panel.get_by_role("button", name="开关属性面板").click()

    set_setting(page, "Comfy.RightSidePanel.ShowErrorsTab", False)
    try:
        run(page, changes, key)
        expect(dialog := page.get_by_test_id("error-dialog")).to_contain_text(words, **SLOWLY)
        page.keyboard.press("Escape")
        dialog.wait_for(state="hidden")
    finally:
        set_setting(page, "Comfy.RightSidePanel.ShowErrorsTab", True)


def test_a_run_is_told_in_chinese_and_follows_a_change_of_language(canvas):
    sampler = run(canvas, {"sampler": {"seed": 10**6 + next(IDS)}}, "sampler")
    boxes = canvas.locator(".h3pack-notes")
    expect(boxes.filter(has_text="本次使用")).to_be_visible(**SLOWLY)
    expect(boxes.locator("[data-kind=status]")).to_have_count(0, **SLOWLY)
    assert not english_of_ours("\n".join(sampler.notes))
    browser.use_language(canvas, "en")
    expect(boxes.filter(has_text="In use: ")).to_have_count(1, **SLOWLY)

    run(canvas, UNTRAINED, "shot")
    expect(refusal(canvas)).to_have_text(re.compile(r"set allow_untrained_length\.$"), **SLOWLY)
    browser.use_language(canvas, "zh")
    expect(refusal(canvas)).to_contain_text("允许未训练的长度", **SLOWLY)


@pytest.mark.parametrize("body", ["The mask", [1], ["The mask"] * 201])
def test_the_route_refuses_what_is_no_short_list_of_texts(server, body):
    with pytest.raises(HTTPError, match="400"):
        server.post("api/h3pack/messages?language=zh", body)


def test_the_route_answers_in_english_for_a_language_that_we_lack(server):
    said = ["Set attention (--attention) to int8 for more speed."]
    assert server.post("api/h3pack/messages?language=fr", said) == ["Set attention to int8 for more speed."]
