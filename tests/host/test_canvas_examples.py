"""The examples' canvas forms, in Chromium on a real server. tests/make_canvas_examples.py makes them."""

import itertools
import json
from urllib.parse import quote
from urllib.request import urlopen

import pytest
from PIL import Image
from playwright.sync_api import expect

from support import browser
from support.examples import NAMES, api_form, canvas_form, example_models, shrunk  # noqa: F401
from support.frontend import SHOT_INPUTS
from support.interface import KEPT

STALE = "the canvas form is out of date: run tests/make_canvas_examples.py"
JOURNEYS = [
    pytest.param(*journey, marks=() if journey == ("tiny", "nodes2") else pytest.mark.slow)
    for journey in itertools.product(NAMES, browser.RENDERERS)
]
AS_DATA_URL = """async (image) => {
    await image.decode();
    const [width, height] = [image.naturalWidth, image.naturalHeight];
    const canvas = Object.assign(document.createElement("canvas"), {width, height});
    canvas.getContext("2d").drawImage(image, 0, 0);
    return canvas.toDataURL();
}"""
SHOWS_A_RESULT = """() => {
    const drawn = app.graph.nodes.flatMap((node) => node.imgs ?? []);
    return [...document.querySelectorAll("video, .lg-node img"), ...drawn].some(
        (shown) => shown.currentSrc.includes("filename=H3") && (shown.videoWidth || shown.naturalWidth) >= 96,
    );
}"""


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


def test_a_workflow_that_an_earlier_version_saved_keeps_its_values(page):
    """It has each node once, with its widgets off their defaults."""
    browser.load_workflow(page, json.loads((KEPT / "workflow_v1.json").read_bytes()))
    now = {node["class_type"]: node["inputs"] for node in browser.as_prompt(page).values()}
    for kind, values in json.loads((KEPT / "workflow_v1_values.json").read_bytes()).items():
        assert {name: now[kind].get(name) for name in values} == values, kind


@pytest.mark.usefixtures("example_models")
@pytest.mark.parametrize(("name", "renderer"), JOURNEYS)
def test_example_opens_by_a_click_runs_shows_its_result_and_saves(server, page, definitions, name, renderer):
    prompt = shrunk(api_form(name))
    browser.use_renderer(page, renderer)
    browser.open_template(page, name)
    expect(page.locator(".h3pack-notes")).to_have_count(0)
    browser.set_values(page, prompt)
    browser.run_from_canvas(page)

    page.wait_for_function(SHOWS_A_RESULT, polling=200)
    size = "128×96" if name in ("tiny", "finetune") else "96×64"  # the demo model has a canvas of its own
    is_video = any(node["class_type"] == "SaveVideo" for node in prompt.values())
    for words in [f"{size}, ", *["Health:"] * is_video]:
        expect(page.locator(".h3pack-notes", has_text=words).first).to_be_visible(timeout=30_000)
    assert overlapping(browser.node_boxes(page)) == []

    browser.save_as(page, saved := f"{name} in {renderer}")
    browser.load_workflow(page, server.get(f"api/userdata/{quote(f'workflows/{saved}.json', safe='')}"))
    assert in_full(browser.as_prompt(page), definitions) == in_full(prompt, definitions)


@pytest.mark.slow
def test_the_train_node_ends_up_showing_its_last_plot_once(server, page):
    prompt = shrunk(api_form("train"))
    (key,) = (key for key, node in prompt.items() if node["class_type"] == "H3PackTrain")
    prompt[key]["inputs"] |= {"iterations": 2, "run_name": "plotted"}
    browser.use_renderer(page, "nodes2")
    browser.open_template(page, "train")
    browser.set_values(page, prompt)
    browser.run_from_canvas(page)
    plots = page.locator(f'.lg-node[data-node-id="{key}"] img')
    expect(plots).to_have_count(1)
    with urlopen(plots.evaluate(AS_DATA_URL)) as data, Image.open(data) as shown:
        last = Image.open(server.base / "output/loras/plotted/reward.png")
        assert shown.convert("RGB").tobytes() == last.tobytes()
