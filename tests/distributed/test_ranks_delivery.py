"""Several ranks decode only what a trimmed film or its sound needs, and none is left waiting."""

import numpy as np
import pytest

from comfyui_h3.h3.pipeline.deliver.latent_file import save_film
from comfyui_h3.harness.films import random_film
from support.command import h3
from support.ranks import on_ranks, request
from support.stand_in_vaes import pictures_in, sound_in

pytestmark = [pytest.mark.forks, pytest.mark.slow]


@pytest.mark.parametrize(("name", "read"), [("a.mkv", pictures_in), ("a.wav", lambda path: sound_in(path)[0])])
def test_a_trimmed_and_matched_film_is_that_of_one_rank(tiny, tmp_path, name, read):
    save_film(random_film(32, 32, 39), tmp_path / "start")
    delivery = "--trim-to=1.75", "--match-color"
    size = "--width=32", "--height=32", "--frames=56", "--allow-untrained-length", "--steps=1"
    flags = request(tiny, tmp_path / "ranks", *size, *delivery, output=name)[1:]
    assert on_ranks([["extend", tmp_path / "start", *flags]] * 2)["frames"] == 42
    h3("decode", tmp_path / "ranks/latents", f"--model={tiny}", "-o", tmp_path / name, *delivery)
    assert np.array_equal(read(tmp_path / "ranks" / name), read(tmp_path / name))
