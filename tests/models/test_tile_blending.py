"""The decoder's tiles meet without a step, also where their overlaps cross."""

from itertools import count

import pytest
import torch

from comfyui_h3.h3.diffusion.geometry import CELL
from comfyui_h3.h3.models.vae.video import decode_tiled, encode_tiled
from comfyui_h3.harness.films import noise


def steepest(picture):
    return max(picture.diff(dim=dim).abs().max().item() for dim in (-1, -2))


@pytest.mark.parametrize(("height", "width"), [(48, 84), (30, 54), (18, 30)])
def test_flat_tiles_of_different_levels_leave_only_slopes(height, width):
    numbers = count()

    def flat(tile):
        return torch.full((1, *(CELL * side for side in tile.shape[1:])), float(next(numbers) % 3 == 0))

    assert 0 < steepest(decode_tiled(flat, torch.empty(1, height, width))) <= 1 / 64 + 1e-6


def test_the_references_blend_which_the_encoder_keeps_has_that_step():
    numbers = count()
    latent = encode_tiled(
        lambda _: torch.full((1, 16, 16), float(next(numbers) == 0)), torch.empty(1, 448, 448)
    )
    assert steepest(latent) > 0.7  # over a fade of four cells, a slope would be 0.25


@pytest.mark.parametrize("at_once", [1, 4])
def test_tiles_that_agree_give_their_picture(at_once):
    def enlarged(latent):
        return latent.repeat_interleave(CELL, -1).repeat_interleave(CELL, -2)

    latent = noise(1, 2, 30, 54)
    assert torch.equal(decode_tiled(enlarged, latent, at_once), enlarged(latent))
