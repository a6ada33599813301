"""What the templates' notes tell a user to do, done with the mouse: paint, loop, remove a clip, and train."""

import re
import uuid

import av
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from comfyui_h3.h3.pipeline.deliver.latent_file import load_film
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.harness import graphs
from comfyui_h3.harness.media_files import footage, tone, write_video
from support import browser
from support.canvas import IDS, Node
from support.compare import distance
from support.examples import api_form, canvas_form, example_models, shrunk  # noqa: F401
from support.loras import random_dit, random_lora, write_lora
from support.training import read_lines, write_clips

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("example_models")]

PATIENTLY = {"timeout": browser.PATIENCE_MS}
EDITOR_LAYERS = "#maskEditorCanvasContainer canvas"
IS_PAINTED = """(layers) => {
    const mask = document.querySelectorAll(layers)[2];
    return mask.getContext("2d").getImageData(16, 16, 1, 1).data[3] > 0;
}"""


def open_small(page, name, changes=None):
    """Opens a template at a size for tests, with these inputs changed in the nodes of these ids."""
    prompt = shrunk(api_form(name))
    for key, inputs in (changes or {}).items():
        prompt[key]["inputs"] |= inputs
    browser.load_workflow(page, canvas_form(name) | {"id": str(uuid.uuid4())})
    browser.set_values(page, prompt)


def look_at(page, key):
    node = Node(page, key)
    node.js("app.canvas.ds.scale = 0.7; app.canvas.centerOnNode(node); app.canvas.setDirty(true, true)")
    browser.settle(page)
    return node


def press(node, name):
    """Clicks a button, a switch or a list."""
    row, label = node.js(
        "const row = node.widgets.findIndex(({name}) => name === value); return [row, node.widgets[row].label]",
        name,
    )
    if node.is_classic:
        node.click(row, "middle")
    else:
        control = "button:not([data-part=widget-stepper])"
        named = node.page.get_by_text(label or name, exact=True)
        node.element.get_by_test_id("node-widget").filter(has=named).locator(control).first.click()


def choose(node, name, choice):
    press(node, name)
    if node.is_classic:
        node.page.locator(".litecontextmenu").get_by_text(choice, exact=True).click()
    else:
        node.page.get_by_role("option", name=choice, exact=True).click()


def run(server, page, expected="execution_success"):
    """Presses Run, and returns what each node gave, with those from the cache."""
    browser.run_from_canvas(page, expected, may_be_cached=True)
    job = page.evaluate("ending.prompt_id")
    # The server writes its history after it has announced the end.
    while job not in (history := server.get(f"history/{job}")):
        browser.settle(page)
    return history[job]["outputs"]


def expect_note(page, words):
    expect(page.locator(".h3pack-notes", has_text=words)).to_be_visible(**PATIENTLY)


def frames_of(path):
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]).astype(float)


def saved_video(server, outputs):
    (file,) = outputs["7"]["images"]
    return server.base / "output" / file["subfolder"] / file["filename"]


def saved_film(server, outputs, key):
    return load_film(server.base / outputs[key]["notes"][0].removeprefix("Saved as "))


def paint_the_top_left(page):
    """Drags the brush in the first 32×32 pixels of a 96×64 picture, in the mask editor, and saves."""
    page.get_by_test_id("pointer-zone").hover()  # which is there once the editor is ready
    browser.settle(page)
    box = page.locator(EDITOR_LAYERS).first.bounding_box()
    scale = box["width"] / 96
    page.mouse.move(box["x"] + 15 * scale, box["y"] + 16 * scale)
    page.mouse.down()
    page.mouse.move(box["x"] + 17 * scale, box["y"] + 16 * scale, steps=4)
    page.mouse.up()
    page.wait_for_function(IS_PAINTED, arg=EDITOR_LAYERS, polling=100)
    leave_the_editor(page, "Save")


def leave_the_editor(page, button):
    page.get_by_role("dialog").get_by_role("button", name=button).click()
    page.get_by_test_id("mask-editor-root").wait_for(state="detached")


def test_inpaint_opens_a_frame_of_its_video_to_paint_on_and_edits_only_there(server, canvas):
    open_small(canvas, "inpaint", {"9": {"start_time": 0.5}, "10": {"image": "not painted yet.png"}})
    edit = look_at(canvas, "9")
    press(edit, "h3pack_paint")
    paint_the_top_left(canvas)
    prompt = browser.as_prompt(canvas)
    assert prompt.keys() == api_form("inpaint").keys()

    source = frames_of(server.base / "input/clip.mp4")
    with Image.open(
        server.base / "input" / prompt["10"]["inputs"]["image"].removesuffix(" [input]")
    ) as painted:
        shown = np.asarray(painted.convert("RGB"))
    assert np.abs(source - shown).mean((1, 2, 3)).argmin() == 12

    outputs = run(server, canvas)
    expect_note(canvas, "17% in whole rows of 32×32 pixels. The sound is kept.")  # and not that it is grey
    change = np.abs(frames_of(saved_video(server, outputs)) - source)[12:]
    assert change[:, :32, :32].mean() > 5 * change[:, :, 48:].mean()

    press(edit, "h3pack_paint")  # again, to go on painting
    canvas.get_by_test_id("pointer-zone").wait_for()
    assert canvas.evaluate(IS_PAINTED, EDITOR_LAYERS)
    leave_the_editor(canvas, "Cancel")

    browser.set_values(canvas, {"9": {"inputs": {"start_time": 0}}})
    press(edit, "h3pack_paint")  # on another frame, which must not cost the first mask
    canvas.get_by_test_id("pointer-zone").wait_for()
    leave_the_editor(canvas, "Cancel")
    assert browser.as_prompt(canvas)["10"]["inputs"]["image"] == prompt["10"]["inputs"]["image"]


def test_painting_wires_its_own_picture_where_there_is_none_and_says_when_it_has_no_frame(canvas):
    open_small(canvas, "retake", {"9": {"start_time": 60}})
    edit = look_at(canvas, "9")
    press(edit, "h3pack_paint")
    expect(canvas.get_by_text("clip.mp4 gives no frame at 60 s.").first).to_be_visible(**PATIENTLY)
    canvas.evaluate("app.extensionManager.toast.dismissAll()")  # or it would cover a later test's buttons
    assert browser.as_prompt(canvas).keys() == api_form("retake").keys()

    browser.set_values(canvas, {"9": {"inputs": {"start_time": 0}}})
    press(edit, "h3pack_paint")
    canvas.get_by_test_id("pointer-zone").wait_for()
    leave_the_editor(canvas, "Cancel")
    prompt = browser.as_prompt(canvas)
    loader, output = prompt["9"]["inputs"]["mask"]
    assert output == 1 and prompt[loader]["inputs"]["image"].startswith("clip_frame")


def test_switching_on_loop_in_retake_makes_a_loop(server, canvas):
    path = server.base / "input/five seconds.mp4"
    if not path.exists():
        write_video(path, footage(120, 32, 32), sound=tone(5))
    shot = {"width": 32, "height": 32, "num_frames": 124}
    open_small(canvas, "retake", {"2": shot, "8": {"file": path.name}, "9": api_form("retake")["9"]["inputs"]})
    press(look_at(canvas, "9"), "loop")
    outputs = run(server, canvas)
    expect_note(canvas, re.compile("across the join.*2 to 4 s does not run across", re.DOTALL))
    change = np.abs(frames_of(saved_video(server, outputs)) - frames_of(path)).mean((1, 2, 3))
    assert min(change[0], change[-1]) > 3 * change[48:72].max()


def test_redos_note_removes_a_clip_and_bypassing_redo_keeps_the_film_with_nothing_sampled(server, canvas):
    def clips_saved():
        outputs = run(server, canvas)
        assert not outputs.keys() & {"3", "4", "5"}
        assert saved_video(server, outputs).exists()
        return [segment.latents for segment in saved_film(server, outputs, "10").segments]

    first, second = (segment.latents for segment in load_film(server.base / "input/film.h3latent").segments)
    changes = {"3": {"prompt": f"Never encoded, take {next(IDS)}."}}  # so that the cache cannot hold it either
    open_small(canvas, "redo", changes)
    choose(look_at(canvas, "13"), "action", "remove")
    Node(canvas, "8").bypass()
    assert distance(clips_saved(), [first]) == 0

    open_small(canvas, "redo", changes)
    redo = look_at(canvas, "12")
    canvas.mouse.click(*redo.js("return app.canvasPosToClientPos([node.pos[0] + 200, node.pos[1] - 15])"))
    canvas.keyboard.press("ControlOrMeta+b")
    look_at(canvas, "13")
    assert distance(clips_saved(), [first, second]) == 0
    expect_note(canvas, "the film stays as it is")


def test_film_with_shorter_shots_is_refused_for_its_trim_before_anything_is_sampled(server, canvas):
    open_small(canvas, "film", {"5": {"seed": next(IDS)}, "6": api_form("film")["6"]["inputs"]})
    look_at(canvas, "5")
    canvas.evaluate("""() => {
        window.progressed = [];
        app.api.addEventListener("progress", ({detail}) => progressed.push(detail.node));
    }""")
    for _ in range(2):  # the second time, all that leads to the sampler is cached
        assert not run(server, canvas, "execution_error").keys() & {"5", "10"}
        expect_note(canvas, "The film would last 3.667 s, so it cannot be trimmed to 30 s.")
    assert "5" not in canvas.evaluate("progressed")


def test_the_loras_of_two_fine_tunes_are_told_apart(server, canvas, tiny):
    graph = graphs.clip_graph(probe=None, sampler={"model": ["dog", 0], "steps": 1})
    graph["keep"] = graphs.node("H3PackSaveLatent", samples=["sampler", 0], filename_prefix="latents/two")
    dit = random_dit(CheckpointFolder(tiny).dit().config)
    for seed, (name, model) in enumerate([("cat", "loader"), ("dog", "cat")]):
        (folder := server.base / "output/loras" / name).mkdir(parents=True, exist_ok=True)
        if not any(folder.iterdir()):
            write_lora(folder / "lora.safetensors", random_lora(dit, only="mlp", seed=seed))
        graph[name] = graphs.node(
            "H3PackLora", model=[model, 0], lora_name=f"{name}/lora.safetensors", strength=1
        )
    browser.load_prompt(canvas, graph)
    settings = saved_film(server, run(server, canvas), "keep").settings
    assert settings["loras"] == [["cat/lora.safetensors", 1], ["dog/lora.safetensors", 1]]
    for name in "cat", "dog":
        look_at(canvas, name)
        expect_note(canvas, f"{name}/lora.safetensors: applied")


def curve(page, name):
    """The points of a curve of the plot, once it has two or more."""
    line = page.locator(f'.h3pack-plot [data-curve="{name}"][points*=" "]')
    line.wait_for(state="attached")
    expect(page.locator(".h3pack-plot svg")).to_be_visible(**PATIENTLY)
    return [tuple(map(float, point.split(","))) for point in line.get_attribute("points").split()]


def test_a_fine_tune_names_a_misnamed_caption_first_and_then_shows_its_progress(server, canvas):
    name = f"misnamed_{next(IDS)}"
    clips = write_clips(server.base / "input" / name)
    (clips / "1.txt").rename(clips / "one.txt")
    inputs = {"diffusion_model": graphs.TINY, "dataset": name, "run_name": name, "iterations": 100_000}
    # It saves only its first iteration, so all else on the node is live.
    inputs |= dict.fromkeys(("save_every", "keep_every", "sample_every"), 100_000)
    open_small(canvas, "finetune", {"8": inputs | {"sample_steps": 1}})
    node = look_at(canvas, "8")
    run(server, canvas, "execution_error")
    expect_note(canvas, re.compile(r"1\.png: it has no caption.* check their names: one\.txt"))

    browser.set_values(canvas, {"8": {"inputs": {"caption": "A boat."}}})
    canvas.evaluate("""() => {
        window.isStopped = false;
        app.api.addEventListener("execution_interrupted", () => (isStopped = true), {once: true});
    }""")
    canvas.get_by_test_id("queue-button").click()
    try:
        expect_note(canvas, re.compile(r"Iteration \d\d+ of 100000, with \d+:\d\d(:\d\d)? left"))
        notes = [line for line in node.notes if not line.startswith("Iteration")]
        assert notes[0].startswith("Warning") and [line for line in notes if "one.txt" in line] == notes[:1]
        assert len({y for _, y in curve(canvas, "loss")}) > 2
        canvas.get_by_role("button", name="Cancel current run").click()
        canvas.wait_for_function("isStopped", polling=200)
    finally:
        server.post("interrupt", {})
    expect_note(canvas, "which is saved")


def test_the_train_node_shows_its_plot_once_also_from_the_cache_and_names_run_name(server, page):
    name = f"plotted_{next(IDS)}"
    inputs = {"8": {"iterations": 3, "run_name": name}}

    def run_and_see_the_plot():
        node = look_at(page, "8")
        expect(page.locator(".h3pack-plot")).to_have_text("The plot appears here.")
        browser.run_from_canvas(page)  # with no message held back, since the plot needs no order among them
        rewards = [row["reward"] for row in read_lines(server.base / f"output/loras/{name}/metrics.jsonl")]
        heights = [-y for _, y in curve(page, "reward")]
        assert len(heights) == 3 and np.corrcoef(heights, rewards)[0, 1] == pytest.approx(1)
        assert not node.js("return node.imgs?.length") and not node.element.locator("img").count()
        return node

    browser.use_renderer(page, "nodes2")
    open_small(page, "train", inputs)
    run_and_see_the_plot()
    server.run(browser.as_prompt(page))  # the first run changed its checkpoint, so this is the one to be cached
    for renderer in browser.RENDERERS:
        page.reload()
        browser.await_frontend(page)
        browser.use_renderer(page, renderer)
        open_small(page, "train", inputs)
        page.evaluate(
            "app.api.addEventListener('execution_cached', ({detail}) => (window.cached = detail.nodes))"
        )
        node = run_and_see_the_plot()
        assert "8" in page.evaluate("cached")

    browser.set_values(page, {"8": {"inputs": {"learning_rate": 0.005}}})
    browser.run_from_canvas(page, "execution_error")
    assert "run_name" in node.notes[0]
