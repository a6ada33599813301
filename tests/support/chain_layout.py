"""Lays the seven nodes from a prompt to a video out so that no wire crosses another, for the README's picture.

The model and the text encoder pass above the shot, and the VAEs below it.
"""

from .layout import TITLE, room_to_grow

_KINDS = (
    *("MarkdownNote", "H3PackLoader", "H3PackShot", "H3PackTextEncode", "H3PackConditioning"),
    *("H3PackSampler", "H3PackDecode", "SaveVideo"),
)
_ROW = 20  # from one socket to the next
_FIRST_ROW = 14
_TOP = 100
_TURN = 30  # how far from a node a wire turns


def is_chain(workflow):
    return sorted(node["type"] for node in workflow["nodes"]) == sorted(_KINDS)


def arrange_chain(workflow):
    """As `layout.arrange`, with reroutes in place of groups."""
    nodes = {node["type"]: node for node in workflow["nodes"]}
    note, loader, shot, text, conditioning, sampler, decode, save = (nodes[kind] for kind in _KINDS)
    for node, above_or_below in (note, loader), (conditioning, text), (decode, sampler):
        node["size"][0] = above_or_below["size"][0]
    save["size"][0] = 320

    note["pos"] = [0, TITLE]
    loader["pos"] = [0, _bottom(note) + 2 * TITLE]
    shot["pos"] = [_right(loader) + 100, _TOP]
    text["pos"] = [_right(shot) + 50, _TOP - _ROW]
    conditioning["pos"] = [text["pos"][0], max(_bottom(shot), _bottom(text) + 2 * TITLE)]
    sampler["pos"] = [_right(text) + 120, _TOP - _ROW]
    decode["pos"] = [sampler["pos"][0], max(_bottom(sampler) + 2 * TITLE, _bottom(conditioning) - _ROW)]
    save["pos"] = [_right(sampler) + 70, sampler["pos"][1]]  # lower down, the minimap would cover its player

    def back(source, target):
        y = target["pos"][1] - TITLE - _ROW
        x = _right(source) + _TURN
        return [(x, _socket(source, 3)), (x - _TURN / 2, y - _ROW), (target["pos"][0] - _TURN / 2, y)]

    start = shot["pos"][0]
    routes = {
        (sampler["id"], "model"): [(start - _TURN, 0), (_right(text), 0)],
        (text["id"], "clip"): [(start - _TURN / 3, _ROW), (_right(shot) - _TURN, _ROW)],
        (conditioning["id"], "text"): back(text, conditioning),
        (decode["id"], "samples"): back(sampler, decode),
        (save["id"], "video"): [(save["pos"][0] - _ROW, y) for y in (_socket(decode, -2), _socket(save, 2))],
    }
    for row, name in (1, "positive"), (2, "latent"):
        x = _right(text) + 50 + row * _ROW
        routes[sampler["id"], name] = [(x, _socket(conditioning, row - 6)), (x, _socket(sampler, row + 4))]
    for row, name in (1, "vae"), (2, "audio_vae"):
        y = _socket(conditioning, row)
        # Both VAEs go to two nodes, which cannot be drawn flat: the wires for the second pass behind the first.
        shared = [(start - row * _ROW, y), (text["pos"][0] - _ROW, y)]
        routes[conditioning["id"], name] = shared
        x = _right(text) - 2 * row * _ROW
        routes[decode["id"], name] = [*shared, (x - 80, y), (x, _socket(decode, row))]
    _reroute(workflow, routes)
    workflow["groups"] = []
    return _right(save), max(map(_bottom, nodes.values()))


def _right(node):
    return node["pos"][0] + node["size"][0]


def _bottom(node):
    return node["pos"][1] + node["size"][1] + room_to_grow(node)


def _socket(node, row):
    return node["pos"][1] + _FIRST_ROW + row * _ROW


def _reroute(workflow, routes):
    """Leads the wire into each (node id, input) through its points. Wires share the points that they repeat."""
    inputs = {(node["id"], slot["name"]): slot for node in workflow["nodes"] for slot in node["inputs"]}
    reroutes, ends = {}, []
    for target, points in routes.items():
        link, parent = inputs[target]["link"], {}
        for point in points:
            new = {"id": len(reroutes) + 1, **parent, "pos": list(point), "linkIds": []}
            reroute = reroutes.setdefault(point, new)
            reroute["linkIds"].append(link)
            parent = {"parentId": reroute["id"]}
        ends.append({"id": link, **parent})
    workflow["extra"] |= {"reroutes": list(reroutes.values()), "linkExtensions": ends}
