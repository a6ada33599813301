import gc
import os
from pathlib import Path

import pytest
import torch

from comfyui_h3.h3.weights.tiny import write_tiny
from support.host import import_comfyui
from support.model_files import tiny_in

pytest_plugins = ["support.no_deprecations"]


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Tests that share something slow to start go to one worker, and go first. The rest are dealt by file."""

    def shared_start(item):
        uses = {*item.fixturenames, *(marker.name for marker in item.iter_markers())}
        return next((name for name in ("server", "forks", "comfyui") if name in uses), None)

    for item in items:
        item.add_marker(pytest.mark.xdist_group(shared_start(item) or item.path.stem))
    yield  # xdist reads the groups, and pytest orders by fixture
    items.sort(key=lambda item: shared_start(item) is None)


@pytest.fixture(scope="session", autouse=True)
def _one_thread():
    """Tests run side by side, and the tiny networks gain nothing from threads."""
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the ranks that tests start


@pytest.fixture(scope="session", autouse=True)
def _own_defaults(tmp_path_factory):
    """The tolerances are those of float32 on a CPU, and nothing goes to the user's cache."""
    os.environ["H3_DEVICE"] = "cpu"
    os.environ["H3_STATE_DIR"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _quick_collections():
    """Each stage of a render ends with a full collection, which need not walk the imported libraries."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_state(tmp_path_factory, monkeypatch):
    """No test is served what another one kept."""
    monkeypatch.setenv("H3_STATE_DIR", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The tiny checkpoint in the diffusers layout. Shared, so copy it before changing it."""
    folder = tmp_path_factory.mktemp("tiny")
    write_tiny(folder)
    return folder


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The tiny checkpoint as a ComfyUI `models` folder. Shared too."""
    return tiny_in("comfy", tmp_path_factory)


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return tiny_in("original", tmp_path_factory)


@pytest.fixture(scope="session")
def shared():
    """The real checkpoint's configs, manifests and tokenizer, which are not ours to ship."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "checkpoints").is_dir():
        pytest.skip(f"the real files' manifests and tokenizer are not in {folder}")
    return folder


@pytest.fixture(scope="session")
def comfyui(tmp_path_factory):
    """Real ComfyUI, imported. Gives its base folder, which holds `models`, `input`, `output` and `user`."""
    base = tmp_path_factory.mktemp("comfyui")
    import_comfyui(base)
    return base
