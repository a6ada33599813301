"""An exact LoRA beside a fused int8 product is the weight plus the update, on the product's own input."""

import pytest
import torch
from torch import nn

from comfyui_h3.h3.models.functional import swiglu
from comfyui_h3.h3.models.fusing import Residual, linear
from comfyui_h3.h3.models.quant import kernels
from comfyui_h3.h3.models.quant.int8 import PreparedInt8
from comfyui_h3.h3.models.quant.quantised import INT8, WeightFormat, rotated
from comfyui_h3.h3.weights.lora.adapter import Update
from comfyui_h3.h3.weights.lora.patched import Branched, _in_digits
from support.compare import assert_matches
from support.kitchen import use_kernels
from support.loras import noise
from support.networks import CPU

pytestmark = pytest.mark.kitchen
ROTATED = WeightFormat(INT8, 256)
WEIGHT = kernels.trial_weight(ROTATED, CPU)
OUTPUTS, INPUTS = WEIGHT.shape


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    with torch.no_grad():
        yield use_kernels(monkeypatch)


def update(rank, scale, bias=None):
    return Update(noise(f"down {rank}", rank, INPUTS) / 20, noise(f"up {rank}", OUTPUTS, rank), scale, bias)


def branched(*updates):
    return Branched(PreparedInt8(WEIGHT, None), updates, nn.Module())


def as_quantised(x):
    turned = rotated(x, ROTATED)
    step = turned.abs().amax(1, keepdim=True) / 127
    return rotated((turned / step).round() * step, ROTATED)


@pytest.mark.parametrize("before", [None, swiglu], ids=["plain", "swiglu"])
@pytest.mark.parametrize("rows", [None, [slice(0, 64), slice(256, 320)]], ids=["whole", "rows"])
def test_several_loras_give_the_sum_of_the_matrices(before, rows):
    updates = update(5, 0.1), update(0, 1, noise("bias", OUTPUTS)), update(70, -0.02)
    x = noise("x", 24, INPUTS if before is None else 2 * INPUTS)
    matrix = WEIGHT.dequantise(torch.float32) + sum(each.scale * each.up @ each.down for each in updates)
    expected = as_quantised(x if before is None else before(x)) @ matrix.T + updates[1].bias
    if rows is not None:
        expected = torch.cat([expected[:, part] for part in rows], dim=1)
    found, without_one = (linear(branched(*given), x, before, rows=rows) for given in (updates, updates[:2]))
    assert_matches(found, expected, 1e-4, without_one)


def test_swiglu_stays_fused_and_is_quantised_once(calls):
    x, layer = noise("x", 24, 2 * INPUTS), branched(update(4, 1))
    linear(layer, x, swiglu)  # the trials
    calls.clear()
    linear(layer, x, swiglu)
    assert calls == {"swiglu": 1, "quantised": 1, "from codes": 2}


def test_a_bias_alone_is_added():
    x, bias = noise("x", 24, INPUTS), noise("bias", OUTPUTS)
    plain = linear(PreparedInt8(WEIGHT, None), x)
    assert_matches(linear(branched(update(0, 1, bias)), x), plain + bias, 1e-5, plain)


def test_two_digits_are_finer_than_bfloat16_and_a_row_of_zeros_stays_zero():
    down = noise("down", 4, INPUTS).bfloat16()
    down[1] = 0
    coarse, fine = _in_digits(down, ROTATED).dequantise(torch.float32)[:8].chunk(2)
    assert (coarse + fine - down).norm() < 2**-13 * down.float().norm() < (coarse - down).norm() / 50
    assert not (coarse + fine)[1].any()


def test_a_small_update_reaches_a_large_stream_in_bfloat16():
    """Added to the stream by itself, it would be rounded away: it is a twentieth of the stream's last digit."""
    x, stream = noise("x", 512, INPUTS).bfloat16(), (100 * noise("stream", 512, OUTPUTS)).bfloat16()
    small, residual = update(4, 0.01).to(x), Residual(stream, torch.ones(OUTPUTS).bfloat16())
    wanted = small.scale * x.float() @ small.down.float().T @ small.up.float().T
    with_it, without = (linear(branched(small.times(n)), x, residual=residual).float() for n in (1, 0))
    assert ((with_it - without) * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.1)
