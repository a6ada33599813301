"""A few layers of the text encoder, quantised as ComfyUI's nvfp4 file is, with no file behind them."""

import re
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import Qwen3VLModel  # noqa: F401 (it cannot be imported once the simulated card is in use)

from comfyui_h3.h3.diffusion.packing import Tag
from comfyui_h3.h3.models.linears import Matrix
from comfyui_h3.h3.models.quant.encodings import ENCODINGS, NVFP4, tiled
from comfyui_h3.h3.models.quant.quantised import Quantised, WeightFormat
from comfyui_h3.h3.models.text_encoder import encoder as text_encoder
from comfyui_h3.h3.request.qwen_inputs import QwenInputs
from comfyui_h3.h3.weights.qwen import QWEN

# The released widths. The vision tower has two blocks of its 27.
FULL_WIDTH = {
    "text_config": {"hidden_size": 5120, "intermediate_size": 25_600, "num_attention_heads": 64},
    "vision_config": {"hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 5120},
}
TOY_WIDTH = {
    "text_config": {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8},
    "vision_config": {"hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 64},
}
_SHARED = {
    "text_config": {"vocab_size": 151_936, "num_key_value_heads": 8, "head_dim": 128},
    "vision_config": {"depth": 2, "deepstack_visual_indexes": [0], "patch_size": 16},
}
_SMOOTHED = "o_proj", "down_proj"  # which have AWQ's factors
_CODE_RMS = 2.9  # of nvfp4's sixteen values
_PICTURE_SIDE = 8  # patches


class RandomWeights:
    """This stands in for the file. All layers share one layer's weights, so they are drawn only once."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._matrices: dict[str, Matrix] = {}

    def plain(self, name: str) -> Tensor:
        shape = self.shapes[name]
        if "norm" in name and name.endswith(".weight"):
            return torch.ones(shape)
        return 0.02 * torch.randn(shape, generator=_seeded(len(name)))

    def read_row(self, name: str, index: int) -> Tensor:
        return torch.randn(self.shapes[name][1], generator=_seeded(index))

    def matrix(self, layer: str) -> Matrix:
        kind = re.sub(r"\.\d+\.", ".0.", layer)
        if kind not in self._matrices:
            if kind.startswith("visual."):
                weight, bias = (self.plain(f"{kind}.{part}").bfloat16() for part in ("weight", "bias"))
                self._matrices[kind] = Matrix(weight, bias)
            else:
                self._matrices[kind] = Matrix(self._quantised(kind), None)
        return self._matrices[kind]

    def _quantised(self, layer: str) -> Quantised:
        (rows, columns), generator = self.shapes[f"{layer}.weight"], _seeded(len(self._matrices))
        # Eight bytes at a draw, since a layer has 244 million.
        words = torch.empty(rows, columns // 16, dtype=torch.int64).random_(-(2**63), None, generator=generator)
        scales = torch.empty(rows, columns // ENCODINGS[NVFP4].group, dtype=torch.uint8)
        scales.random_(0x30, 0x40, generator=generator)  # 0.5 to 1.875, as 8-bit floats
        factors = torch.linspace(0.5, 2, columns) if layer.endswith(_SMOOTHED) else None
        scale = torch.tensor(columns**-0.5 / _CODE_RMS)
        return Quantised(
            WeightFormat(NVFP4), words.view(torch.uint8), scale, tiled(scales), pre_quant_scale=factors
        )


def random_encoder(widths: dict, depth: int, weights: RandomWeights) -> text_encoder.TextEncoder:
    sizes = {key: QWEN[key] | _SHARED[key] | widths[key] for key in widths}
    sizes["text_config"]["num_hidden_layers"] = depth
    with patch.object(text_encoder, "DEPTH", depth):
        encoder = text_encoder.TextEncoder(QWEN | sizes, weights)
        weights.shapes |= {name: tuple(tensor.shape) for name, tensor in encoder.expected_tensors().items()}
    return encoder


def prompts(count: int, tokens: int) -> list[QwenInputs]:
    """Each has other words, and another length."""
    ids = [torch.arange(first, first + tokens - first % 8) for first in range(count)]
    return [QwenInputs(own, torch.full_like(own, Tag.TEXT), {}) for own in ids]


def with_picture(shown: QwenInputs) -> QwenInputs:
    pixels = torch.randn(_PICTURE_SIDE**2, 3 * 2 * 16 * 16, generator=_seeded(0))
    names = "vision_start", *["image"] * (len(pixels) // 4), "vision_end"
    block = torch.tensor([QWEN[f"{name}_token_id"] for name in names])
    return QwenInputs(
        torch.cat([block, shown.ids]),
        torch.cat([torch.full_like(block, Tag.VIDEO), shown.tags]),
        {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, _PICTURE_SIDE, _PICTURE_SIDE]])},
    )


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
