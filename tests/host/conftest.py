import pytest
from safetensors.torch import save_file

from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.harness.server import start_server
from support import browser
from support.current import FRONTEND
from support.host import require_comfyui
from support.messages import left_in_english
from support.model_files import single_file_tensors


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    require_comfyui()
    with start_server(tmp_path_factory.mktemp("server")) as running:
        yield running
    untranslated = left_in_english(running.said)
    assert not untranslated, "\n".join(["A Chinese canvas would show:", *untranslated])


@pytest.fixture(scope="session")
def stock_dit(server, tiny):
    """The tiny DiT as `stock.safetensors`, for the server's own loader."""
    (folder := server.base / "models/diffusion_models").mkdir(exist_ok=True)
    save_file(single_file_tensors(CheckpointFolder(tiny).dit()), folder / "stock.safetensors")


@pytest.fixture(scope="module")
def page(server):
    """The frontend that users have, on the real server."""
    with browser.open_frontend(server.address, FRONTEND) as page:
        yield page


@pytest.fixture(scope="module", params=browser.RENDERERS)
def canvas(request, page):
    """That page, in each renderer."""
    browser.use_renderer(page, request.param)
    return page
