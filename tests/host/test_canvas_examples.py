"""The examples' canvas forms, in Chromium on a real server. tests/make_canvas_examples.py makes them."""

import itertools

import pytest
from playwright.sync_api import expect

from support import browser
from support.examples import NAMES, api_form, canvas_form
from support.frontend import SHOT_INPUTS

STALE = "the canvas form is out of date: run tests/make_canvas_examples.py"


@pytest.fixture(scope="module")
def page(server):
    with browser.open_frontend(server.address) as page:
        yield page


@pytest.fixture(scope="module", params=browser.RENDERERS)
def canvas(request, page):
    browser.use_renderer(page, request.param)
    return page


@pytest.fixture(scope="module")
def definitions(server):
    return server.get("object_info")


def defaults_of(definition):
    """What the canvas sends for inputs that an API prompt may leave out."""
    optional = definition["input"].get("optional", {})
    options = {name: spec[1] for name, spec in optional.items() if len(spec) > 1}
    first_choices = {name: spec["options"][0] for name, spec in options.items() if spec.get("options")}
    blanks = {name: "" for name, spec in optional.items() if spec[0] == "STRING"}
    return (
        blanks | first_choices | {name: spec["default"] for name, spec in options.items() if "default" in spec}
    )


def in_full(prompt, definitions):
    for node in prompt.values():
        if node["class_type"] == "LoadVideo":
            node["inputs"].pop("video-preview", None)  # the frontend's own player, which the server ignores
    return {
        key: (node["class_type"], defaults_of(definitions[node["class_type"]]) | node["inputs"])
        for key, node in prompt.items()
    }


def overlapping(boxes):
    return [
        (one, other)
        for (one, a), (other, b) in itertools.combinations(boxes.items(), 2)
        if all(a[axis] < b[axis] + b[axis + 2] and b[axis] < a[axis] + a[axis + 2] for axis in (0, 1))
    ]


def test_the_recorded_definition_is_the_servers(definitions):
    live = definitions["H3PackShot"]["input"]
    for section, inputs in SHOT_INPUTS.items():
        for name, (kind, options) in inputs.items():
            assert live[section][name][0] == kind
            assert {key: live[section][name][1][key] for key in options} == options


def test_the_template_browser_is_offered_every_example(server):
    assert sorted(server.get("api/workflow_templates")["ComfyUI-H3-Pack"]) == NAMES, STALE


@pytest.mark.parametrize("name", NAMES)
def test_example_opens_tidily_as_its_api_form(canvas, definitions, name):
    browser.load_workflow(canvas, canvas_form(name))
    missing = "app.graph.nodes.map(({type}) => type).filter((type) => !LiteGraph.registered_node_types[type])"
    assert canvas.evaluate(missing) == []
    assert in_full(browser.as_prompt(canvas), definitions) == in_full(api_form(name), definitions), STALE
    assert overlapping(browser.node_boxes(canvas)) == [], STALE


def test_tiny_runs_from_the_canvas_and_shows_its_result_and_notes(server, canvas):
    browser.load_workflow(canvas, canvas_form("tiny"))
    expect(canvas.locator(".h3pack-notes, video")).to_have_count(0)
    browser.run_from_canvas(canvas)
    video = canvas.locator("video").first.element_handle()
    canvas.wait_for_function("video => video.readyState >= 2", arg=video)
    size_and_length = video.evaluate("video => [video.videoWidth, video.videoHeight, video.duration]")
    assert size_and_length == pytest.approx([96, 64, 107 / 24], abs=0.05)
    for words in "weights are random", "96×64, 107 frames":
        expect(canvas.locator(".h3pack-notes", has_text=words)).to_be_visible(timeout=30_000)
    assert overlapping(browser.node_boxes(canvas)) == []
