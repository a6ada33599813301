"""Makes each example's canvas form and thumbnail from its API form, and the README's screenshot.

    make examples [NAMES="tiny still"]

Run it after changing a node's inputs, a command's flags or a file in example_workflows/api: it also adds
new inputs and flags to tests/kept/interface.json. It needs ComfyUI and Chromium. `NAMES=--record` only
adds to that file, without Chromium.

The server ignores a node's `_meta` in the API form. Its `note` becomes a note on the canvas, and
js/templates.js shows `note_zh` and `title_zh` to those who read Chinese.
"""

import json
import math
import sys
import tempfile
import uuid
from io import BytesIO
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from comfyui_h3.h3.weights.downloads import IMAGE_LICENCE, LICENCE, PUBLISHED
from comfyui_h3.harness.server import start_server
from support import browser
from support.chain_layout import arrange_chain, is_chain
from support.current import FRONTEND
from support.examples import EXAMPLES, NAMES, api_form
from support.interface import record
from support.layout import CHINESE, TITLE, arrange

SCREENSHOT = EXAMPLES.parent / "docs" / "images" / "canvas.png"
SMALL_WINDOW, THUMBNAIL_WINDOW, SCREENSHOT_WINDOW = (640, 480), (1000, 800), (2200, 1200)
_LICENCE = f"({LICENCE})"
BEFORE_DOWNLOADING = {
    "en": f"The model files take **about 40 GB**. Read [MiniMax's licence]{_LICENCE} before you download them: "
    "it limits where and how they may be used. The `tiny` template needs none.",
    "zh": f"模型文件共 **约 40 GB**。下载前请先阅读 [MiniMax 的许可协议]{_LICENCE}：它对使用地区和用途有限制。"  # noqa: RUF001
    "`tiny` 模板无需下载。",
}
_IMAGE_LICENCE = f"({IMAGE_LICENCE})"
BEFORE_DOWNLOADING_H3_IMAGE = {
    "en": f" H3-Image's two files come under [a licence of their own]{_IMAGE_LICENCE}. Read that first too.",
    "zh": f"H3-Image 的两个文件另有[自己的许可协议]{_IMAGE_LICENCE}，也请先阅读。",  # noqa: RUF001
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
        const longest = Math.max(...widgets.map(({value}) => `${value}`.length));
        const least = node.type === "H3PackDoctor" ? 640 : longest > 45 ? 500 : longest > 36 ? 440 : 290;
        const room = Math.min(18 * lines, 400);
        const hasPicture = /^Load(Image|Video)/.test(node.type); // which may or may not have arrived yet
        node.setSize([Math.max(width, least), hasPicture ? 380 : height + room]);
    }
}"""

_SHOW_THE_MIDDLE = """() => new Promise((onseeked) => {
    const video = document.querySelector(".lg-node video");
    Object.assign(video, {onseeked, controls: false, currentTime: video.duration / 2});
})"""


def draft(page, name):
    prompt = api_form(name)
    page.evaluate("() => app.clean()")
    browser.load_prompt(page, prompt)
    notes = texts(prompt, "note")
    if any(downloads(node["inputs"].values()) for node in prompt.values()):
        notes[0] = {
            language: f"{text}\n\n{BEFORE_DOWNLOADING[language]}" for language, text in notes[0].items()
        }
    if any(
        "h3_image" in file["name"] for node in prompt.values() for file in downloads(node["inputs"].values())
    ):
        notes[0] = {
            language: text + BEFORE_DOWNLOADING_H3_IMAGE[language] for language, text in notes[0].items()
        }
    page.evaluate(_PREPARE, [prompt, [note["en"] for note in notes]])
    workflow = browser.as_workflow(page) | {"id": str(uuid.uuid5(uuid.NAMESPACE_URL, f"h3pack/{name}"))}
    # Without a view of its own, it opens fitted to the window.
    workflow["extra"] = {"frontendVersion": workflow["extra"]["frontendVersion"]}
    workflow["extra"]["h3pack_texts"] = notes + texts(prompt, "title")
    for node in workflow["nodes"]:
        if models := downloads(node.get("widgets_values") or ()):
            node["properties"]["models"] = models
    return workflow


def texts(prompt, key):
    metas = [node.get("_meta", {}) for node in prompt.values()]
    return [{"en": meta[key], "zh": meta[f"{key}_zh"]} for meta in metas if key in meta]


def downloads(values):
    files = [PUBLISHED[value] for value in values if str(value) in PUBLISHED]
    return [{"name": file.name, "url": file.url, "directory": file.folder} for file in files]


def show(page, workflow):
    """On a clean canvas: a node would otherwise get the picture of the last example's node of its id."""
    page.evaluate("() => app.clean()")
    browser.settle(page)
    browser.load_workflow(page, workflow)


def grow_to_fit(page, workflows):
    """A draft has the classic sizes. Each frontend's Nodes 2.0 has its own, and the layout must hold in all."""
    browser.use_renderer(page, "nodes2")
    for workflow in workflows:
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
    window = page.viewport_size
    scale = min(1, (window["width"] - left - margin) / width, (window["height"] - top - 80) / height)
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


def write(page, name, workflow):
    extent = arrange_chain(workflow) if is_chain(workflow) else arrange(workflow)
    titles = {item.get("title") for item in workflow["nodes"] + workflow["groups"]}
    workflow["extra"]["h3pack_texts"] += [{"en": en, "zh": zh} for en, zh in CHINESE.items() if en in titles]
    text = json.dumps(workflow, indent=2, ensure_ascii=False)
    (EXAMPLES / f"{name}.json").write_text(f"{text}\n", encoding="utf-8", newline="\n")
    show(page, workflow)
    thumbnail(photograph(page, extent), name).save(EXAMPLES / f"{name}.jpg", quality=80, optimize=True)
    if name == "tiny":
        browser.run_from_canvas(page)
        page.wait_for_function("document.querySelector('.lg-node video')?.readyState >= 2")
        page.evaluate(_SHOW_THE_MIDDLE)
        page.set_viewport_size(dict(zip(("width", "height"), SCREENSHOT_WINDOW, strict=True)))
        browser.settle(page)
        photograph(page, extent).save(SCREENSHOT, optimize=True)


def make(address, names):
    # Saved by the oldest frontend, whose files the later ones open.
    with browser.open_frontend(address, "installed", SMALL_WINDOW) as page:
        browser.use_renderer(page, "classic")
        workflows = {name: draft(page, name) for name in names}
        grow_to_fit(page, workflows.values())
    with browser.open_frontend(address, FRONTEND, THUMBNAIL_WINDOW) as page:
        grow_to_fit(page, workflows.values())
        for name in sorted(workflows, key="tiny".__eq__):  # last, since it runs and takes a larger window
            write(page, name, workflows[name])
            print(name, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as base, start_server(Path(base)) as server:
        record(server.get("object_info"))
        if sys.argv[1:] != ["--record"]:
            make(server.address, sys.argv[1:] or NAMES)
