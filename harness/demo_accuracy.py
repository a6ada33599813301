"""How far each solver and each approximation moves the demo model's clips."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from comfyui_h3.h3.diffusion.geometry import ClipShape
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.packing import clip_starts
from comfyui_h3.h3.diffusion.sampling import denoise, draw_noise
from comfyui_h3.h3.diffusion.schedule import SamplerSettings, Shifts, Sigmas, shifted
from comfyui_h3.h3.diffusion.solvers import SOLVERS
from comfyui_h3.h3.models.attention.approximate import SPARSE_HEAD_DIM, Protected, sparse_attention
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.models.linears import QuantisedLinear
from comfyui_h3.h3.models.prefetch import matrix_layers
from comfyui_h3.h3.models.quant.int8 import PreparedInt8
from comfyui_h3.h3.models.quant.quantised import INT8, Quantised, WeightFormat
from comfyui_h3.h3.models.runtime import Runtime, prepare_resident
from comfyui_h3.h3.pipeline.encode.prompts import encode_text
from comfyui_h3.h3.pipeline.sample.fast_paths import DENSE_FRACTION
from comfyui_h3.h3.request.shot import Shot
from comfyui_h3.h3.weights.demo import CANVAS
from comfyui_h3.h3.weights.folders import CheckpointFolder

from .demo_checks import spread_scenes
from .training import CONTEXT

_ROTATION = 64  # the released files' 256 does not divide the demo's widths
# The runtime for a step at these levels, in a clip with these protected rows.
RuntimeAt = Callable[[Sigmas, Protected], Runtime]


class Sampler:
    def __init__(self, model: Path, clips: int, frames: int) -> None:
        folder, self._shape = CheckpointFolder(model), ClipShape(CANVAS, frames)
        self._dit, encoder = folder.dit().load(CONTEXT.device, CONTEXT.dtype), folder.text_encoder()
        texts = (
            encode_text(CONTEXT, encoder, each.prompt(), Shot(self._shape)) for each in spread_scenes(clips)
        )
        self._texts = [Text(self._dit.refine_text(text.states, Runtime()), text.tags) for text in texts]

    @torch.no_grad()
    def sample(self, settings: SamplerSettings, runtime_at: RuntimeAt = lambda *_: Runtime()) -> list[Latents]:
        def predict(text: Text, latents: Latents, sigmas: Sigmas) -> Latents:
            protected = Protected(*clip_starts(len(text.tags) + self._shape.rows, latents))
            return self._dit(latents, sigmas, text, [], runtime_at(sigmas, protected))

        run = partial(denoise, schedule=settings.schedule(), solver=SOLVERS[settings.solver])
        return [
            run(partial(predict, text), draw_noise(seed, self._shape, [])[1])
            for seed, text in enumerate(self._texts)
        ]

    def int8(self, with_inputs: bool) -> RuntimeAt:
        """The blocks' matrices as in an int8 file: dequantised, or by comfy-kitchen's own int8 product."""
        from comfy_kitchen.tensor import QuantizedTensor

        matrices = set(matrix_layers(self._dit))

        @cache
        def quantised(layer: torch.nn.Module) -> Quantised:
            options = {"per_channel": True, "convrot": True, "convrot_groupsize": _ROTATION}
            parts = QuantizedTensor.from_float(layer.weight, "TensorWiseINT8Layout", **options).state_dict(
                "weight"
            )
            return Quantised(WeightFormat(INT8, _ROTATION), **parts)

        def prepare(layer: torch.nn.Module, like: Tensor):
            if layer not in matrices:
                return prepare_resident(layer, like)
            if with_inputs:
                return nullcontext(PreparedInt8(quantised(layer), None))
            return prepare_resident(QuantisedLinear(quantised(layer), None), like)

        return lambda *_: Runtime(prepare=prepare, fuse=False)


def sparse(sigmas: Sigmas, protected: Protected) -> Runtime:
    """comfy-kitchen's reference, on the steps that a render makes sparse. Zeros widen the heads to its size."""

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        width = query.shape[-1]
        parts = query * (SPARSE_HEAD_DIM / width) ** 0.5, key, value
        return sparse_attention(protected, *(F.pad(part, (0, SPARSE_HEAD_DIM - width)) for part in parts))[
            ..., :width
        ]

    is_sparse = sigmas.video <= shifted(1 - DENSE_FRACTION, Shifts().video)
    return Runtime(attend=attend) if is_sparse else Runtime()


def errors(clips: list[Latents], references: list[Latents]) -> list[float]:
    """For each stream, the median clip's distance from its reference, over that reference's length."""
    each = [
        [(x - y).norm() / y.norm() for x, y in zip(*pair, strict=True)]
        for pair in zip(clips, references, strict=True)
    ]
    return torch.tensor(each).quantile(0.5, dim=0).tolist()
