"""What a user sees of H3 Sampler while it runs, and after cancelling it, on a real server."""

import itertools
import re
from base64 import b64decode
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageSequence
from playwright.sync_api import expect

from support import browser
from support.canvas import SLOWLY, Node
from support.examples import canvas_form
from support.staging import set_setting

pytestmark = pytest.mark.slow

SEEDS = itertools.count(3000)  # so that nothing comes from a cache
ENDLESS = 1000  # steps: a render that lasts until it is cancelled
# The preview stays until the job ends, so the page is told of that only when the test has looked.
HOLD_THE_END = """() => {
    const {api} = app, {dispatchCustomEvent} = api;
    window.endJob = null;
    api.dispatchCustomEvent = (...message) => {
        if (message[0] !== "execution_success") return dispatchCustomEvent.apply(api, message);
        api.dispatchCustomEvent = dispatchCustomEvent;
        window.endJob = () => api.dispatchCustomEvent(...message);
    };
}"""
SLOW_TRANSLATIONS = """() => {
    const {api} = app, {fetchApi} = api;
    api.fetchApi = async (route, ...rest) => {
        if (route.startsWith("/h3pack/messages")) await new Promise((resume) => setTimeout(resume, 1000));
        return fetchApi.call(api, route, ...rest);
    };
    window.restoreTranslations = () => void (api.fetchApi = fetchApi);
}"""


def open_tiny(page, **inputs):
    """Opens the demo model's template, with its sampler in view. Gives that node."""
    workflow = canvas_form("tiny")
    (sampler,) = (node for node in workflow["nodes"] if node["type"] == "H3PackSampler")
    x, y = sampler["pos"]
    workflow["extra"]["ds"] = {"scale": 0.7, "offset": [700 - x, 200 - y]}
    browser.load_workflow(page, workflow)
    browser.set_values(page, {sampler["id"]: {"inputs": {"seed": next(SEEDS)} | inputs}})
    return Node(page, sampler["id"])


def note(page, text):
    return page.locator(".h3pack-notes").get_by_text(re.compile(text))


def run(page):
    with page.expect_response(re.compile("/api/prompt$")) as queued:
        page.get_by_test_id("queue-button").click()
    return queued.value.request.post_data_json["prompt"]


def cancel(page):
    page.evaluate("""() => {
        window.isCancelled = false;
        app.api.addEventListener("execution_interrupted", () => (window.isCancelled = true), {once: true});
    }""")
    page.get_by_role("button", name=re.compile("Cancel current run|取消当前")).click()
    page.wait_for_function("window.isCancelled", polling=100)
    browser.settle(page)


def preview_frames(page):
    image = page.locator(".h3pack-preview img")
    expect(image).to_be_in_viewport(ratio=0.99, **SLOWLY)
    animation = Image.open(BytesIO(b64decode(image.get_attribute("src").partition(",")[2])))
    return np.stack([np.array(frame.convert("RGB"), int) for frame in ImageSequence.Iterator(animation)])


def covered_by(node):
    browser.settle(node.page)
    boxes = browser.node_boxes(node.page)
    x, y, width, height = boxes.pop(str(node.id))
    return [
        key
        for key, (left, top, wide, high) in boxes.items()
        if left < x + width and x < left + wide and top < y + height and y < top + high
    ]


def test_by_default_it_shows_the_forecast_a_moving_preview_the_step_and_the_time_left(canvas):
    open_tiny(canvas, steps=ENDLESS)
    run(canvas)
    try:
        status = note(canvas, rf"^Step \d+ of {ENDLESS}, about \d+ (s|min|h \d+ min) left\.$")
        expect(status).to_be_in_viewport(**SLOWLY)
        expect(status).not_to_have_text(status.inner_text(), **SLOWLY)
        expect(note(canvas, r"^Forecast: 7\d\d rows and [\d.]+ TFLOP\. It fits")).to_be_in_viewport(**SLOWLY)
        assert len(preview_frames(canvas)) > 1
    finally:
        cancel(canvas)
    expect(canvas.locator(".h3pack-preview")).to_have_count(0)
    expect(status).to_have_count(0)


def test_in_chinese_the_step_is_shown_although_each_translation_comes_after_the_next_step(page):
    browser.use_language(page, "zh")
    page.evaluate(SLOW_TRANSLATIONS)
    try:
        open_tiny(page, steps=ENDLESS)
        run(page)
        status = page.locator(".h3pack-notes [data-kind=status]")
        expect(status).to_contain_text(re.compile(rf"{ENDLESS} 步"), **SLOWLY)
        expect(status).not_to_have_text(status.inner_text(), **SLOWLY)
    finally:
        cancel(page)
        page.evaluate("restoreTranslations()")
        browser.use_language(page, "en")


def test_with_previews_on_the_red_ball_is_red_and_nothing_is_covered(canvas):
    sampler = open_tiny(canvas)
    saved_size = sampler.js("return [...node.serialize().size]")
    set_setting(canvas, "Comfy.Execution.PreviewMethod", "latent2rgb")
    try:
        canvas.evaluate(HOLD_THE_END)
        run(canvas)
        canvas.wait_for_function("!!window.endJob", polling=100)
    finally:
        set_setting(canvas, "Comfy.Execution.PreviewMethod", "default")
    frames = preview_frames(canvas)
    brightest = [cells[cells[:, 0].argmax()] for cells in frames.reshape(len(frames), -1, 3)]
    red, green, blue = np.median(brightest, axis=0)
    assert red > 150 and red > 2 * max(green, blue)
    first, last = frames[[0, -1], ..., 0].max(1).argmax(1)  # the ball's columns
    assert last > first
    assert not canvas.evaluate("id => app.nodePreviewImages[id]", sampler.id)  # which would be a second one
    assert sampler.js("return [...node.serialize().size]") == saved_size
    covered, height = covered_by(sampler), sampler.height
    canvas.evaluate("endJob()")
    expect(canvas.locator(".h3pack-preview")).to_have_count(0)
    assert sampler.height < height
    assert sampler.js("return [...node.serialize().size]") == saved_size
    assert covered == covered_by(sampler) == []


def add_by_search(page, name):
    page.mouse.dblclick(500, 250)
    box = page.get_by_role("dialog").get_by_role("combobox")
    box.fill(name)
    page.get_by_role("option").filter(has_text=name).first.click()
    box.wait_for(state="hidden")
    page.mouse.click(500, 250)  # it follows the pointer until it is put down
    browser.settle(page)
    return Node(page, page.evaluate("app.graph.nodes.at(-1).id"))


@pytest.mark.parametrize("moves", ["after", "before"])
def test_a_sampler_added_by_search_goes_on_after_a_cancel(canvas, moves):
    old = open_tiny(canvas)
    old.change("app.canvas.ds.offset = [-3000, 0]; app.canvas.setDirty(true, true)")
    sampler = add_by_search(canvas, "H3 Sampler")
    sampler.change(
        """const old = node.graph.getNodeById(value);
        for (const slot of [0, 1, 2])
            old.getInputNode(slot).connect(old.getInputLink(slot).origin_slot, node, slot);
        node.connect(0, old.getOutputNodes(0)[0], "samples");
        node.graph.remove(old);""",
        old.id,
    )
    assert sampler.js("return node.widgets[1].value") == "randomize"
    browser.set_values(canvas, {sampler.id: {"inputs": {"seed": next(SEEDS), "steps": ENDLESS}}})
    set_setting(canvas, "Comfy.WidgetControlMode", moves)
    try:
        seed = run(canvas)[str(sampler.id)]["inputs"]["seed"]
        expect(note(canvas, r"^Step ([2-9]|\d\d+) of")).to_be_attached(**SLOWLY)
        cancel(canvas)
        expect(canvas.get_by_text("For a new clip, change the seed.").last).to_be_visible(**SLOWLY)
        assert run(canvas)[str(sampler.id)]["inputs"]["seed"] == seed
        expect(note(canvas, r"^Resuming after step \d+")).to_be_attached(**SLOWLY)
        browser.set_values(canvas, {sampler.id: {"inputs": {"seed": 5}}})  # which a cancel must leave
        cancel(canvas)
        assert sampler.queued["seed"] == 5
    finally:
        set_setting(canvas, "Comfy.WidgetControlMode", "after")
