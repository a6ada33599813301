"""Files between the browser and the server, in Chromium: downloads, uploads, a list's clips and a film's."""

import json
import re
import shutil
import uuid
from io import BytesIO
from urllib.request import urlopen
from zipfile import ZipFile

import av
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film, save_film
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.graphs import clip_graph, node, saving_video
from comfyui_h3.harness.media_files import footage, tone, write_video
from support import browser
from support.canvas import IDS, SLOWLY, Node, load_nodes
from support.interface import KEPT

pytestmark = pytest.mark.slow

FILM = Film((Segment(random_latents(96, 64, 5)),), settings={"prompt": "A kite.", "seed": 2**63 + 1})
TRACKER = "app.extensionManager.workflow.activeWorkflow.changeTracker"
SOURCES = {"samples": ["film", 0], "vae": ["loader", 2], "audio_vae": ["loader", 3]}


@pytest.fixture(scope="module", autouse=True)
def inputs(server):
    before = set((server.base / "input").iterdir())
    save_film(FILM, server.base / "input/short.h3latent")
    for kept in KEPT.glob("*.h3latent"):  # with five choices, a list has a search box
        shutil.copy(kept, server.base / "input" / f"kept_{kept.name}")
    yield
    for path in set((server.base / "input").iterdir()) - before:  # the server is other modules' too
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def show(page, graph, *shown):
    """Opens an API prompt with these of its nodes side by side in view, and gives them."""
    ids = {name: str(next(IDS)) for name in graph}
    prompt = {}
    for name, each in graph.items():
        links = {key: [ids[link[0]], link[1]] for key, link in each["inputs"].items() if isinstance(link, list)}
        prompt[ids[name]] = node(each["class_type"], **each["inputs"] | links)
    browser.load_prompt(page, prompt)
    page.evaluate(
        """shown => {
            for (const node of app.graph.nodes) {
                const place = shown.indexOf(String(node.id));
                node.setPos(place < 0 ? 3000 : 100 + 380 * place, 190);
                node.setSize([360, node.size[1]]);
            }
            Object.assign(app.canvas.ds, {scale: 0.7, offset: [0, 0]});
            app.canvas.setDirty(true, true);
        }""",
        [ids[name] for name in shown],
    )
    undo_steps(page)
    return [Node(page, ids[name]) for name in shown]


def undo_steps(page):
    browser.settle(page)
    return page.evaluate(f"() => ({TRACKER}.captureCanvasState(), {TRACKER}.undoQueue.length)")


def panel(of):
    """The locator of a node's panel, once it has one."""
    find = "id => app.graph.getNodeById(id).widgets.find(({name}) => name === 'h3pack_panel')?.element"
    of.page.wait_for_function(find, arg=of.id, polling=100).evaluate("(box, id) => box.dataset.of = id", of.id)
    return of.page.locator(f'.h3pack-panel[data-of="{of.id}"]')


def click_widget(of, name):
    browser.settle(of.page)
    row, label = of.js(
        "const row = node.widgets.findIndex(({name}) => name === value); return [row, node.widgets[row].label]",
        name,
    )
    if of.is_classic:
        of.click(row, "middle")
    elif name.startswith("h3pack_"):
        of.element.get_by_role("button", name=label, exact=True).click()
    else:
        of.element.get_by_role("combobox", name=name).click()


def pick(of, name, choice):
    click_widget(of, name)
    if of.is_classic:
        of.page.locator(".litecontextmenu input").fill(choice)
        of.page.locator(".litecontextmenu").get_by_text(choice, exact=True).click()
    else:
        of.page.get_by_test_id("widget-select-default-search-input").fill(choice)
        of.page.get_by_role("option", name=choice, exact=True).click()
        expect(of.page.get_by_role("listbox")).to_have_count(0, **SLOWLY)
    assert of.queued[name] == choice


def download(of, suffix):
    with of.page.expect_download() as started:
        panel(of).get_by_role("link").filter(has_text=f"{suffix} (").click()
    return started.value.suggested_filename, started.value.path().read_bytes()


def upload(to, button, path, message):
    with to.page.expect_file_chooser() as opened:
        click_widget(to, f"h3pack_{button}")
    opened.value.set_files(path)
    toasts = to.page.get_by_test_id("toast")
    expect(toasts.filter(has_text=message)).to_be_visible(**SLOWLY)
    to.page.evaluate("app.extensionManager.toast.dismissAll()")
    expect(toasts).to_have_count(0, **SLOWLY)


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def unzipped(data):
    with ZipFile(BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def await_loaded(locator, property):
    locator.page.wait_for_function(f"shown => shown.{property} > 0", arg=locator.element_handle(), polling=100)


def test_each_export_shows_in_the_last_ones_place_and_downloads_whole(server, canvas):
    folder = server.base / "output" / uuid.uuid4().hex
    graph = {
        "loader": clip_graph()["loader"],
        "film": node("H3PackLoadLatent", file="input/short.h3latent"),
        "export": node(
            "H3PackExport", **SOURCES, filename_prefix=f"{folder.name}/片 #1", format="png (numbered frames)"
        ),
    }
    (export,) = show(canvas, graph, "export")
    before, steps = export.queued, undo_steps(canvas)
    browser.run_from_canvas(canvas, may_be_cached=True)
    notes = canvas.locator(".h3pack-notes", has_text="Saved as")
    expect(notes).to_be_visible(**SLOWLY)
    await_loaded(panel(export).locator("img"), "naturalWidth")
    browser.settle(canvas)
    name, data = download(export, "00001_.zip")
    assert name == "片 #1_00001_.zip" and unzipped(data) == contents(folder) and len(contents(folder)) == 5
    assert (export.queued, undo_steps(canvas)) == (before, steps)

    tall = export.height
    pick(export, "format", "wav (sound alone)")
    expect(notes).to_have_count(0, **SLOWLY)
    assert export.height < tall - 100  # the notes' room is given back
    browser.run_from_canvas(canvas, may_be_cached=True)
    await_loaded(panel(export).locator("audio"), "duration")
    assert panel(export).locator("img").count() == export.element.locator("img").count() == 0
    assert not export.js("return node.imgs?.length")

    pick(export, "format", "mov (ProRes 422 HQ)")
    browser.run_from_canvas(canvas, may_be_cached=True)
    assert download(export, ".mov") == ("片 #1_00003_.mov", (folder / "片 #1_00003_.mov").read_bytes())
    assert panel(export).locator("audio").count() == 0

    pick(export, "format", "otio (timeline, with ProRes shots)")
    browser.run_from_canvas(canvas, may_be_cached=True)
    files = unzipped(download(export, "00004_.zip")[1])
    assert files.items() <= contents(folder).items()
    assert sorted(files) == ["片 #1_00004_/片 #1_00004.otio", "片 #1_00004_/片 #1_00004_shot001.mov"]

    canvas.keyboard.press("ControlOrMeta+Z")  # the choice of format, and not the panel
    canvas.wait_for_function(
        "id => app.graph.getNodeById(id)?.widgets[1].value.startsWith('mov')", arg=export.id, polling=100
    )


def test_a_film_shows_its_clips_when_picked_and_one_just_saved_downloads_and_is_listed(server, canvas):
    name = uuid.uuid4().hex[:8]
    graph = {
        "film": node("H3PackLoadLatent", file="input/short.h3latent"),
        "save": node("H3PackSaveLatent", samples=["film", 0], filename_prefix=name, metadata=False),
    }
    load, save = show(canvas, graph, "film", "save")
    clips = panel(load).locator(".h3pack-clip")
    expect(clips).to_have_text([f"Clip 1 0.00–0.21 s · seed {2**63 + 1}A kite."], **SLOWLY)
    browser.run_from_canvas(canvas, may_be_cached=True)
    saved = server.base / f"output/{name}_00001_.h3latent"
    assert download(save, ".h3latent") == (saved.name, saved.read_bytes()) and not load_film(saved).settings

    listed = "([id, file]) => app.graph.getNodeById(id).widgets[0].options.values.includes(file)"
    canvas.wait_for_function(listed, arg=[load.id, f"output/{saved.name}"], polling=100)
    pick(load, "file", f"output/{saved.name}")
    expect(clips).to_have_text(["Clip 1 0.00–0.21 s"], **SLOWLY)

    steps = undo_steps(canvas)
    pick(load, "file", "input/film.h3latent")
    expect(clips).to_have_text(["Clip 1 0.00–0.92 s", "Clip 2 0.92–1.83 s · cut"], **SLOWLY)
    sources = [picture.get_attribute("src") for picture in clips.locator("img").all()]
    first, second = (np.array(Image.open(urlopen(source))) for source in sources)
    assert first.shape == second.shape == (4, 6, 3) and (first != second).any()
    expect(clips.last).to_be_in_viewport(ratio=0.9, **SLOWLY)
    assert undo_steps(canvas) == steps + 1 and load.queued == {"file": "input/film.h3latent"}


def test_uploaded_latents_are_picked_and_replace_none(server, canvas, tmp_path):
    own = tmp_path / f"{uuid.uuid4().hex[:8]} 片.h3latent"
    shutil.copy(KEPT / "loop_v2.h3latent", older := server.base / "input" / own.name)
    shutil.copy(KEPT / "film_v1.h3latent", own)
    (load,) = load_nodes(canvas, ("H3PackLoadLatent", "input/absent.h3latent"))
    expect(panel(load)).to_contain_text("This file is not on the server.", **SLOWLY)
    upload(load, "uploadLatents", own, f"The server already has {own.name}, which stays as it is.")
    assert load.queued == {"file": f"input/{own.stem} (1).h3latent"}
    assert older.read_bytes() == (KEPT / "loop_v2.h3latent").read_bytes()
    expect(panel(load).locator(".h3pack-prompt")).to_have_text(["A kite.", "A kite. 风筝"], **SLOWLY)

    limit = server.get("features")["max_upload_size"]
    with (large := tmp_path / "long.h3latent").open("wb") as file:
        file.truncate(limit + 2**20)
    upload(
        load, "uploadLatents", large, "long.h3latent has 101 MB, and this server takes files of up to 100 MB."
    )
    assert not (server.base / "input/long.h3latent").exists()


@pytest.mark.parametrize("kind", ["H3PackFinetune", "H3PackTrain"])
def test_a_folder_arrives_whole_beside_an_older_one_or_not_at_all(server, canvas, tmp_path, kind):
    own = tmp_path / f"狗 {uuid.uuid4().hex[:8]}"
    (own / "more").mkdir(parents=True)
    for name in "a.png", "a.txt", "more/a.png", "more/a.txt", "rows.jsonl":
        (own / name).write_text(f"The new {name}")
    (older := server.base / "input" / own.name).mkdir()
    (older / "a.txt").write_text("The old caption")
    expected = contents(own)
    (own / "a_cache.safetensors").write_text("Of another trainer")
    (trainer,) = load_nodes(canvas, (kind,))
    trainer.js("app.canvas.ds.scale = 0.6; app.canvas.setDirty(true, true)")
    button, choice = ("uploadFolder", "") if kind == "H3PackFinetune" else ("uploadListFolder", "/rows.jsonl")
    before = trainer.queued

    def fill_the_disk(route):
        sent.append(route)
        route.fulfill(status=500) if len(sent) == 3 else route.fallback()

    sent = []
    canvas.route("**/upload/image", fill_the_disk)
    upload(trainer, button, own, "The server did not store")
    canvas.unroute("**/upload/image")
    assert list(older.parent.glob(f"{own.name}*")) == [older] and trainer.queued == before

    upload(trainer, button, own, f"Yours is uploaded as {own.name}.2. Caches and weights are not uploaded (1).")
    assert contents(older.with_name(f"{own.name}.2")) == expected
    assert contents(older) == {"a.txt": b"The old caption"}
    assert trainer.queued == before | {"dataset": f"{own.name}.2{choice}"}


def test_an_uploaded_list_of_three_prompts_and_two_seeds_shows_six_clips_side_by_side(server, canvas, tmp_path):
    prompts = ["A kite.", "A <b>bold</b> boat.", "一只狗。"]
    (own := tmp_path / f"{uuid.uuid4().hex[:8]}.txt").write_text("\n".join(prompts), encoding="utf-8")
    graph = clip_graph(
        shots=node("H3PackPromptList", file="the prompts below", prompts="", seeds="4, 9"),
        shot={"num_frames": 5},
        text={"prompt": ["shots", 0]},
        sampler={"seed": ["shots", 1], "steps": 1},
        probe=None,
        **saving_video(),
    )
    shots, decode, _ = show(canvas, graph, "shots", "decode", "save")
    upload(shots, "uploadList", own, f"Uploaded as {own.name}.")
    assert shots.queued == {"file": own.name, "prompts": "", "seeds": "4, 9"}
    assert shots.js("return node.serialize().widgets_values") == [own.name, "", "4, 9"]
    browser.run_from_canvas(canvas, may_be_cached=True)

    tiles = panel(decode).locator("figure")
    made = [(prompt, seed) for prompt in prompts for seed in (4, 9)]
    expect(tiles).to_have_text(
        [f"{n}. Seed {seed} ⚠ see the warnings{prompt}" for n, (prompt, seed) in enumerate(made, 1)], **SLOWLY
    )
    for video, (prompt, seed) in zip(tiles.locator("video").all(), made, strict=True):
        await_loaded(video, "videoWidth")
        with av.open(BytesIO(canvas.request.get(video.evaluate("video => video.src")).body())) as file:
            settings = json.loads(file.metadata["h3pack"])
        assert (settings["prompt"], settings["seed"]) == (prompt, seed)
    for tile in tiles.all():
        expect(tile).to_be_in_viewport(ratio=0.9, **SLOWLY)
    tops = tiles.evaluate_all("tiles => tiles.map((tile) => tile.offsetTop)")
    assert tops[0] == tops[1] < tops[2] == tops[3] < tops[4] == tops[5]

    panel(decode).get_by_role("button", name="Play all").click()
    assert tiles.locator("video").evaluate_all("all => all.map(({paused}) => paused)") == [False] * 6
    panel(decode).get_by_role("button", name="Pause all").click()
    panel(decode).get_by_role("button", name="Full screen").click()
    canvas.wait_for_function("document.fullscreenElement?.querySelectorAll('video').length === 6", polling=100)
    panel(decode).get_by_role("button", name="Full screen").click()
    canvas.mouse.move(1000, 600)  # or it rests on a workflow's tab, whose preview then covers Run
    canvas.wait_for_function("!document.fullscreenElement", polling=100)


def test_decode_gives_the_loudness_of_an_inpainted_videos_own_sound(server, canvas):
    sound = tone(22 / 24)
    write_video(server.base / "input/heard.mp4", footage(22), sound=sound)
    graph = clip_graph(
        video=node("LoadVideo", file="heard.mp4"),
        mask=node("LoadImage", image="painted_frame.png"),
        edit=node(
            "H3PackEdit",
            shot=["shot", 0],
            video=["video", 0],
            mask=["mask", 1],
            start_time=0,
            end_time=0,
            keep="neither",
        ),
        text={"shot": ["edit", 0]},
        sampler={"steps": 1},
        probe=None,
        **saving_video(),
    )
    (decode,) = show(canvas, graph, "decode")
    browser.run_from_canvas(canvas, may_be_cached=True)
    notes = canvas.locator(".h3pack-notes", has_text="Levels:")
    expect(notes).to_be_visible(**SLOWLY)
    loudness = float(re.search(r"loudness (\S+) dB", notes.text_content())[1])
    assert loudness == pytest.approx(10 * np.log10(np.square(sound).mean()), abs=0.3)
    assert decode.js("return node.widgets.every(({name}) => name !== 'h3pack_panel')")  # one clip is no list
