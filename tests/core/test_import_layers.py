"""Imports point one way: nodes and cli, then stages, then models, then geometry."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LAYERS = ("h3.geometry", "h3.models", "h3.checkpoints", "h3.stages", "h3.training", "h3.cli", "nodes")
IMPORTED_AS = {"pillow": "PIL", "pyyaml": "yaml"}
WITH_TRANSFORMERS = {"tokenizers", "huggingface_hub"}
OPTIONAL = {"comfy_kitchen"}
HOST_API = {"comfy_api.latest", "comfy_execution.graph_utils"}  # what ComfyUI documents for custom nodes

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in ("h3", "nodes")
    for path in sorted((ROOT / folder).rglob("*.py"))
}


def statements(tree):
    """Every import that can run, in functions too."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield node
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield from statements(node)


def imports_of(path):
    """The pack's own modules, and the others."""
    own, others = set(), set()
    for node in statements(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            others |= {alias.name for alias in node.names}
        elif not node.level:
            others.add(node.module)
        else:
            source = ".".join([*path.relative_to(ROOT).parts[: -node.level], *filter(None, [node.module])])
            own |= {name if (name := f"{source}.{alias.name}") in FILES else source for alias in node.names}
    return own, others


@pytest.fixture(scope="module")
def imports():
    return {module: imports_of(path) for module, path in FILES.items()}


@pytest.fixture(scope="module")
def reach(imports):
    """All that each module imports, however indirectly."""
    reach = {module: set(own) for module, (own, _) in imports.items()}
    for step in reach:
        for reached in reach.values():
            if step in reached:
                reached |= reach[step]
    return reach


def within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def crossings(reach, modules, *above):
    assert modules
    return [(module, other) for module in modules for other in reach[module] if within(other, *above)]


@pytest.mark.parametrize("level", range(len(LAYERS) - 1), ids=LAYERS[:-1])
def test_no_layer_reaches_one_above_it(reach, level):
    modules = [module for module in FILES if within(module, LAYERS[level])]
    assert crossings(reach, modules, *LAYERS[level + 1 :]) == []


def test_the_rest_of_the_core_reaches_neither_the_command_line_nor_the_nodes(reach):
    assert crossings(reach, [module for module in FILES if not within(module, *LAYERS)], *LAYERS[-2:]) == []


def test_the_adapter_reaches_no_node(reach):
    nodes = [module for module in FILES if module.startswith("nodes.") and not within(module, "nodes.host")]
    assert crossings(reach, [module for module in FILES if within(module, "nodes.host")], *nodes) == []


def test_only_the_adapter_imports_more_than_requirements_txt_and_comfyuis_public_api(imports):
    required = re.findall(r"^[\w-]+", (ROOT / "requirements.txt").read_text(encoding="utf-8"), re.MULTILINE)
    core = {IMPORTED_AS.get(name, name) for name in required} | WITH_TRANSFORMERS | OPTIONAL
    core |= sys.stdlib_module_names
    strays = [
        (module, other)
        for module, (_, others) in imports.items()
        for other in others
        if not within(module, "nodes.host")
        and not within(other, *core, *(HOST_API if within(module, "nodes") else ()))
    ]
    assert strays == []


def test_importing_the_pack_imports_no_transformers(imports):
    # ComfyUI imports transformers itself, so the nodes are judged by their source.
    for module in filter(lambda module: within(module, "nodes"), FILES):
        assert not [name for name in imports[module][1] if within(name, "transformers", "diffusers")], module
    lines = [f"import comfyui_h3.{module}" for module in FILES if within(module, "h3")]
    script = "\n".join([*lines, "import sys", "print(*sys.modules)"])
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "torch" in loaded and not loaded & {"transformers", "diffusers", "comfy"}
