"""Sets the canvas up for a test that looks at one node."""

from . import browser
from .canvas import IDS, Node


def set_setting(page, name, value):
    page.evaluate("([name, value]) => app.extensionManager.setting.set(name, value)", [name, value])
    browser.settle(page)


def show(page, graph, key):
    """Opens an API prompt under fresh ids, with one node alone in the middle. Gives that node."""
    ids = {name: str(next(IDS)) for name in graph}
    for node in graph.values():
        links = {name: value for name, value in node["inputs"].items() if isinstance(value, list)}
        node["inputs"] |= {name: [ids[source], slot] for name, (source, slot) in links.items()}
    browser.load_prompt(page, {ids[name]: node for name, node in graph.items()})
    shown = Node(page, ids[key])
    shown.change("""node.setPos(-2000, -2000);
        Object.assign(app.canvas.ds, {scale: 1, offset: [2300, 2150]});
        app.canvas.setDirty(true, true);""")
    return shown
