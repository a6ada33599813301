"""Imports point one way: from the nodes and the command line, through the pipeline, down to the base."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# From the bottom up, as docs/architecture.md shows them. Each imports only from those before it.
FOLDERS = "base diffusion media request models weights distributed pipeline training cli".split()  # noqa: SIM905
# The nodes and the command line are siblings: neither imports the other.
LEVELS = {folder: level for level, folder in enumerate(FOLDERS)} | {"nodes": FOLDERS.index("cli")}
IMPORTED_AS = {"pillow": "PIL", "pyyaml": "yaml"}
WITH_TRANSFORMERS = {"tokenizers", "huggingface_hub"}
OPTIONAL = {"comfy_kitchen", "gguf"}
HOST_API = {"comfy_api.latest", "comfy_execution.graph_utils"}  # what ComfyUI documents for custom nodes

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in ("h3", "nodes")
    for path in sorted((ROOT / folder).rglob("*.py"))
}


def statements(tree):
    """Every import: in functions too, and those that serve only the type checker."""
    return [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]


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


def part_of(module):
    return module.removeprefix("h3.").partition(".")[0]


def test_the_core_is_ten_folders_with_nothing_loose_and_the_tests_mirror_them():
    assert len(FOLDERS) == 10
    assert {path.name for path in (ROOT / "h3").iterdir()} - {"__pycache__"} == {"__init__.py", *FOLDERS}
    assert all(any((ROOT / "tests" / folder).glob("test_*.py")) for folder in FOLDERS)
    table = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs" / "architecture.md").read_text("utf-8"), re.MULTILINE)
    assert table[: len(FOLDERS)] == FOLDERS


def test_each_folder_imports_only_from_those_before_it(imports):
    pairs = {(part_of(module), part_of(other)) for module, (own, _) in imports.items() for other in own}
    assert ("pipeline", "models") in pairs
    assert [(part, other) for part, other in pairs if part != other and LEVELS[other] >= LEVELS[part]] == []


def test_parsed_flags_stay_in_the_command_line(imports):
    assert {part_of(module) for module, (_, others) in imports.items() if "argparse" in others} == {"cli"}


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("tests", ["benchmarks"]),
        ("benchmarks", ["tests", "support"]),
        ("harness", ["benchmarks", "tests", "support"]),
    ],
)
def test_tests_and_benchmarks_share_only_the_harness(folder, forbidden):
    found = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in statements(ast.parse(path.read_bytes())):
            source = f"{node.module}." if getattr(node, "module", None) else ""
            found |= {f"{source}{alias.name}".removeprefix("comfyui_h3.") for alias in node.names}
    assert any(within(name, "h3") for name in found)
    assert [name for name in found if within(name, *forbidden)] == []


def test_no_module_imports_itself_by_way_of_others(reach):
    assert [module for module, reached in reach.items() if module in reached] == []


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


def test_importing_the_package_imports_nothing_until_a_name_is_used():
    script = "import sys; before = set(sys.modules); import comfyui_h3; print(*set(sys.modules) - before)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [name for name in loaded if not within(name, *sys.stdlib_module_names)] == ["comfyui_h3"]
