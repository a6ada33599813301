"""The examples and the nodes in Chromium, on a real server. One file, so that one page load serves all."""

import itertools
import json
from urllib.parse import quote, unquote

import pytest
from playwright.sync_api import expect

from comfyui_h3.harness import graphs
from support import browser
from support.canvas import IDS, SLOWLY, Node, load_nodes
from support.current import FRONTEND
from support.examples import NAMES, RENDERS, api_form, canvas_form, example_models, shrunk  # noqa: F401
from support.frontend import SHOT_INPUTS
from support.interface import KEPT
from support.messages import english_of_ours

STALE = "the canvas form is out of date: run `make examples`"
JOURNEYS = [
    pytest.param(*journey, marks=() if journey == (FRONTEND, "tiny", "nodes2") else pytest.mark.slow)
    for frontend, names in ((FRONTEND, RENDERS), ("installed", ["tiny"]))
    for journey in ((frontend, name, renderer) for renderer in browser.RENDERERS for name in names)
]
# How many points that no node covers lie on wires from two different outputs.
CROSSINGS = """(boxes) => {
    const context = new OffscreenCanvas(1100, 500).getContext("2d", {willReadFrequently: true});
    const paths = Map.groupBy(app.canvas.renderedPaths, (wire) => `${wire.origin_id}:${wire.origin_slot}`);
    const counts = new Uint8Array(1100 * 500);
    context.setTransform(0.5, 0, 0, 0.5, 0, 20);
    for (const wires of paths.values()) {
        context.clearRect(0, -40, 2200, 1000);
        for (const {path} of wires) context.stroke(path);
        for (const box of boxes) context.clearRect(...box);
        const {data} = context.getImageData(0, 0, 1100, 500);
        for (let i = 0; i < counts.length; i++) counts[i] += data[4 * i + 3] > 0;
    }
    return counts.filter((count) => count > 1).length;
}"""
ALL_IN_VIEW = {"scale": 0.5, "offset": [200, 200]}
IS_LEGIBLE = """() => {
    const note = app.graph.nodes.find(({type}) => type === "MarkdownNote");
    const [x, y] = app.canvasPosToClientPos(note.pos);
    return !app.canvas.low_quality && x > 60 && y > 100 && x < innerWidth / 2 && y < innerHeight / 2;
}"""
LABELS = """return (node.widgets ?? []).filter(({name}) => !["h3pack_panel", "h3pack_plot"].includes(name))
    .map(({label, element}) => [label, element?.style.backgroundImage])"""
CUT_OFF = """(id) => [...document.querySelectorAll(`.lg-node[data-node-id="${id}"] .truncate`)]
    .filter((text) => text.scrollWidth > text.clientWidth).map((text) => text.innerText)"""
SHOWS_A_RESULT = """() => {
    const drawn = app.graph.nodes.flatMap((node) => node.imgs ?? []);
    return [...document.querySelectorAll("video, .lg-node img"), ...drawn].some(
        (shown) => shown.currentSrc.includes("type=output") && (shown.videoWidth || shown.naturalWidth) >= 96,
    );
}"""


@pytest.fixture(scope="module", params=browser.FRONTENDS)
def page(request, server):
    with browser.open_frontend(server.address, request.param) as page:
        yield page


@pytest.fixture(scope="module")
def definitions(server):
    return server.get("object_info")


@pytest.fixture(autouse=True)
def language(request):
    """The classic canvas's journeys are in Chinese. They follow each other, since a switch takes seconds."""
    is_journey = "renderer" in request.fixturenames
    language = "zh" if is_journey and request.getfixturevalue("renderer") == "classic" else "en"
    if "page" in request.fixturenames:
        browser.use_language(request.getfixturevalue("page"), language)
    return language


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
    assert canvas.evaluate(IS_LEGIBLE)


@pytest.mark.slow
def test_the_readmes_graph_has_no_crossing_wires(canvas):
    def crossings(workflow):
        browser.load_workflow(canvas, workflow | {"extra": workflow["extra"] | {"ds": ALL_IN_VIEW}})
        return canvas.evaluate(CROSSINGS, list(browser.node_boxes(canvas).values()))

    assert crossings(tiny := canvas_form("tiny")) == 0
    assert crossings(tiny | {"extra": {}}) > 0  # without its reroutes


def test_a_workflow_that_an_earlier_version_saved_keeps_its_values(page):
    """It has each node once, with its widgets off their defaults."""
    browser.load_workflow(page, json.loads((KEPT / "workflow_v1.json").read_bytes()))
    now = {node["class_type"]: node["inputs"] for node in browser.as_prompt(page).values()}
    for kind, values in json.loads((KEPT / "workflow_v1_values.json").read_bytes()).items():
        assert {name: now[kind].get(name) for name in values} == values, kind


@pytest.mark.usefixtures("example_models")
@pytest.mark.parametrize(("page", "name", "renderer"), JOURNEYS, indirect=["page"])
def test_example_opens_by_a_click_runs_shows_its_result_and_saves(
    server, page, definitions, name, renderer, language
):
    prompt = shrunk(api_form(name))
    browser.use_renderer(page, renderer)
    browser.open_template(page, name)
    expect(page.locator(".h3pack-notes")).to_have_count(0)
    assert page.evaluate(IS_LEGIBLE)
    browser.set_values(page, prompt)
    # The classic canvas loads a result only for a node that is in view.
    page.evaluate("() => app.extensionManager.command.execute('Comfy.Canvas.FitView')")
    browser.run_from_canvas(page, may_be_cached=True)

    page.wait_for_function(SHOWS_A_RESULT, polling=200, **SLOWLY)
    # The demo model has a canvas of its own.
    size = {"tiny": "128×96", "finetune": "128×96", "widen": "128×64"}.get(name, "96×64")
    is_video = any(node["class_type"] == "SaveVideo" for node in prompt.values())
    comma, health = {"en": (", ", "Health:"), "zh": ("\uff0c", "健康报告")}[language]
    for words in [size + comma, *[health] * is_video]:
        expect(page.locator(".h3pack-notes", has_text=words).first).to_be_visible(timeout=30_000)
    if language == "zh":
        lines = page.locator(".h3pack-notes [data-kind]").all_text_contents()
        assert [line for line in lines if english_of_ours(line)] == []
    assert overlapping(browser.node_boxes(page)) == []

    browser.save_as(page, saved := f"{name} {next(IDS)}")  # a name that is taken would ask to be replaced
    browser.load_workflow(page, server.get(f"api/userdata/{quote(f'workflows/{saved}.json', safe='')}"))
    assert in_full(browser.as_prompt(page), definitions) == in_full(prompt, definitions)


def test_a_refusal_shows_on_its_node_in_plain_words_until_it_is_mended(canvas):
    shot = Node(canvas, key := str(next(IDS)))
    number = Node(canvas, str(next(IDS)))
    prompt = {key: graphs.clip_graph()["shot"], number.id: graphs.node("PrimitiveInt", value=130)}
    prompt[key]["inputs"]["num_frames"] = 130
    browser.load_prompt(canvas, prompt | {str(next(IDS)): graphs.node("Probe", value=[key, 0])})
    canvas.evaluate("() => app.extensionManager.command.execute('Comfy.Canvas.FitView')")
    refusal = ["130 frames is not on H3's 17k+5 grid: use 124 (5.17 s) or 141 (5.88 s)."]
    canvas.evaluate("() => app.queuePrompt(0)")
    assert shot.notes == refusal
    number.feed(shot, "num_frames")
    assert shot.notes == []
    browser.run_from_canvas(canvas, "execution_error")
    assert shot.notes == refusal
    number.change("widget.value = 124")
    assert shot.notes == []


@pytest.mark.slow
def test_a_new_node_shows_its_whole_title_and_labels(canvas, definitions):
    load_nodes(canvas, ("PrimitiveInt", 0))
    for kind in (kind for kind in definitions if kind.startswith("H3Pack")):
        add = "kind => app.graph.add(Object.assign(LiteGraph.createNode(kind), {pos: [100, 160]})).id"
        added = Node(canvas, canvas.evaluate(add, kind))
        browser.settle(canvas)
        if added.is_classic:
            drawn = added.drawn
            for label, background in added.js(LABELS):
                assert f">{label}<" in unquote(background) if background else label in drawn, kind
        else:
            assert canvas.evaluate(CUT_OFF, added.id) == [], kind
        added.js("app.graph.remove(node)")


@pytest.mark.slow
def test_in_chinese_a_template_its_length_warning_and_a_help_page_are_chinese(canvas):
    workflow = canvas_form("keyframes")
    saved = next(node for node in workflow["nodes"] if node["id"] == 2)
    saved["widgets_values"][2] = saved["widgets_values_named"]["num_frames"] = 130
    browser.load_workflow(canvas, workflow)
    shot = Node(canvas, 2)
    texts = (
        "[...app.graph.nodes, ...app.graph.groups].flatMap((item) => [item.title, item.widgets?.[0]?.value])"
    )
    english = canvas.evaluate(texts)
    try:
        browser.use_language(canvas, "zh")
        assert shot.js("return node.widgets[2].label") == "帧数 ⚠ 请用 124 或 141"
        assert {"首帧", "镜头", "H3 镜头"} <= set(canvas.evaluate(texts))
        expect(canvas.get_by_role("heading", name="首尾帧")).to_be_visible(**SLOWLY)
        shot.js("app.canvas.selectNode(node); app.canvas.centerOnNode(node)")
        canvas.get_by_test_id("selection-toolbox").locator("[class*='lucide--info']").click()
        expect(canvas.get_by_text("每个工作流都从这里开始")).to_be_visible(**SLOWLY)
    finally:
        browser.use_language(canvas, "en")
    assert canvas.evaluate(texts) == english
    canvas.get_by_role("button", name="Toggle properties panel").click()
