"""ComfyUI's real frontend in Chromium."""

import os
import re
import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright

from .current import FRONTEND, frontend_folder
from .examples import NAMES

RENDERERS = ("classic", "nodes2")
# Users have the current one. The environment has that of the oldest ComfyUI.
FRONTENDS = (FRONTEND, pytest.param("installed", marks=pytest.mark.slow))
PATIENCE_MS = 1000 * int(os.environ.get("BROWSER_PATIENCE", 300))  # seconds; lower it while writing a test
_PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "chrome")
_NOT_LOCAL = re.compile(r"^https?://(?!127\.0\.0\.1:)")
_SHOWN_LANGUAGE = "document.querySelector('#vue-app').__vue_app__.config.globalProperties.$i18n.locale"
_HOLD_MESSAGES = """() => {
    const {api} = app, {queuePrompt, dispatchCustomEvent} = api, held = [];
    window.isAnswered = false;
    api.queuePrompt = (...given) => queuePrompt.apply(api, given).finally(() => (window.isAnswered = true));
    api.dispatchCustomEvent = (...message) => held.push(message);
    window.releaseMessages = () => {
        api.queuePrompt = queuePrompt;
        api.dispatchCustomEvent = dispatchCustomEvent;
        for (const message of held) api.dispatchCustomEvent(...message);
    };
}"""


def require_chromium():
    if named := os.environ.get("CHROMIUM"):
        assert shutil.which(named), f"CHROMIUM is {named}, which is not a program"
        return shutil.which(named)
    return next(filter(None, map(shutil.which, _PROGRAMS)), None) or pytest.skip(
        "no Chromium: put it on PATH, or set CHROMIUM"
    )


@contextmanager
def open_frontend(address, version, size=(1280, 800)):
    """A page with an empty canvas. It keeps its own settings, and an error in the pack's scripts fails it."""
    program, folder, errors = require_chromium(), frontend_folder(version), []
    settings = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False, "Comfy.EnableTooltips": False}
    with sync_playwright() as playwright:
        # Without a GPU, Chromium's emulated one costs several times the CPU of plain drawing.
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        page = browser.new_page(
            viewport={"width": size[0], "height": size[1]}, locale="en-US", reduced_motion="reduce"
        )
        page.set_default_timeout(PATIENCE_MS)
        page.route(_NOT_LOCAL, lambda route: route.abort())
        page.route(re.compile("/api/settings"), lambda route: route.fulfill(json=settings))
        _serve_from(page, address, folder)
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto(f"http://{address}/")
        await_frontend(page)
        yield page
        browser.close()
    assert not [error for error in errors if re.search("H3Pack|H3-Pack", error or "")]


def await_frontend(page):
    page.wait_for_function("window.app?.extensionManager?.workflow.activeWorkflow", polling=200)


def _serve_from(page, address, folder):
    """In place of the server's own frontend, so that one server does for every version."""

    def answer(route):
        file = folder / (urlsplit(route.request.url).path[1:] or "index.html")
        route.fulfill(path=file) if file.is_file() else route.fallback()

    # A page that Chromium did not fetch itself must be allowed to open the server's socket.
    page.context.grant_permissions(["local-network-access"], origin=f"http://{address}")
    names = "|".join(re.escape(path.name) for path in folder.iterdir())
    page.route(re.compile(rf"^http://{address}/($|{names})"), answer)


def use_language(page, language):
    """The frontend answers by fetching the nodes' definitions, and then building every node anew.

    It does not wait for the language's own files, so the definitions are held back until those are in.
    """
    if page.evaluate("app.extensionManager.setting.get('Comfy.Locale')") == language:
        return
    page.evaluate(
        """async (language) => {
            const allowed = new Promise((allow) => (window.allowDefinitions = allow));
            const name = app.api.fetchNodeDefs ? "fetchNodeDefs" : "getNodeDefs"; // by the frontend's version
            app.api[name] = (...given) => (delete app.api[name], allowed.then(() => app.api[name](...given)));
            window.isRebuilt = false;
            app.registerExtension({name: crypto.randomUUID(), afterConfigureGraph: () => (isRebuilt = true)});
            await app.extensionManager.setting.set("Comfy.Locale", language);
        }""",
        language,
    )
    page.wait_for_function(f"language => {_SHOWN_LANGUAGE} === language", arg=language, polling=200)
    page.evaluate("allowDefinitions()")
    page.wait_for_function("isRebuilt", polling=200)
    settle(page)


def use_renderer(page, renderer):
    page.evaluate("on => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', on)", renderer == "nodes2")
    settle(page)


def settle(page):
    """Lets the page draw, measure what it drew, and draw again."""
    page.evaluate("async () => { for (let i = 0; i < 4; i++) await new Promise(requestAnimationFrame) }")


def load_workflow(page, workflow):
    """Without the search for missing files, whose warnings would cover the graph."""
    page.evaluate("graph => app.loadGraphData(graph, true, true, null, {skipAssetScans: true})", workflow)
    settle(page)


def open_template(page, name):
    """As a user does: Templates, the pack, the card."""
    page.get_by_role("button", name=re.compile("Templates|模板")).first.click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_role("button", name="ComfyUI-H3-Pack").click()
    cards = dialog.get_by_test_id(re.compile(f"^template-workflow-({'|'.join(NAMES)})$"))
    card = dialog.get_by_test_id(f"template-workflow-{name}")
    cards.first.wait_for()
    if not card.count():  # the next page of cards comes when the end of the list is in view
        cards.last.hover()
        page.mouse.wheel(0, 2000)
    card.click()
    dialog.wait_for(state="hidden")
    page.wait_for_function(
        "name => app.extensionManager.workflow.activeWorkflow.filename.startsWith(name)", arg=name, polling=200
    )
    settle(page)


def save_as(page, name):
    page.evaluate("() => void app.extensionManager.command.execute('Comfy.SaveWorkflowAs')")
    box = page.get_by_role("dialog").get_by_role("textbox")
    box.fill(name)
    with page.expect_response(lambda answer: "/userdata/" in answer.url and answer.request.method == "POST"):
        box.press("Enter")
    page.wait_for_function(
        "name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name, polling=200
    )
    settle(page)


def set_values(page, prompt):
    """Gives the widgets on the canvas the values of this API form."""
    page.evaluate(
        """prompt => {
            for (const [id, {inputs}] of Object.entries(prompt))
                for (const widget of app.graph.getNodeById(id).widgets ?? []) {
                    const value = inputs[widget.name];
                    if (value === undefined || Array.isArray(value) || value === widget.value) continue;
                    widget.value = value;
                    widget.callback?.(value);
                }
        }""",
        prompt,
    )


def load_prompt(page, prompt):
    page.evaluate("prompt => app.loadApiJson(prompt, 'prompt')", prompt)
    settle(page)


def as_workflow(page):
    return page.evaluate("async () => JSON.parse(JSON.stringify((await app.graphToPrompt()).workflow))")


def as_prompt(page):
    return page.evaluate("async () => (await app.graphToPrompt()).output")


def node_boxes(page):
    """Each node's (x, y, width, height) in graph units as it is drawn, title included."""
    return page.evaluate("""() => Object.fromEntries(app.graph.nodes.map((node) => {
        const element = document.querySelector(`.lg-node[data-node-id="${node.id}"]`);
        const title = LiteGraph.NODE_TITLE_HEIGHT;
        const [width, height] = node.size;
        const size = element ? [element.offsetWidth, element.offsetHeight] : [width, height + title];
        return [node.id, [node.pos[0], node.pos[1] - title, ...size]];
    }))""")


def run_from_canvas(page, expected="execution_success", may_be_cached=False):
    """Presses Run, and waits for the end.

    A cached job can end before its id is answered. An older server's messages name no workflow, so a current
    frontend would then drop every result, a stock node's too. With `may_be_cached` they wait for the answer.
    """
    if may_be_cached:
        page.evaluate(_HOLD_MESSAGES)
    page.evaluate("""() => {
        window.ending = null;
        for (const kind of ["execution_success", "execution_error"])
            app.api.addEventListener(kind, ({detail}) => (window.ending = {kind, ...detail}));
    }""")
    with page.expect_response(re.compile("/api/prompt$")) as queued:
        page.get_by_test_id("queue-button").click()
    assert queued.value.ok, queued.value.text()
    if may_be_cached:
        page.wait_for_function("window.isAnswered", polling=50)
        settle(page)
        page.evaluate("releaseMessages()")
    ending = page.wait_for_function("window.ending", polling=200).json_value()
    assert ending["kind"] == expected, ending
    settle(page)
