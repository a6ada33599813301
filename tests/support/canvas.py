"""A node on the canvas, as a user sees and works it in either renderer."""

import itertools
import uuid
from dataclasses import dataclass

from playwright.sync_api import Page, expect

from . import browser

SLOWLY = {"timeout": 30_000}
IDS = itertools.count(1, 10)  # never used twice: the frontend remembers values by node id
_CONTROLS = {
    "middle": "input, [role=switch]",
    "up": "[data-testid=increment]",
    "down": "[data-testid=decrement]",
}


@dataclass
class Node:
    page: Page
    id: int | str

    def js(self, body, value=None):
        """Runs `body` with `node`, its first `widget` and `value` in scope."""
        scope = "const node = app.canvas.graph.getNodeById(id), widget = node.widgets?.[0];"
        return self.page.evaluate(f"async ([id, value]) => {{ {scope} {body} }}", [self.id, value])

    def change(self, body, value=None):
        """As `js`, for what a user does with the mouse: the frontend then looks for a change."""
        result = self.js(body, value)
        self.page.evaluate("app.extensionManager.workflow.activeWorkflow.changeTracker.captureCanvasState()")
        browser.settle(self.page)
        return result

    @property
    def is_classic(self):
        return not self.page.evaluate("LiteGraph.vueNodesMode")

    @property
    def element(self):
        return self.page.locator(f'.lg-node[data-node-id="{self.id}"]')

    @property
    def drawn(self):
        """The labels and values of its widgets, as the classic canvas draws them."""
        return self.js("""
            const drawn = [], context = document.createElement("canvas").getContext("2d");
            context.font = node.innerFontStyle;
            context.fillText = (text) => drawn.push(text);
            node.drawWidgets(context, {});
            return drawn;""")

    @property
    def label(self):
        """That of its first widget."""
        browser.settle(self.page)
        if self.is_classic:
            return self.drawn[0]
        return self.element.locator(".lg-node-widgets").inner_text().strip().splitlines()[0]

    @property
    def queued(self):
        """The inputs that it, or the one node inside it, would be queued with."""
        prompt = browser.as_prompt(self.page)
        (inputs,) = (node["inputs"] for key, node in prompt.items() if key.split(":")[0] == str(self.id))
        return inputs

    @property
    def notes(self):
        browser.settle(self.page)
        return self.js("""
            const box = node.widgets?.find(({name}) => name === "h3pack_notes")?.element;
            return box?.checkVisibility() ? box.innerText.split("\\n") : [];""")

    @property
    def height(self):
        browser.settle(self.page)
        return browser.node_boxes(self.page)[str(self.id)][3]

    def click(self, row, part):
        """Clicks a widget's "middle", or its "up" or "down" arrow."""
        browser.settle(self.page)
        if self.is_classic:
            x, y = self.js(
                """const x = {down: 25, middle: node.size[0] / 2, up: node.size[0] - 25}[value.part];
                const y = node.widgets[value.row].y + 10;
                return app.canvasPosToClientPos([node.pos[0] + x, node.pos[1] + y]);""",
                {"row": row, "part": part},
            )
        else:
            control = self.element.get_by_test_id("node-widget").nth(row).locator(_CONTROLS[part])
            box = control.first.bounding_box()
            x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        self.page.mouse.click(x, y)

    def type(self, text):
        if self.is_classic:  # on a busy machine, its box takes the click that opened it for one outside it
            self.js(
                "addEventListener('click', (click) => click.stopPropagation(), {capture: true, once: true})"
            )
        self.click(0, "middle")
        expect(self.page.locator("input:focus")).to_be_visible(**SLOWLY)
        self.page.keyboard.press("ControlOrMeta+A")
        self.page.keyboard.type(text)
        self.page.keyboard.press("Enter")

    def rename(self, edit):
        """Its first widget, through the menu's dialog, which offers the present label to `edit`."""
        self.js("""
            const menu = [];
            node.getWidgetOnPos = () => widget;
            node.getExtraMenuOptions(app.canvas, menu);
            delete node.getWidgetOnPos;
            void menu.find((item) => item?.content?.startsWith("Rename Widget")).callback();""")
        box = self.page.get_by_role("dialog").get_by_role("textbox")
        box.fill(edit(box.input_value()))
        box.press("Enter")
        box.wait_for(state="hidden")

    def feed(self, other, name):
        self.change("node.connect(0, node.graph.getNodeById(value[0]), value[1])", [other.id, name])

    def bypass(self):
        self.js("app.canvas.deselectAll(); app.canvas.select(node)")
        self.change("await app.extensionManager.command.execute('Comfy.Canvas.ToggleSelectedNodes.Bypass')")

    def wrap(self, *promoted):
        """Puts it in a subgraph, and promotes the widgets of these names. Gives the subgraph's node."""
        host = self.change(
            """const {subgraph, node: host} = node.graph.convertToSubgraph(new Set([node]));
            const [inner] = subgraph.nodes;
            for (const name of value) {
                const slot = inner.inputs.find((input) => input.name === name);
                if (slot.link == null) subgraph.addInput(name, slot.type).connect(slot, inner);
            }
            host.setPos(120, 160);
            host.setSize([380, 130]);
            app.canvas.deselectAll();
            return host.id;""",
            promoted,
        )
        return Node(self.page, host)


def load_nodes(page, *specs):
    """Opens a workflow of (type, *values) nodes."""
    nodes = [
        {"id": next(IDS), "type": kind, "pos": [120 + 420 * (i % 2), 160 + 170 * (i // 2)], "size": [380, 110]}
        | {"widgets_values": values, "flags": {}, "order": i, "mode": 0, "properties": {}}
        for i, (kind, *values) in enumerate(specs)
    ]
    graph = {"id": str(uuid.uuid4()), "version": 0.4, "nodes": nodes, "links": []}
    graph |= {"last_node_id": nodes[-1]["id"], "last_link_id": 0}
    browser.load_workflow(page, graph | {"extra": {"ds": {"scale": 1, "offset": [0, 0]}}})
    return [Node(page, node["id"]) for node in nodes]
