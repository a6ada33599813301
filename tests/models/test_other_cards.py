"""AMD and RTX 20 cards get the kernels that comfy-kitchen has for them, and no fallback in their place."""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from comfyui_h3.h3.base.devices import compute_dtype
from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.models import fusing, kitchen, runtime
from comfyui_h3.h3.models.attention.approximate import int8_obstacle, sparse_obstacle
from comfyui_h3.h3.models.quant import kernels
from comfyui_h3.h3.models.quant.encodings import FP8, INT8, MXFP8, W4A8
from comfyui_h3.h3.models.quant.kernels import widened
from comfyui_h3.h3.models.quant.quantised import Quantised, WeightFormat
from comfyui_h3.harness import production
from comfyui_h3.harness.contenders import Contenders, Request
from comfyui_h3.harness.simulated_cuda import CUDA, simulated_card

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build"),
    pytest.mark.skipif(bool(kitchen.lacking("vsa2_attn")), reason="needs comfy-kitchen 0.2.44"),
]
ROTATED, BF16 = WeightFormat(INT8, 256), torch.bfloat16
RDNA2, RDNA3 = "gfx1030", "gfx1100"


class HipKernels:
    """Counts the calls that comfy-kitchen's own Python for HIP makes of its compiled half."""

    def __init__(self):
        self.calls = Counter()

    def __getattr__(self, name):
        def call(*_, **__):
            self.calls[name] += 1
            return 1 << 20  # for those that give a limit

        return call


@contextmanager
def amd_card(architecture):
    """Its capability is what ROCm reports. Any call of the CUDA backend's compiled half raises."""
    from comfy_kitchen import registry, sage_attention
    from comfy_kitchen.backends import cuda, hip

    compiled = HipKernels()
    with (
        simulated_card(capability=(int(architecture[3:5]), int(architecture[5]))),
        patch.multiple(torch.version, hip="7.2", cuda=None),
        patch.multiple(hip, _C=compiled, _EXT_AVAILABLE=True, _dl=lambda tensor: tensor),
        patch.object(hip, "SOL_ATTN_HEAD_DIMS", (128,)),
        patch.object(hip, "_visible_gfx_arches", lambda: (architecture,)),
        patch("comfy_kitchen._hip_backend", hip, create=True),
        patch.object(sage_attention, "_hip_backend", hip),
        patch.object(cuda, "_C", None),
        patch.object(registry, "_priority", ["hip"]),
        patch.dict(registry._unavailable),
        patch.object(runtime, "has_fused_attention", lambda *_: True),
    ):
        hip._register()
        yield compiled.calls


def forward(attention, dtype):
    config = replace(production.PRUNED_DIT, depth=1, refiner_depth=0)
    request = Request.random(config, ClipShape(Canvas(512, 288), 5), 64, CUDA)
    Contenders(config, CUDA, dtype, int8=True).ours(attention)(request)
    assert kitchen.failed_trials() == []


def test_an_amd_card_multiplies_in_int8_and_fuses():
    with amd_card(RDNA3) as calls:
        assert int8_obstacle(CUDA, BF16, 128) is None
        forward("int8", BF16)
        calls.clear()  # of the trials
        forward("int8", BF16)
        with kitchen.without_new_trials():  # whose workspace only the compiled half can size
            assert sparse_obstacle(CUDA, BF16, 128, 40_000) is None
    assert calls["int8_gemm"] >= 4 and calls["rms_rope"] and calls["rms_adaln"] and calls["sage_sdpa"]


def test_an_amd_card_is_spared_what_only_the_cuda_backend_has():
    with amd_card(RDNA3) as calls:
        assert "NVIDIA" in kernels.codes_obstacle(kernels.trial_weight(ROTATED, CUDA), CUDA, BF16)
        assert all(
            "NVIDIA" in kernels.product_obstacle(WeightFormat(name), CUDA, BF16) for name in (FP8, MXFP8)
        )
        codes, scales = torch.zeros(64, 128, dtype=torch.int8), torch.ones(64, 16)
        widened(Quantised(WeightFormat(W4A8, 256), codes, torch.ones(64, 1), scales).to(CUDA))
        assert calls["dequant_int4_grouped_to_int8"] == 2 and kitchen.failed_trials() == []  # and its trial


def test_an_amd_card_without_matrix_cores_gets_only_the_elementwise_kernels():
    with amd_card(RDNA2) as calls:
        refused = [kernels.product_obstacle(ROTATED, CUDA, BF16), int8_obstacle(CUDA, BF16, 128)]
        refused.append(sparse_obstacle(CUDA, BF16, 128, 40_000))
        assert all("has no kernel for this card" in obstacle for obstacle in refused) and not calls
        assert fusing.fuses_modulation(CUDA, BF16) and fusing.fuses_rotation(CUDA, BF16, 128, 48)


def test_an_amd_card_that_the_library_does_not_know_is_told_why():
    with amd_card("gfx1010"):
        obstacle = kernels.product_obstacle(ROTATED, CUDA, BF16)
    assert "did not load its HIP kernels" in obstacle and "gfx1010" in obstacle


def test_an_rtx_20_card_has_int8_products_and_sparse_attention_in_float32():
    with simulated_card(capability=(7, 5)) as card:
        assert compute_dtype(CUDA) == torch.float32
        assert sparse_obstacle(CUDA, torch.float32, 128, 40_000) is None
        forward("sparse", torch.float32)
        tally = card.count()
        forward("sparse", torch.float32)
    assert tally.calls["sol_attn"] and tally.calls["rms_adaln"]
    assert tally.calls["cutlass_turing_int8_dequant"] + tally.calls["cublas_gemm_int8"] >= 4


def test_the_rotation_is_not_fused_in_a_precision_that_only_a_fallback_takes():
    with simulated_card(capability=(7, 5)):
        assert not fusing.fuses_rotation(CUDA, torch.float32, 128, 48) and kitchen.failed_trials() == []
        assert fusing.fuses_rotation(CUDA, torch.float16, 64, 24)


def test_a_card_older_than_the_library_asks_is_refused_sparse_attention():
    with simulated_card(capability=(7, 0)):
        assert "capability 7.5" in sparse_obstacle(CUDA, torch.float32, 128, 40_000)


@pytest.mark.parametrize(("capability", "handed"), [((7, 5), torch.float32), ((8, 9), BF16)])
def test_float32_reaches_sparse_attention_only_on_a_card_that_takes_it(capability, handed, monkeypatch):
    def attend(query, *others, **options):
        seen.append(query.dtype)
        return own(query, *others, **options)

    seen, own = [], pytest.importorskip("comfy_kitchen").sol_attn
    monkeypatch.setattr("comfy_kitchen.sol_attn", attend)
    with simulated_card(capability=capability):
        assert sparse_obstacle(CUDA, torch.float32, 128, 40_000) is None
    assert seen == [handed]
