"""The nodes as the server describes them: their recorded names, their help and their translation."""

import asyncio
import json
import re
from collections import defaultdict
from pathlib import Path

import pytest
import tomlkit

from support.interface import UNRECORDED, breaks, node_interface, recorded

ROOT = Path(__file__).resolve().parents[2]
CHINESE = re.compile("[\u4e00-\u9fff]")
LABEL = "[A-Za-z ]*[\u4e00-\u9fff]+[A-Za-z ]*"
HELP = ROOT / "js" / "docs"


@pytest.fixture(scope="module")
def nodes(server):
    return {name: node for name, node in server.get("object_info").items() if name.startswith("H3Pack")}


def inputs_of(node):
    return {
        name: spec[1] for part in ("required", "optional") for name, spec in node["input"].get(part, {}).items()
    }


def test_nodes_inputs_and_outputs_only_grow(nodes):
    assert breaks(recorded()["nodes"], node_interface(nodes)) == []
    assert recorded()["nodes"] == node_interface(nodes), UNRECORDED


def test_every_node_input_and_output_explains_itself(nodes):
    for name, node in nodes.items():
        assert node["display_name"].startswith("H3 ") and node["description"], name
        assert [key for key, options in inputs_of(node).items() if not options.get("tooltip")] == [], name
        assert len(list(filter(None, node["output_tooltips"]))) == len(node["output"]), name


@pytest.fixture(scope="module")
def translation(server):
    return server.get("api/i18n")["zh"]["nodeDefs"]


def help_pages(name):
    return [(HELP / path).read_text(encoding="utf-8") for path in (f"{name}.md", f"{name}/zh.md")]


def terms(page):
    return set(re.findall("`([^`\n]+)`", page))


def test_every_node_has_a_help_page_in_each_language_without_links(nodes, translation):
    assert {path.stem for path in HELP.iterdir()} == nodes.keys()
    for name, node in nodes.items():
        for page, titled in zip(help_pages(name), (node, translation[name]), strict=True):
            assert page.startswith(f"# {titled['display_name']}\n") and "](" not in page, name


def test_help_pages_name_inputs_as_the_nodes_show_them(nodes, translation):
    labels = defaultdict(set)  # each input's and output's name, with what any node shows for it in Chinese
    for name, node in nodes.items():
        entry = translation[name]
        outputs = zip(node["output_name"], entry["outputs"].values(), strict=True)
        for key, socket in [*entry["inputs"].items(), *outputs]:
            labels[key].add(socket["name"])
    shown, faults = set().union(*labels.values()), []
    for name in nodes:
        english, chinese = map(terms, help_pages(name))
        faults += [(name, "lacks", key) for key in english & labels.keys() if not labels[key] & chinese]
        faults += [(name, "in English", key) for key in (chinese & labels.keys()) - shown]
        faults += [(name, "no such label", term) for term in chinese - shown if re.fullmatch(LABEL, term)]
    assert faults == []


def test_the_translation_covers_exactly_the_definitions(nodes, translation):
    assert translation.keys() == nodes.keys()
    for name, node in nodes.items():
        entry = translation[name]
        assert entry["inputs"].keys() == inputs_of(node).keys(), name
        assert list(entry["outputs"]) == [str(index) for index in range(len(node["output"]))], name
        sockets = [*entry["inputs"].values(), *entry["outputs"].values()]
        assert entry["display_name"].startswith("H3 ") and CHINESE.search(entry["description"]), name
        assert all(socket["name"] and CHINESE.search(socket["tooltip"]) for socket in sockets), name
    # The frontend reads these as its own message syntax.
    assert not re.search(r'"[^"\n]*[@{}|$][^"\n]*"', json.dumps(translation, indent=1))


def test_too_old_a_comfyui_gets_one_line_and_no_nodes(comfyui, monkeypatch, caplog):
    import nodes as host

    monkeypatch.setattr("comfyui_version.__version__", "0.9.2")
    before = set(host.NODE_CLASS_MAPPINGS)
    caplog.clear()
    assert not asyncio.run(host.load_custom_node(str(ROOT)))
    (line,) = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    oldest = tomlkit.parse((ROOT / "pyproject.toml").read_bytes())["tool"]["comfy"]["requires-comfyui"]
    assert line.endswith(f"needs ComfyUI {oldest[2:]} or later, and this is 0.9.2. Update ComfyUI.")
    assert "\n" not in line and set(host.NODE_CLASS_MAPPINGS) == before


@pytest.mark.parametrize("name", [None, "input/absent.h3latent"], ids=["linked", "wrong"])
def test_a_file_that_cannot_be_told_is_never_served_from_the_hosts_cache(comfyui, name):
    from comfy_execution.caching import to_hashable

    from comfyui_h3.nodes.latent_files import LoadLatent

    first, second = (to_hashable([LoadLatent.fingerprint_inputs(name)]) for _ in range(2))
    assert first != second
