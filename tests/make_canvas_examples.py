"""Makes each example's canvas form and thumbnail from its API form, and the README's screenshot.

    python tests/make_canvas_examples.py [NAME ...]

Run it after changing a node's inputs, a command's flags or a file in example_workflows/api: it also adds
new inputs and flags to tests/kept/interface.json. It needs ComfyUI and Chromium.
A node's `_meta.note` in the API form, which the server ignores, becomes a note on the canvas.
"""

import json
import math
import re
import sys
import tempfile
import uuid
from io import BytesIO
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from comfyui_h3.harness.server import start_server
from support import browser
from support.examples import EXAMPLES, NAMES, api_form
from support.interface import record
from support.layout import TITLE, arrange

SCREENSHOT = EXAMPLES.parent / "docs" / "images" / "canvas.png"
WINDOW = (1920, 1080)
DOWNLOADS = "https://huggingface.co/Comfy-Org/MiniMax-H3/resolve/main"
FOLDERS = {
    r"minimax_h3_(fl2va|ref2va)_\w+": "diffusion_models",
    r"qwen3vl_32b_minimax_h3_\w+": "text_encoders",
    r"minimax_h3_(video|audio)_vae_\w+": "vae",
    r"minimax_h3_.*turbo.*_comfyui_bf16": "loras",
}

# Adds the notes, and gives each node its least size with room for its text and its picture.
_PREPARE = """([prompt, notes]) => {
    // An input that the API form gives no value may still hold the last example's.
    for (const node of app.graph.nodes) {
        for (const {name, value} of LiteGraph.createNode(node.type).widgets ?? []) {
            const given = prompt[node.id].inputs[name];
            const widget = node.widgets.find((other) => other.name === name);
            if (widget && (given === undefined || Array.isArray(given))) widget.value = value;
        }
    }
    for (const text of notes) {
        const note = LiteGraph.createNode("MarkdownNote", "About");
        app.graph.add(note);
        note.widgets[0].value = text;
    }
    for (const node of app.graph.nodes) {
        const widgets = node.widgets ?? [], [width, height] = node.computeSize();
        // Run then gives the API form's very clip, and an interrupted render can resume.
        for (const widget of widgets) if (widget.name === "control_after_generate") widget.value = "fixed";
        const texts = widgets.filter(({type}) => type === "customtext" || type === "MARKDOWN");
        const paragraphs = texts.flatMap(({value}) => value.split("\\n"));
        const lines = paragraphs.reduce((sum, {length}) => sum + (Math.ceil(length / 60) || 1), 0);
        const isWide = texts.length || widgets.some(({value}) => `${value}`.length > 36);
        const room = Math.min(18 * lines, 400);
        const hasPicture = /^Load(Image|Video)/.test(node.type); // which may or may not have arrived yet
        node.setSize([Math.max(width, isWide ? 480 : 340), hasPicture ? 380 : height + room]);
    }
}"""


def draft(page, name):
    prompt = api_form(name)
    page.evaluate("() => app.clean()")
    browser.load_prompt(page, prompt)
    notes = [note for node in prompt.values() if (note := node.get("_meta", {}).get("note"))]
    page.evaluate(_PREPARE, [prompt, notes])
    workflow = browser.as_workflow(page) | {"id": str(uuid.uuid5(uuid.NAMESPACE_URL, f"h3pack/{name}"))}
    workflow["extra"].pop("ds", None)  # without a view of its own, it opens fitted to the window
    for node in workflow["nodes"]:
        if models := downloads(node):
            node["properties"]["models"] = models
    return workflow


def downloads(node):
    return [
        {"name": value, "url": f"{DOWNLOADS}/{folder}/{value}", "directory": folder}
        for value in node.get("widgets_values") or ()
        for pattern, folder in FOLDERS.items()
        if re.fullmatch(rf"{pattern}\.safetensors", str(value))
    ]


def show(page, workflow):
    """On a clean canvas: a node would otherwise get the picture of the last example's node of its id."""
    page.evaluate("() => app.clean()")
    browser.settle(page)
    browser.load_workflow(page, workflow)


def grow_to_fit(page, workflow):
    """The renderers draw a node at different sizes, and the layout must hold in both."""
    show(page, workflow)
    boxes = browser.node_boxes(page)
    for node in workflow["nodes"]:
        _, _, width, height = boxes[str(node["id"])]
        drawn = zip(node["size"], (width, height - TITLE), strict=True)
        node["size"] = [10 * math.ceil(max(lengths) / 10) for lengths in drawn]


def photograph(page, extent):
    """The graph alone, without the frontend's bars."""
    margin, left, top = 20, 80, 160
    width, height = (length + 2 * margin for length in extent)
    scale = min(1, (WINDOW[0] - left - margin) / width, (WINDOW[1] - top - 80) / height)
    page.evaluate(
        """([scale, offset]) => {
            Object.assign(app.canvas.ds, {scale, offset});
            app.canvas.setDirty(true, true);
        }""",
        [scale, [left / scale + margin, top / scale + margin]],
    )
    page.mouse.move(0, 0)
    browser.settle(page)
    area = {"x": left, "y": top, "width": width * scale, "height": height * scale}
    return Image.open(BytesIO(page.screenshot(clip=area))).convert("RGB")


def thumbnail(picture, name):
    """Square, as the template browser shows it, and named, since graphs look alike at that size."""
    square = ImageOps.pad(picture, (640, 640), color=picture.getpixel((2, 2)), centering=(0.5, 0.75))
    ImageDraw.Draw(square).text((320, 220), f"H3 {name.replace('_', ' ')}", "white", anchor="mm", font_size=64)
    return square


def make(page, names):
    browser.use_renderer(page, "classic")
    workflows = {name: draft(page, name) for name in names}
    for renderer in browser.RENDERERS:
        browser.use_renderer(page, renderer)
        for workflow in workflows.values():
            grow_to_fit(page, workflow)
    for name, workflow in workflows.items():
        extent = arrange(workflow)
        text = json.dumps(workflow, indent=2, ensure_ascii=False)
        (EXAMPLES / f"{name}.json").write_text(f"{text}\n", encoding="utf-8", newline="\n")
        show(page, workflow)
        thumbnail(photograph(page, extent), name).save(EXAMPLES / f"{name}.jpg", quality=80, optimize=True)
        if name == "tiny":
            browser.run_from_canvas(page)
            page.wait_for_function("document.querySelector('.lg-node video')?.readyState >= 2")
            SCREENSHOT.parent.mkdir(parents=True, exist_ok=True)
            picture = photograph(page, extent).quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=3)
            picture.save(SCREENSHOT, optimize=True)
        print(name)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as base,
        start_server(Path(base)) as server,
        browser.open_frontend(server.address, WINDOW) as page,
    ):
        record(server.get("object_info"))
        make(page, sys.argv[1:] or NAMES)
