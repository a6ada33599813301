"""The pack's routes for files, on a real server: what they give, and that they stay in ComfyUI's folders."""

import base64
import json
import shutil
import tracemalloc
from io import BytesIO
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener
from zipfile import ZipFile

import av
import numpy as np
import pytest
from PIL import Image

from comfyui_h3.h3.media.film import Film, Segment
from comfyui_h3.h3.pipeline.deliver.latent_file import save_film
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.graphs import clip_graph, node, saving_video

DRAFT = f"h3pack_upload_{'0' * 32}"


def fetch(server, url):
    with build_opener(ProxyHandler({})).open(f"http://{server.address}/api{url}") as answer:
        return answer.read()


def test_a_zip_is_made_in_the_memory_of_a_few_pieces(comfyui, tmp_path):
    from comfyui_h3.nodes.host.routes.downloads import zipped

    (large := tmp_path / "shot.mov").write_bytes(content := bytes(range(256)) * 2**17)  # 32 MiB
    (empty := tmp_path / "空.txt").touch()
    tracemalloc.start()
    with (tmp_path / "all.zip").open("wb") as file:
        sizes = [file.write(piece) for piece in zipped([empty, large], tmp_path)]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * 2**20 and all(sizes)
    with ZipFile(tmp_path / "all.zip") as archive:
        assert (archive.read("空.txt"), archive.read("shot.mov")) == (b"", content)


def test_only_a_numbered_export_in_the_output_folder_is_zipped(server):
    for folder in "output/zipped/a_00001_", "output/zipped/own", "input/a_00001_":
        (server.base / folder).mkdir(parents=True)
        (server.base / folder / "file").write_text(folder)

    def url(subfolder, filename):
        return f"/h3pack/zip?{urlencode({'subfolder': subfolder, 'filename': filename})}"

    assert ZipFile(BytesIO(fetch(server, url("zipped", "a_00001_")))).namelist() == ["a_00001_/file"]
    outside = ("../input", "a_00001_"), (server.base / "input", "a_00001_"), ("", "../input/a_00001_")
    for asked in *outside, ("zipped", "own"), ("zipped", "b_00001_"), ("", ""), ("\0", "a_00001_"):
        with pytest.raises(HTTPError, match="404") as refusal:
            fetch(server, url(*asked))
        refusal.value.close()


def test_only_an_uploaded_folder_moves_and_only_into_the_input_folder(server):
    for name in DRAFT, "other":
        (server.base / "temp" / name).mkdir(parents=True)
    refused = [(DRAFT, name) for name in ("", "..", "../moved", "..\\moved", "c:moved", "a/b", "a\0")]
    for draft, name in *refused, ("other", "moved"), ("../output", "moved"), (DRAFT.replace("0", "1"), "moved"):
        with pytest.raises(HTTPError, match="400") as refusal:
            server.post(f"h3pack/folder?{urlencode({'draft': draft, 'name': name})}", None)
        refusal.value.close()
    assert server.post(f"h3pack/folder?draft={DRAFT}&name=moved", None) == {"name": "moved"}
    assert (server.base / "input/moved").is_dir() and not (server.base / "temp" / DRAFT).exists()


def test_a_films_pictures_have_the_colours_of_comfyuis_previews(server, comfyui):
    from comfy.latent_formats import MiniMaxH3Video as Format
    from latent_preview import Latent2RGBPreviewer

    latents = random_latents(96, 64, 5)
    save_film(Film((Segment(latents),)), path := server.base / "input/pictured.h3latent")
    (clip,) = server.get("h3pack/film?file=input/pictured.h3latent")["clips"]
    picture = Image.open(BytesIO(base64.b64decode(clip["picture"].partition(",")[2])))
    previewer = Latent2RGBPreviewer(Format.latent_rgb_factors, Format.latent_rgb_factors_bias)
    expected = np.array(previewer.decode_latent_to_preview(latents.video), int)
    assert np.abs(np.array(picture) - expected).max() <= 1 < 50 < np.ptp(expected)

    shutil.copy(path, server.base / "outside.h3latent")
    assert server.get("h3pack/film?file=input/../outside.h3latent") == {"status": "missing"}
    path.write_bytes(path.read_bytes()[:-1])
    assert server.get("h3pack/film?file=input/pictured.h3latent") == {"status": "damaged"}
    path.unlink()


@pytest.mark.slow
def test_a_name_with_two_dots_downloads_and_decode_can_leave_the_settings_out(server):
    save_film(
        Film((Segment(random_latents(32, 32, 5)),), settings={"seed": 3}), server.base / "input/s.h3latent"
    )
    graph = {"loader": clip_graph()["loader"], "film": node("H3PackLoadLatent", file="input/s.h3latent")}
    graph |= saving_video("film")
    graph["keep"] = node("H3PackSaveLatent", samples=["film", 0], filename_prefix="dots/wait...")
    for metadata in True, False:
        graph["decode"]["inputs"]["metadata"] = metadata
        run = server.run(graph)
        with av.open(server.saved(run, "save")) as file:
            assert ("h3pack" in file.metadata) == metadata
    (saved,) = (server.base / "output/dots").iterdir()
    data = fetch(server, json.loads(run.outputs["keep"]["results"][0])["download"]["url"])
    assert ZipFile(BytesIO(data)).read(saved.name) == saved.read_bytes()
