"""The supervised loss, against models whose answer is known."""

import numpy as np
import pytest
import torch

from comfyui_h3.h3.diffusion.latents import Latents, Masks
from comfyui_h3.h3.diffusion.schedule import Shifts
from comfyui_h3.h3.training.finetune.flow_matching import Draw, Example, Guidance, flow_losses
from support.loras import noise

CLEAN = Latents(noise("video", 1, 24, 2, 2, 4), noise("audio", 1, 32, 2, 8))
EXAMPLE, DRAW = Example(CLEAN, "prompt"), Draw(0.5, seed=1)


def knowing(latents, sigmas, *_):
    """The velocity with which sampling would reach the clean clip."""
    return Latents(*((clean - x) / sigma for clean, x, sigma in zip(CLEAN, latents, sigmas, strict=True)))


def losses(velocity, example=EXAMPLE, draw=DRAW, guidance=None):
    return pytest.approx(
        [float(loss) for loss in flow_losses(velocity, example, draw, Shifts(), guidance)], abs=1e-5
    )


def test_the_loss_is_the_squared_error_of_the_velocity_that_sampling_needs():
    def off(*inputs):
        video, audio = knowing(*inputs)
        return Latents(video + 2, audio + 3)

    assert DRAW.sigmas(Shifts()) == pytest.approx((12 / 13, 3 / 4))
    assert losses(knowing) == [0, 0] and losses(off) == [4, 9]
    assert losses(off, EXAMPLE._replace(has_sound=False)) == [4, 0]


def test_held_rows_are_shown_clean_and_not_learned():
    (video := torch.ones(1, 1, 2, 2, 4))[:, :, 0] = 0

    def off(latents, *others):
        assert 0 < (latents.video - CLEAN.video)[:, :, 0].abs().max() < 0.01
        assert torch.equal(latents.audio, CLEAN.audio)
        return Latents(knowing(latents, *others).video + 2, latents.audio + 5)

    assert losses(off, EXAMPLE._replace(masks=Masks(video, torch.zeros(1, 1, 2, 8)))) == [4, 0]


def test_with_guidance_the_target_is_the_guided_velocity_except_at_low_noise():
    def model(scale):
        def velocity(latents, sigmas, text, *_):
            assert torch.is_grad_enabled() == (text == "prompt")
            return Latents(*(v + (1 if text == "empty" else 1 - scale) for v in knowing(latents, sigmas)))

        return velocity

    guidance = Guidance(3, "empty")
    assert losses(model(3), guidance=guidance) == [0, 0]
    assert losses(model(1), guidance=guidance) == [4, 4]
    assert losses(model(1), draw=Draw(0.14, 1), guidance=guidance) == [0, 0]


def test_a_batch_spreads_its_levels_evenly():
    generator = np.random.default_rng(0)
    levels = np.array([[Draw.of(generator, index, 4).level for index in range(4)] for _ in range(500)])
    assert (np.ceil(4 * levels) == [1, 2, 3, 4]).all()
    assert np.abs(np.sort(levels.flatten()) - np.linspace(0, 1, 2000)).max() < 0.02
