import math
from itertools import pairwise

import pytest
import torch

from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.sampling import denoise
from comfyui_h3.h3.diffusion.schedule import SPACINGS, Shifts, sigma_schedule
from comfyui_h3.h3.diffusion.solvers import ODE_SOLVERS, adams
from comfyui_h3.harness.films import random_latents

START = Latents(torch.ones(1), torch.ones(1))


def coupled_errors(solver, steps):
    """Against x = exp(sin(3σ) − sin 3) in each stream, three quarters along: the last step is Euler's."""
    schedule = sigma_schedule(steps, Shifts(2, 0.7))

    def exact(sigma):
        return math.exp(math.sin(3 * sigma) - math.sin(3))

    def predict(latents, sigmas):
        video, audio = (x - exact(sigma) for x, sigma in zip(latents, sigmas, strict=True))
        streams = zip(latents, sigmas, (audio, video), strict=True)
        return Latents(*(-3 * math.cos(3 * sigma) * x + other / 2 for x, sigma, other in streams))

    seen = []
    denoise(predict, START, schedule, seen.append, ODE_SOLVERS[solver])
    step = seen[steps * 3 // 4 - 1]
    return [abs(x.item() - exact(sigma)) for x, sigma in zip(step.latents, schedule[step.done], strict=True)]


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("adams", 3)])
def test_order_of_convergence(solver, order):
    for coarse, fine in zip(coupled_errors(solver, 64), coupled_errors(solver, 128), strict=True):
        assert math.log2(coarse / fine) == pytest.approx(order, abs=0.25)


def test_adams_on_an_even_grid_has_the_textbook_weights():
    """Each velocity is a unit vector, so a latent lists the weights."""
    basis, seen = iter(torch.eye(6)), []

    def predict(latents, sigmas):
        return Latents(*[next(basis)] * 2)

    denoise(predict, Latents(*torch.zeros(2, 6)), sigma_schedule(6, Shifts(1, 1)), seen.append, adams)
    moulton = [[12, 12, 0, 0, 0, 0], [-2, 16, 10, 0, 0, 0], [1, -5, 19, 9, 0, 0], [0, 1, -5, 19, 9, 0]]
    moulton.append([0, 0, 1, -5, 19, 9])
    bashforth, last = [0, 0, 10, -32, 46, 0], [0, 0, 0, 0, 0, 24]
    for step, rows in (seen[4], [*moulton[:4], bashforth]), (seen[5], [*moulton, last]):
        torch.testing.assert_close(step.latents.video, torch.tensor(rows).sum(0) / 24 / 6)


def test_the_default_is_the_references_euler_bit_for_bit():
    def predict(latents, sigmas):
        return Latents(*((x * sigma).cos().bfloat16() for x, sigma in zip(latents, sigmas, strict=True)))

    expected = start = random_latents()
    levels = [[k * q / (k * q + 1 - q) for k in (12, 3)] for q in (1 - i / 7 for i in range(8))]
    for now, after in pairwise(levels):
        streams = zip(expected, predict(expected, now), now, after, strict=True)
        expected = [x + (a - b) * v.float() for x, v, a, b in streams]
    assert all(map(torch.equal, denoise(predict, start, sigma_schedule(7, Shifts())), expected))
    assert not any(
        map(torch.equal, denoise(predict, start, sigma_schedule(7, Shifts()), solver=adams), expected)
    )


def test_the_cosine_spacing_is_a_cosine_with_shifts_of_8_and_2():
    for step, level in enumerate(sigma_schedule(8, Shifts(), "cosine")):
        w = (1 + math.cos(math.pi * step / 8)) / 2
        assert level == pytest.approx([k * w / (1 + (k - 1) * w) for k in (8, 2)])


@pytest.mark.parametrize("shifts", [Shifts(), Shifts(7.3, 0.1), Shifts(100, 0.01)])
@pytest.mark.parametrize("steps", [1, 2, 1000])
@pytest.mark.parametrize("spacing", SPACINGS)
def test_schedules_fall_strictly_from_noise_to_clean(spacing, steps, shifts):
    for levels in zip(*sigma_schedule(steps, shifts, spacing), strict=True):
        assert (levels[0], levels[-1], len(levels)) == (1, 0, steps + 1)
        assert all(now > after for now, after in pairwise(levels))


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 9])
@pytest.mark.parametrize("spacing", SPACINGS)
@pytest.mark.parametrize("solver", ODE_SOLVERS)
def test_a_straight_path_is_followed_exactly_with_one_forward_a_step(solver, spacing, steps):
    noise, clean, calls = random_latents(), random_latents(seed=1), []

    def predict(latents, sigmas):
        calls.append(sigmas)
        return Latents(*map(torch.sub, clean, noise))

    schedule = sigma_schedule(steps, Shifts(), spacing)
    torch.testing.assert_close(denoise(predict, noise, schedule, solver=ODE_SOLVERS[solver]), clean)
    assert calls == schedule[:-1]
