"""The pack's scripts on the real frontend, in both renderers. One file, so that one page load serves all."""

import itertools
import uuid
from dataclasses import dataclass

import pytest
from playwright.sync_api import Page, expect

from comfyui_h3.h3.base.errors import H3Error
from comfyui_h3.h3.diffusion.geometry import check_frames
from support import browser
from support.frontend import serve_frontend

SLOWLY = {"timeout": 30_000}
_IDS = itertools.count(1)  # never used twice: the frontend remembers values by node id


@dataclass
class Node:
    page: Page
    is_classic: bool
    id: int

    def js(self, body, value=None):
        """Runs `body` with `node`, its num_frames `widget` and `value` in scope."""
        scope = "const node = app.graph.getNodeById(id), widget = node.widgets[0];"
        return self.page.evaluate(f"([id, value]) => {{ {scope} {body} }}", [self.id, value])

    @property
    def element(self):
        return self.page.locator(f'.lg-node[data-node-id="{self.id}"]')

    @property
    def label(self):
        """What is drawn."""
        browser.settle(self.page)
        if not self.is_classic:
            return self.element.get_by_test_id("widget-layout-field-label").first.inner_text()
        return self.js("""
            const drawn = [], context = document.createElement("canvas").getContext("2d");
            context.fillText = (text) => drawn.push(text);
            node.drawWidgets(context, {});
            return drawn[0];""")

    @property
    def frames(self):
        """What would be queued."""
        return browser.as_prompt(self.page)[str(self.id)]["inputs"]["num_frames"]

    def click(self, row, part):
        """Clicks a widget's "middle", or its "up" or "down" arrow."""
        browser.settle(self.page)
        if self.is_classic:
            x, y = self.js(
                """const x = {down: 25, middle: node.size[0] / 2, up: node.size[0] - 25}[value.part];
                const y = node.widgets[value.row].y + 10;
                return app.canvasPosToClientPos([node.pos[0] + x, node.pos[1] + y]);""",
                {"row": row, "part": part},
            )
        else:
            control = {
                "middle": "input, [role=switch]",
                "up": "[data-testid=increment]",
                "down": "[data-testid=decrement]",
            }
            box = (
                self.element.get_by_test_id("node-widget").nth(row).locator(control[part]).first.bounding_box()
            )
            x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        self.page.mouse.click(x, y)

    def type(self, text):
        self.click(0, "middle")
        expect(self.page.locator("input:focus")).to_be_visible(**SLOWLY)
        self.page.keyboard.press("ControlOrMeta+A")
        self.page.keyboard.type(text)
        self.page.keyboard.press("Enter")

    def finish(self, *notes):
        """Delivers the server's message that this node has run."""
        message = {"node": str(self.id), "prompt_id": "p", "output": {"notes": notes}}
        self.js("app.api.dispatchCustomEvent('executed', value)", message)
        browser.settle(self.page)


@pytest.fixture(scope="module")
def page():
    with serve_frontend() as address, browser.open_frontend(address, size=(1000, 600)) as page:
        yield page


@pytest.fixture(scope="module", params=browser.RENDERERS)
def load(request, page):
    """Opens a workflow of (type, *values) nodes."""
    browser.use_renderer(page, request.param)

    def load(*specs):
        nodes = [
            {
                "id": next(_IDS),
                "type": kind,
                "pos": [120 + 420 * (i % 2), 160 + 130 * (i // 2)],
                "size": [380, 90],
            }
            | {"widgets_values": values, "flags": {}, "order": i, "mode": 0, "properties": {}}
            for i, (kind, *values) in enumerate(specs)
        ]
        graph = {"id": str(uuid.uuid4()), "version": 0.4, "nodes": nodes, "links": []}
        graph |= {"last_node_id": nodes[-1]["id"], "last_link_id": 0}
        browser.load_workflow(page, graph | {"extra": {"ds": {"scale": 1, "offset": [0, 0]}}})
        return [Node(page, request.param == "classic", node["id"]) for node in nodes]

    return load


def test_a_typed_count_lands_on_the_grid_and_shows_its_seconds(load):
    (shot,) = load(("H3PackShot", 124))
    assert shot.label == "num_frames (5.17 s)"
    for typed, frames, meaning in [
        ("200", 192, "(8.00 s)"),
        ("0", 5, "(still)"),
        ("9999", 1450, "⚠ 60.42 s, untrained"),
    ]:
        shot.type(typed)
        assert (shot.label, shot.frames) == (f"num_frames {meaning}", frames)


def test_an_arrow_brings_an_off_grid_count_back(load):
    (shot,) = load(("H3PackShot", 125))
    shot.click(0, "up")
    assert (shot.label, shot.frames) == ("num_frames (5.88 s)", 141)


def test_every_node_of_ours_gets_the_grid_and_no_other_does(load):
    ours, stranger = load(("H3PackOther", 124), ("Stranger", 124))
    ours.type("200")
    stranger.type("200")
    assert (ours.label, ours.frames) == ("num_frames (8.00 s)", 192)
    assert (stranger.label, stranger.frames) == ("num_frames", 200)


def test_a_loaded_count_is_flagged_and_kept(load):
    meanings = {120: "⚠ use 107 or 124", 90: "⚠ 3.75 s, untrained", 0: "⚠ use 5 to 1450", 362: "(15.08 s)"}
    shots = load(*(("H3PackShot", frames) for frames in meanings))
    assert {shot.frames: shot.label for shot in shots} == {
        n: f"num_frames {text}" for n, text in meanings.items()
    }


def test_a_count_in_an_api_file_is_flagged_and_kept(page, load):
    (other,) = load(("Stranger", 1))
    shot = Node(page, other.is_classic, next(_IDS))
    browser.load_prompt(page, {str(shot.id): {"class_type": "H3PackShot", "inputs": {"num_frames": 120}}})
    assert (shot.label, shot.frames) == ("num_frames ⚠ use 107 or 124", 120)


def test_the_flag_shows_for_just_the_counts_that_the_server_refuses(load):
    def is_refused(frames):
        try:
            check_frames(frames)
        except H3Error:
            return True
        return False

    (shot,) = load(("H3PackShot", 124))
    counts = range(-20, 1500)
    labels = shot.js(
        "return value.map((n) => { widget.value = n; node.onConnectionsChange(); return widget.label })",
        list(counts),
    )
    assert ["⚠" in label for label in labels] == [is_refused(frames) for frames in counts]


def test_allowing_an_untrained_length_lifts_the_flag(load):
    (shot,) = load(("H3PackShot", 22, False))
    assert shot.label == "num_frames ⚠ 0.92 s, untrained"
    shot.click(1, "middle")
    assert shot.label == "num_frames (0.92 s, untrained)"


def test_a_linked_count_shows_no_seconds(page, load):
    source, shot = load(("Stranger", 22), ("H3PackShot", 124))
    source.js("node.connect(0, app.graph.getNodeById(value), 'num_frames')", shot.id)
    assert shot.label == "num_frames"
    saved = browser.as_workflow(page)
    browser.load_workflow(page, saved)
    assert shot.label == "num_frames"
    shot.js("node.disconnectInput('num_frames')")
    assert shot.label == "num_frames (5.17 s)"


def test_notes_are_text_and_never_html(page, load):
    (shot,) = load(("H3PackShot", 124))
    notes = ["<Picture 1> is <b>猫.png</b> &amp; <img src=x onerror='window.ran = true'>", "A second line."]
    shot.finish(*notes)
    box = page.locator(".h3pack-notes")
    expect(box).to_be_visible(**SLOWLY)
    assert box.inner_text().splitlines() == notes
    assert box.locator("b, img").count() == 0


def test_notes_fit_on_the_node_and_are_replaced_by_the_next_run(page, load):
    shot, stranger = load(("H3PackShot", 124), ("Stranger", 1))
    box = page.locator(".h3pack-notes")
    shot.finish("A note that is long enough to wrap. " * 6, "The last line.")
    stranger.finish("Not ours.")
    expect(box).to_have_count(1, **SLOWLY)
    page.wait_for_function(
        "box => box.clientHeight >= box.firstChild.offsetHeight", arg=box.element_handle(), **SLOWLY
    )
    _, top, _, height = browser.node_boxes(page)[str(shot.id)]
    last = box.get_by_text("The last line.").bounding_box()
    assert (
        top
        < last["y"]
        < last["y"] + last["height"]
        <= shot.js("return app.canvasPosToClientPos([0, value])[1]", top + height)
    )
    shot.finish("Newer.")
    expect(box).to_have_text("Newer.", **SLOWLY)
    shot.finish()
    expect(box).to_have_count(0, **SLOWLY)


def test_notes_are_neither_saved_nor_queued(page, load):
    (shot,) = load(("H3PackShot", 141, True))
    prompt = browser.as_prompt(page)
    shot.finish("A note.")
    expect(page.get_by_text("A note.")).to_be_visible(**SLOWLY)
    assert browser.as_prompt(page) == prompt
    assert browser.as_workflow(page)["nodes"][0]["widgets_values"] == [141, True]


def test_notes_and_the_label_outlive_an_undo(page, load):
    (shot,) = load(("H3PackShot", 124))
    shot.finish("A note.")
    shot.click(0, "up")
    assert shot.label == "num_frames (5.88 s)"
    page.keyboard.press("ControlOrMeta+Z")
    page.wait_for_function("id => app.graph.getNodeById(id)?.widgets[0].value === 124", arg=shot.id, **SLOWLY)
    assert shot.label == "num_frames (5.17 s)"
    expect(page.get_by_text("A note.")).to_be_visible(**SLOWLY)
