"""H3-Image against diffusers' whole pipeline, for the same seed."""

import numpy as np
import pytest
import torch
from PIL import Image

from comfyui_h3.h3.diffusion.geometry import CELL
from comfyui_h3.h3.models.vae.video import TILE_CELLS, tile_starts
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film
from comfyui_h3.harness.pictures import picture, saved
from support import h3_image
from support.command import h3
from support.compare import assert_matches, outside_crossings

SEED = 7
LATENT_TOLERANCE, REFERENCE_TOLERANCE = 1e-4, 5e-4
LANCZOS_REACH = 4  # pixels of the result


@pytest.fixture
def folder(tiny, tmp_path_factory):
    return h3_image.folder_in(tiny, tmp_path_factory)


@pytest.fixture
def generate(folder, tmp_path):
    def run(prompt, width, height, images=()):
        flags = ["--width", width, "--height", height, "--seed", SEED, "--prompt", prompt]
        for index, image in enumerate(images):
            flags += ["--reference", saved(image, tmp_path / f"{index}.png")]
        latents, output = tmp_path / "out.h3latent", tmp_path / "out.png"
        h3("generate", "--model", folder, *flags, "--save-latents", latents, "-o", output)
        with Image.open(output) as image:
            return load_film(latents).latents.video, torch.from_numpy(np.array(image))[None]

    return run


def comparable(pixels, latent):
    """The pixels outside the tiles' crossings, which in a scaled picture spread by the filter's reach."""
    if pixels.shape[1:3] == tuple(CELL * side for side in latent.shape[3:]):
        return outside_crossings(pixels)
    overlaps = []
    for side, cells in zip(pixels.shape[1:3], latent.shape[3:], strict=True):
        overlaps.append(count := torch.zeros(side))
        for start in tile_starts(cells):
            first, stop = (round(edge * side / cells) for edge in (start, start + TILE_CELLS))
            count[max(0, first - LANCZOS_REACH) : stop + LANCZOS_REACH] += 1
    kept = torch.outer(*overlaps) <= 2
    assert kept.float().mean() > 0.5
    return pixels[:, kept]


def assert_same_picture(ours, theirs, control, tolerance):
    assert_matches(ours[0], theirs[0], tolerance, control[0])
    levels, expected, other = (comparable(pixels, latent) for latent, pixels in (ours, theirs, control))
    assert_matches(levels, expected, 1, other)


SIZES = pytest.mark.parametrize(("width", "height"), [(480, 288), (192, 128)], ids=["above", "below"])


@SIZES
def test_text(folder, generate, monkeypatch, width, height):
    h3_image.shrink(monkeypatch)
    theirs = h3_image.run_reference(folder, seed=SEED, prompt="A kite. 风筝", width=width, height=height)
    ours, control = (generate(f"A {word}. 风筝", width, height) for word in ("kite", "bird"))
    assert ours[1].shape == (1, height, width, 3)
    assert_same_picture(ours, theirs, control, LATENT_TOLERANCE)


@pytest.mark.slow
@SIZES
def test_references(folder, generate, monkeypatch, width, height):
    h3_image.shrink(monkeypatch)
    # One to enlarge, one to shrink, and one that keeps its size and has an odd number of cells and a rest.
    images = [picture(100, 70, 1), picture(400, 330, 2), picture(341, 277, 3)]
    prompt = "Put <Picture 1> and <Picture 2> on <Picture 3>."
    theirs = h3_image.run_reference(folder, seed=SEED, prompt=prompt, width=width, height=height, image=images)
    control = generate(prompt, width, height, [picture(*image.size, 4) for image in images])
    assert_same_picture(generate(prompt, width, height, images), theirs, control, REFERENCE_TOLERANCE)


@pytest.mark.slow
def test_the_released_sizes_are_diffusers_own(folder):
    from diffusers.modular_pipelines.minimax_h3_image.before_denoise import get_image_canvas_size
    from diffusers.modular_pipelines.minimax_h3_image.before_encoder import bound_short_edge

    from comfyui_h3.h3.diffusion.schedule import PICTURE_GRID
    from comfyui_h3.h3.media.pictures import Picture
    from comfyui_h3.h3.request.picture import PictureSize, reference_views

    run = h3_image._pipeline(folder, False)
    config, (area,) = run.config, (each.default for each in run.blocks.inputs if "area" in (each.name or ""))
    assert list(PICTURE_GRID) == config.sample_sigmas
    for width, height in (1024, 1024), (1344, 768), (256, 1024), (2048, 2048), (4096, 2304):
        canvas = PictureSize(width, height, 0, 1, False, False).sampled
        assert (canvas.height, canvas.width) == get_image_canvas_size(height, width, area, 32)
    for size in (640, 480), (1500, 1024), (1100, 1999), (3000, 2100):
        encoded, shown = reference_views(Picture("A", Image.new("RGB", size)))
        whole = bound_short_edge(*size, config.reference_min_short_edge, config.reference_max_short_edge, 32)
        assert encoded.image.size == tuple(side // CELL * CELL for side in whole)
        edges = config.vision_min_short_edge, config.vision_max_short_edge
        assert shown.image.size == bound_short_edge(*size, *edges, 32)
