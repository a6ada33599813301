"""The notes box, the first template and a promoted length, as users see them on a real server."""

from io import BytesIO

import pytest
from PIL import Image
from playwright.sync_api import expect

from comfyui_h3.harness import graphs
from support import browser
from support.canvas import SLOWLY, Node, load_nodes
from support.staging import set_setting, show

pytestmark = pytest.mark.slow

CUT_OFF = """(node) => [...node.querySelectorAll("[data-testid=node-widget] *")]
    .filter((text) => text.clientWidth && text.scrollWidth > text.clientWidth)
    .map((text) => text.innerText).filter((text) => text.includes("num_frames"))"""


def shot_graph(**inputs):
    shot = graphs.clip_graph(shot=inputs)["shot"]
    return {"shot": shot, "end": graphs.node("PreviewAny", source=["shot", 0])}


def contrast(element):
    """WCAG's ratio between the commonest colour on screen and the one furthest from it."""

    def luminance(colour):
        linear = [
            v / 12.92 if v <= 0.04045 else ((v + 0.055) / 1.055) ** 2.4 for v in (c / 255 for c in colour)
        ]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    picture = Image.open(BytesIO(element.screenshot())).convert("RGB")
    picture = picture.crop((4, 4, picture.width - 4, picture.height - 4))  # the node shows at its corners
    colours = [luminance(colour) for _, colour in sorted(picture.getcolors(1 << 24), reverse=True)]
    return max(max(colours) / colours[0], colours[0] / min(colours))


def test_warnings_come_first_and_each_note_once(canvas):
    shot = show(canvas, shot_graph(), "shot")
    browser.run_from_canvas(canvas, may_be_cached=True)
    in_use = [f"In use: float32 weights, {seconds} s a step." for seconds in ("0.51", "0.48", "12.00")]
    shots = [f"Shot {number}: going on from step 2." for number in range(12)]
    notes = [*in_use, *shots, *shots, "Warning: it is silent.", "Shot 2: Warning: it is black."]
    canvas.evaluate(
        "detail => app.api.dispatchCustomEvent('executed', detail)",
        {"node": shot.id, "output": {"notes": notes}},
    )
    assert shot.notes[1:] == [*notes[-2:], in_use[-1], *shots]
    expect(canvas.get_by_text(notes[-1])).to_be_in_viewport(ratio=1, **SLOWLY)


def test_a_refusal_is_readable_in_both_themes(canvas):
    shot = show(canvas, shot_graph(num_frames=130), "shot")
    canvas.get_by_test_id("queue-button").click()
    refusal = canvas.locator(".h3pack-notes").get_by_text("130 frames")
    expect(refusal).to_be_in_viewport(ratio=0.99, **SLOWLY)  # the box opens a few frames later
    try:
        for theme in "dark", "light":
            set_setting(canvas, "Comfy.ColorPalette", theme)
            assert contrast(refusal) >= 4.5
    finally:
        set_setting(canvas, "Comfy.ColorPalette", "dark")
    assert len(shot.notes) == 1


def test_tiny_plays_clear_of_the_minimap_and_one_undo_brings_back_the_value_changed_before_it_ran(canvas):
    set_setting(canvas, "Comfy.Minimap.Visible", True)
    browser.open_template(canvas, "tiny")
    shot = Node(canvas, 2)
    shot.click(2, "up")
    assert shot.queued["num_frames"] == 124
    browser.run_from_canvas(canvas, may_be_cached=True)
    player = canvas.locator("video[src*='type=output']")
    expect(player).to_be_in_viewport(ratio=1, **SLOWLY)
    assert Node(canvas, 6).notes
    played, minimap = player.bounding_box(), canvas.get_by_test_id("minimap-container").bounding_box()
    set_setting(canvas, "Comfy.Minimap.Visible", False)
    assert played["y"] + played["height"] <= minimap["y"]

    canvas.mouse.click(200, 720)  # on the empty canvas, at which the frontend looks for changes
    canvas.keyboard.press("ControlOrMeta+Z")
    canvas.wait_for_function("app.graph.getNodeById(2)?.widgets[2].value === 107", **SLOWLY)


def test_a_promoted_length_shows_its_seconds_whole(canvas):
    (shot,) = load_nodes(canvas, ("H3PackShot", 96, 64, 345))
    host = Node(
        canvas,
        shot.change("""const {subgraph, node: host} = node.graph.convertToSubgraph(new Set([node]));
            const slot = subgraph.nodes[0].inputs.find(({name}) => name === "num_frames");
            subgraph.addInput(slot.name, slot.type).connect(slot, subgraph.nodes[0]);
            return host.id;"""),
    )
    for label in "num_frames (15.08 s)", "num_frames ⚠ use 362":
        host.click(0, "up")
        assert host.label == label
        assert host.is_classic or host.element.evaluate(CUT_OFF) == []
