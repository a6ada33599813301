"""The pack's scripts on the real frontends, in both renderers. One file, so that one page load serves all."""

import re
from functools import partial

import pytest
from playwright.sync_api import expect

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.diffusion.geometry import check_frames
from support import browser
from support.canvas import IDS, SLOWLY, Node, load_nodes
from support.frontend import PROMPT_ID, serve_frontend


@pytest.fixture(scope="module", params=browser.FRONTENDS)
def page(request):
    with serve_frontend() as address, browser.open_frontend(address, request.param, (1000, 600)) as page:
        yield page


@pytest.fixture(scope="module", params=browser.RENDERERS)
def load(request, page):
    browser.use_renderer(page, request.param)
    return partial(load_nodes, page)


def length(node):
    return node.label, node.queued["num_frames"]


def queue(page):
    page.evaluate("async () => { await app.queuePrompt(0); await new Promise((resume) => setTimeout(resume)) }")


def tell(page, kind, **detail):
    """Delivers a message of the server's about the job."""
    page.evaluate(
        "([kind, detail]) => app.api.dispatchCustomEvent(kind, detail)",
        [kind, {"prompt_id": PROMPT_ID} | detail],
    )


def run(page, notes):
    """Queues the graph, and has the node of each id end with its notes."""
    queue(page)
    for key, lines in notes.items():
        tell(page, "executed", node=str(key), output={"notes": lines})


def fail(page, key, message):
    queue(page)
    error = {"exception_message": f"{message}\n", "exception_type": "H3Error", "traceback": ["File ..."]}
    tell(page, "execution_error", node_id=str(key), node_type="H3PackShot", executed=[], **error)


def test_a_typed_count_lands_on_the_grid_and_shows_its_seconds(load):
    (shot,) = load(("H3PackShot", 124))
    assert shot.label == "num_frames (5.17 s)"
    for typed, frames, meaning in [("200", 192, "(8.00 s)"), ("0", 5, "(still)"), ("9999", 1450, "⚠ use 362")]:
        shot.type(typed)
        assert length(shot) == (f"num_frames {meaning}", frames)


def test_an_arrow_brings_an_off_grid_count_back(load):
    (shot,) = load(("H3PackShot", 125))
    shot.click(0, "up")
    assert length(shot) == ("num_frames (5.88 s)", 141)


def test_every_node_of_ours_gets_the_grid_and_no_other_does(load):
    """One without the switch, as H3 Fine-tune is, takes any length on the grid."""
    ours, stranger = load(("H3PackOther", 124), ("Stranger", 124))
    ours.type("50")
    stranger.type("50")
    assert length(ours) == ("num_frames (2.33 s, untrained)", 56)
    assert length(stranger) == ("num_frames", 50)


def test_a_loaded_count_is_flagged_and_kept(load):
    meanings = {120: "⚠ use 107 or 124", 90: "⚠ use 107", 0: "⚠ use 107", 362: "(15.08 s)"}
    shots = load(*(("H3PackShot", frames) for frames in meanings))
    assert list(map(length, shots)) == [(f"num_frames {text}", n) for n, text in meanings.items()]


def test_a_count_in_an_api_file_is_flagged_and_kept(page, load):
    shot = Node(page, next(IDS))
    browser.load_prompt(page, {str(shot.id): {"class_type": "H3PackShot", "inputs": {"num_frames": 120}}})
    assert length(shot) == ("num_frames ⚠ use 107 or 124", 120)


@pytest.mark.parametrize("page", [browser.FRONTENDS[0]], indirect=True)
@pytest.mark.parametrize("allowed", [False, True])
def test_the_flag_marks_just_what_the_server_refuses_and_suggests_what_it_takes(page, allowed):
    def is_refused(frames):
        try:
            check_frames(frames, allowed)
        except H3Error:
            return True
        return False

    counts = list(range(-20, 1500))
    labels = page.evaluate(
        """async ([counts, allowed]) => {
            const {describe} = await import("/extensions/ComfyUI-H3-Pack/frames.js");
            return counts.map((frames) => describe(frames, allowed));
        }""",
        [counts, allowed],
    )
    assert ["⚠" in label for label in labels] == list(map(is_refused, counts))
    suggested = {int(count) for label in labels if "⚠" in label for count in re.findall(r"\d+", label)}
    assert suggested and not any(map(is_refused, suggested))


def test_the_switches_change_what_a_count_means(load):
    (shot,) = load(("H3PackShot", 22, False, False))
    assert shot.label == "num_frames ⚠ use 107"
    shot.click(1, "middle")
    assert shot.label == "num_frames (0.92 s, untrained)"
    shot.click(2, "middle")
    assert shot.label == "num_frames (the sound decides)"


def test_a_linked_count_shows_no_seconds(page, load):
    source, shot = load(("Stranger", 22), ("H3PackShot", 124))
    source.feed(shot, "num_frames")
    assert shot.label == "num_frames"
    browser.load_workflow(page, browser.as_workflow(page))
    assert shot.label == "num_frames"
    shot.js("node.disconnectInput('num_frames')")
    assert shot.label == "num_frames (5.17 s)"


@pytest.mark.parametrize("depth", [1, 2])
def test_a_promoted_count_snaps_and_shows_its_seconds(page, load, depth):
    (host,) = load(("H3PackShot", 120))
    for _ in range(depth):
        host = host.wrap("num_frames", "length_from_soundtrack")
    assert length(host) == ("num_frames ⚠ use 107 or 124", 120)
    host.type("130")
    assert length(host) == ("num_frames (5.17 s)", 124)
    saved = browser.as_workflow(page)
    assert "5.17" not in str(saved)
    browser.load_workflow(page, saved)
    host.click(0, "up")
    assert length(host) == ("num_frames (5.88 s)", 141)
    host.click(1, "middle")
    assert host.label == "num_frames (the sound decides)"


def test_a_promoted_side_snaps(load):
    host = load(("H3PackSide", 64))[0].wrap("width")
    host.type("100")
    assert (host.label, host.queued["width"]) == ("width", 96)


@pytest.mark.parametrize("is_promoted", [False, True])
def test_a_renamed_count_shows_one_figure(page, load, is_promoted):
    (shot,) = load(("H3PackShot", 158))
    shot = shot.wrap("num_frames") if is_promoted else shot
    shot.rename(lambda label: f"my {label}")
    assert shot.label == "my num_frames (6.58 s)"
    shot.type("243")
    assert shot.label == "my num_frames (10.13 s)"
    browser.load_workflow(page, browser.as_workflow(page))
    assert shot.label == "my num_frames (10.13 s)"


def test_a_file_name_takes_the_date_and_other_nodes_values(load):
    save, _ = load(("H3PackSave", "%date:yyyy%_%H3PackShot.num_frames%"), ("H3PackShot", 141))
    assert re.fullmatch(r"\d{4}_141", save.queued["filename_prefix"])


def test_notes_are_text_and_never_html(page, load):
    (shot,) = load(("H3PackShot", 124))
    notes = ["<Picture 1> is <b>猫.png</b> &amp; <img src=x onerror='window.ran = true'>", "A second line."]
    run(page, {shot.id: notes})
    assert shot.notes == notes
    assert page.locator(".h3pack-notes").locator("b, img").count() == 0


def test_notes_fit_on_the_node_and_give_their_room_back(page, load):
    shot, stranger = load(("H3PackShot", 124), ("Stranger", 1))
    box, bare = page.locator(".h3pack-notes"), shot.height
    run(
        page,
        {shot.id: ["A note that is long enough to wrap. " * 6, "The last line."], stranger.id: ["Not ours."]},
    )
    expect(box).to_have_count(1, **SLOWLY)
    page.wait_for_function(
        "box => box.clientHeight >= box.firstChild.offsetHeight", arg=box.element_handle(), **SLOWLY
    )
    bottom = shot.js("return app.canvasPosToClientPos([0, node.pos[1] - 30 + value])[1]", shot.height)
    last = box.get_by_text("The last line.").bounding_box()
    assert bottom - shot.height < last["y"] < last["y"] + last["height"] <= bottom
    run(page, {shot.id: ["Newer."]})
    assert shot.notes == ["Newer."]
    run(page, {shot.id: []})
    assert (shot.notes, shot.height) == ([], bare)


def test_notes_are_neither_saved_nor_queued(page, load):
    (shot,) = load(("H3PackShot", 141, True, False))
    prompt = browser.as_prompt(page)
    run(page, {shot.id: ["A note."]})
    assert shot.notes == ["A note."]
    assert browser.as_prompt(page) == prompt
    assert browser.as_workflow(page)["nodes"][0]["widgets_values"] == [141, True, False]


def test_a_note_goes_with_an_edit_and_comes_back_with_its_undo_at_the_same_size(page, load):
    (shot,) = load(("H3PackShot", 124))
    notes = ["A note of many words, which would wrap often."]
    run(page, {shot.id: notes})
    assert shot.notes == notes
    height = shot.height
    shot.click(0, "up")
    assert (shot.label, shot.notes) == ("num_frames (5.88 s)", [])
    shot.change("")  # Nodes 2.0 records an arrow's click only at the next one
    page.keyboard.press("ControlOrMeta+Z")
    page.wait_for_function("id => app.graph.getNodeById(id)?.widgets[0].value === 124", arg=shot.id, **SLOWLY)
    assert (shot.label, shot.notes, shot.height) == ("num_frames (5.17 s)", notes, height)

    # While a page reconnects or redraws, the box may be measured before it has its width.
    for width in "1px", "":
        page.locator(".h3pack-notes").evaluate("(box, width) => (box.style.width = width)", width)
        assert shot.height == height


def test_a_bypass_takes_the_notes_of_its_node_and_of_those_after_it(page, load):
    nodes = shot, first, second = load(("H3PackShot", 124), ("H3PackStep", 0), ("H3PackStep", 0))
    shot.feed(first, "shot")
    first.feed(second, "shot")
    run(page, {shot.id: ["Shot."], first.id: ["Reference 1."], second.id: ["Reference 2."]})
    assert [node.notes for node in nodes] == [["Shot."], ["Reference 1."], ["Reference 2."]]
    first.bypass()
    assert [node.notes for node in nodes] == [["Shot."], [], []]
    run(page, {second.id: ["Reference 1."]})
    assert [node.notes for node in nodes] == [["Shot."], [], ["Reference 1."]]
    tell(page, "execution_cached", nodes=[str(shot.id)])  # as when a file has changed
    assert [node.notes for node in nodes] == [["Shot."], [], []]


def test_a_note_that_arrives_after_an_edit_says_so(page, load):
    (shot,) = load(("H3PackShot", 124))
    queue(page)
    shot.click(0, "up")
    tell(page, "executed", node=str(shot.id), output={"notes": ["A note."]})
    assert shot.notes == ["From the last run:", "A note."]


def test_a_change_inside_a_subgraph_takes_the_notes_after_it_and_a_refusal_shows_outside(page, load):
    shot, step = load(("H3PackShot", 124), ("H3PackStep", 0))
    shot.feed(step, "shot")
    host = shot.wrap("num_frames")
    run(page, {step.id: ["A note."]})
    assert step.notes == ["A note."]
    host.click(0, "up")
    assert step.notes == []
    (inner,) = (key for key in browser.as_prompt(page) if ":" in key)
    fail(page, inner, "No.")
    assert host.notes == ["No."]
    assert host.js("return node.serialize().widgets_values") == [141]
    host.js("widget.value = 158; widget.callback(158)")
    host.change("")
    assert host.notes == []


def test_a_running_node_shows_its_status_and_notes_until_it_ends(page, load):
    (shot,) = load(("H3PackShot", 124))

    def say(status, *notes):
        tell(page, "h3pack.notes", node=str(shot.id), notes=notes, status=status)

    queue(page)
    say("Step 1.", "A note.")
    assert shot.notes == ["Step 1.", "A note."]
    tell(page, "execution_interrupted", node_id=str(shot.id), executed=[])
    assert shot.notes == ["A note."]
    say("Step 2.", "Another.")
    fail(page, shot.id, "No.")
    assert shot.notes == ["No.", "Another."]
    queue(page)
    say("Step 3.")
    shot.click(0, "up")
    assert shot.notes == ["Step 3."]
    tell(page, "executed", node=str(shot.id), output={"notes": ["The last."]})
    assert shot.notes == ["From the last run:", "The last."]
