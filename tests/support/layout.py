"""Lays a canvas workflow out from left to right, in a group for each stage of the work."""

from graphlib import TopologicalSorter

STAGES = ("Models", "Media", "Shot", "Train", "Prompt", "Sample", "Output")
CHINESE = dict(
    zip((*STAGES, "About"), ("模型", "素材", "镜头", "训练", "提示词", "采样", "输出", "说明"), strict=True)
)
TITLE = 30  # a node's title bar stands above its position
_GAP = 20
_HEADING = 50
_TALLEST_COLUMN = 1000
_GALLERY_WIDTH, _GALLERY_HEIGHT = 440, 700  # of a list's clips, on H3 Decode
# For long notes, a plot, a result or a film's clips.
_MORE_ROOM = {
    "H3PackExport": 420,
    "H3PackSaveLatent": 150,
    "H3PackLoadLatent": 440,
    "H3PackDecode": 170,
    "H3PackSampler": 320,  # for its notes and its preview
    "H3PackDoctor": 400,
    "H3PackReference": 120,
    "H3PackRefine": 200,
    "H3PackTrain": 300,
    "H3PackFinetune": 400,
}


def stage_of(node):
    """Told from its sockets, so that a new node needs no entry here."""
    gives = {slot["type"] for slot in node.get("outputs", ())}
    takes = {slot["type"] for slot in node.get("inputs", ()) if slot.get("link") is not None}
    if node["type"] == "H3PackDoctor":  # beside the note, with the window's height for its report
        return "Output"
    if gives & {"MODEL", "CLIP", "VAE"} or not (gives or takes):
        return "Models"
    if "H3PACK_SHOT" in gives:
        return "Shot"
    if "COMBO" in gives:
        return "Train"
    if not takes:
        return "Media"
    if "LATENT" in gives and not node["type"].endswith("SaveLatent"):
        return "Sample"
    return "Prompt" if "H3PACK_SHOT" in takes or "CONDITIONING" in gives else "Output"


def arrange(workflow):
    """Sets every node's position, and the groups, from the nodes' sizes. Gives the whole's width and height."""
    workflow["groups"], left = [], 0
    has_list = any(node["type"] == "H3PackPromptList" for node in workflow["nodes"])
    for nodes in _groups(workflow):
        x, y, right, bottom = left + _GAP, _HEADING, 0, 0
        for node in nodes:
            has_gallery = has_list and node["type"] == "H3PackDecode"
            if has_gallery:
                node["size"][0] = _GALLERY_WIDTH
            width, height = node["size"]
            if y > _HEADING and y + height > _TALLEST_COLUMN:
                x, y = right + _GAP, _HEADING
            node["pos"] = [x, y + TITLE]
            y += TITLE + height + _GAP + room_to_grow(node) + has_gallery * _GALLERY_HEIGHT
            right, bottom = max(right, x + width + _GAP), max(bottom, y)
        title = "About" if nodes[-1]["type"] == "MarkdownNote" else stage_of(nodes[-1])
        group = {"title": title, "bounding": [left, 0, right - left, bottom], "color": "#3f789e"}
        workflow["groups"].append({"id": len(workflow["groups"]) + 1, **group, "flags": {}})
        left = right + _GAP
    return left - _GAP, max(group["bounding"][3] for group in workflow["groups"])


def room_to_grow(node):
    """After a run, our nodes show their notes and the host's show what they saved."""
    kind = node["type"]
    if any(slot["name"] == "soundtrack" and slot.get("link") is not None for slot in node.get("inputs", ())):
        return _MORE_ROOM["H3PackDecode"]  # a sound gets as many notes
    if kind in _MORE_ROOM:
        return _MORE_ROOM[kind]
    return 80 if kind.startswith("H3Pack") else 260 if kind.startswith(("Save", "Preview")) else 0


def _groups(workflow):
    """The nodes of each group, each after its sources. A second pass goes through the stages again."""
    nodes = {node["id"]: node for node in workflow["nodes"]}
    sources = {key: sorted(link[1] for link in workflow["links"] if link[3] == key) for key in sorted(nodes)}
    order, place = list(TopologicalSorter(sources).static_order()), {}
    for key in order:
        earliest = max((place[source] for source in sources[key]), default=0)
        place[key] = earliest + (STAGES.index(stage_of(nodes[key])) - earliest) % len(STAGES)
    for key in reversed(order):  # what only a later pass needs moves to that pass
        latest = min((place[user] for user in nodes if key in sources[user]), default=place[key])
        place[key] = latest - (latest - place[key]) % len(STAGES)
    order.sort(key=lambda key: nodes[key]["type"] != "MarkdownNote")
    return [[nodes[key] for key in order if place[key] == index] for index in sorted(set(place.values()))]
