"""A new user's first steps in Chromium, with an empty models folder: the `doctor` and `fast` templates."""

import re

import pytest
from playwright.sync_api import expect

from comfyui_h3.h3.weights.downloads import TURBO_LORA, USUAL_PARTS
from comfyui_h3.harness.server import start_server
from support import browser
from support.canvas import SLOWLY, Node
from support.host import require_comfyui

pytestmark = pytest.mark.slow
AWAIT_COPY = """() => {
    window.hasCopied = false;
    addEventListener("copy", () => (window.hasCopied = true), {capture: true, once: true});
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server of its own, since other tests leave model files in the shared one's folders."""
    require_comfyui()
    with start_server(tmp_path_factory.mktemp("new install")) as running:
        yield running


def clipboard(page):
    page.context.grant_permissions(["clipboard-read", "local-network-access"], origin=page.url)
    return page.evaluate("navigator.clipboard.readText()").replace("\r\n", "\n")


def test_the_doctor_names_the_files_and_its_buttons_copy_the_commands_and_the_report(server, canvas):
    def press(row, label):
        canvas.evaluate(AWAIT_COPY)
        if doctor.is_classic:
            doctor.click(row, "middle")
        else:
            doctor.element.get_by_role("button", name=label).click()
        canvas.wait_for_function("window.hasCopied", polling=50)
        return clipboard(canvas)

    browser.open_template(canvas, "doctor")
    doctor = Node(canvas, 1)
    browser.run_from_canvas(canvas, may_be_cached=True)  # it may end as quickly
    box = canvas.locator(".h3pack-notes", has_text="network agrees with ComfyUI's own")
    expect(box).to_contain_text("Files that H3 needs are missing: 4.", **SLOWLY)
    expect(box).to_be_visible(**SLOWLY)
    assert press(2, "Copy the download commands").splitlines() == [
        file.command for file in USUAL_PARTS.values()
    ]
    report = press(1, "Copy the report")
    assert report.startswith("H3 Pack ") and "Community License" in report and str(server.base) not in report
    assert doctor.queued == {"diffusion_model": "automatic"}


def test_fast_without_its_files_lists_each_once_with_its_folder_and_link(canvas):
    just_open = canvas.get_by_role("button", name="Just open")  # the frontend first offers the downloads
    canvas.add_locator_handler(just_open, lambda button: button.click(), times=1)
    browser.open_template(canvas, "fast")
    overlay = canvas.get_by_test_id("error-overlay")
    canvas.get_by_test_id("queue-button").click()

    for files in USUAL_PARTS.values(), [TURBO_LORA]:
        lines = [f"{file.name} is missing. Put it in models/{file.folder}, from {file.url}" for file in files]
        box = canvas.locator(".h3pack-notes", has_text=next(iter(files)).url)
        expect(box).to_have_text(re.compile(r"^\s*" + r"\s*".join(map(re.escape, lines)) + r"\s*$"), **SLOWLY)
    expect(overlay).to_contain_text("5 issues", **SLOWLY)

    canvas.get_by_test_id("error-overlay-see-errors").click()
    rows = canvas.get_by_test_id("missing-model-importable-rows").locator("> *")
    expect(canvas.get_by_text("Blocked last run")).to_be_visible(**SLOWLY)
    expect(rows).to_have_count(5, **SLOWLY)
    for file in *USUAL_PARTS.values(), TURBO_LORA:
        row = rows.filter(has_text=file.name)
        expect(row).to_contain_text(file.folder, **SLOWLY)
        expect(row.get_by_test_id("missing-model-download")).to_be_visible(**SLOWLY)
    canvas.get_by_role("button", name="Toggle properties panel").click()
    expect(rows).to_have_count(0, **SLOWLY)
