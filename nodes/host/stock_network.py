"""Running ComfyUI's own H3 network beside ours, on the very same layers, so that it takes no more memory."""

from collections.abc import Iterator
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from comfy.ldm.minimax.model import MiniMaxH3Model
from torch import Tensor, nn

from ...h3.base.memory import SPARE_BYTES
from ...h3.diffusion.latents import Latents
from ...h3.models.linears import without_weights
from ...h3.pipeline.doctor.forward import Probe, check_agreement, check_result
from ...h3.pipeline.doctor.privacy import quoted
from ...h3.pipeline.doctor.report import Finding
from ...h3.weights.configs import ROPE_TENSOR
from ...h3.weights.parts import DiTPart
from .attention import OVERRIDE, unhinted
from .model import load_model
from .protocol import SHIFT_OPTIONS


def compare_networks(part: DiTPart, name: str) -> Iterator[Finding]:
    """Runs a small forward of a model as H3 Loader loads it, and again through ComfyUI's own network."""
    patcher, probe = load_model(part), Probe.of(part)
    comfy.model_management.load_models_gpu([patcher], memory_required=2 * SPARE_BYTES)
    ours = _forward(patcher.model.diffusion_model, patcher, probe)
    alone = check_result(name, ours)
    yield alone
    if alone.status != "ok":
        return
    if part.config.step_heads > 1:
        yield Finding("comparison", "ok", "A model with per-step heads is not compared with ComfyUI's network.")
        return
    has_few_bits = bool(part.weights.formats) or patcher.model.get_dtype_inference() != torch.float32
    try:
        stock = _stock_network(patcher.model)
        theirs, nudged = (_forward(stock, patcher, given) for given in (probe, probe.nudged(has_few_bits)))
    except Exception as error:  # the host promises neither that class's arguments nor every format
        text = (
            f"ComfyUI's own network did not run on these weights ({quoted(error)}), so ours was not compared."
        )
        yield Finding("comparison", "warning", text, "Update H3 Pack and ComfyUI.")
        return
    yield check_agreement(ours, theirs, nudged)


def _stock_network(model: Any) -> nn.Module:
    """Builds ComfyUI's network without weights, and gives it our model's layers, which have the same names."""
    ours = model.diffusion_model
    with without_weights():
        stock = MiniMaxH3Model(**model.model_config.unet_config, operations=comfy.ops.manual_cast)
    layers = dict(ours.named_modules())
    for name, layer in list(stock.named_modules()):
        if hasattr(layer, "weight"):
            stock.set_submodule(name, layers[name])
    if ours.config.is_pruned:
        stock.adaln_t_table = ours.adaln_t_table
    stock.rope.inv_freq = _frequencies(model.part)
    return stock


def _frequencies(part: DiTPart) -> Tensor:
    """Returns the RoPE frequencies that ComfyUI would use: the file's own, unless those were rounded."""
    stored = part.weights.files.tensors.get(ROPE_TENSOR)
    if stored is not None and stored.dtype == torch.float32:
        return stored.read()
    return part.rope_tensors[ROPE_TENSOR]


def _forward(network: Any, patcher: Any, probe: Probe) -> Latents:
    """Calls either network as ComfyUI's sampler does, with ComfyUI's usual attention."""
    device, dtype = patcher.load_device, patcher.model.get_dtype_inference()
    options = {
        OVERRIDE: unhinted,
        "sample_sigmas": torch.tensor([probe.sigmas.video, 0.0]),
        **dict(zip(SHIFT_OPTIONS, patcher.model.part.shifts, strict=True)),
    }
    keyframe = {"resolved_frame_index": 0, "latent": probe.first_frame}
    payload = {"keyframes": [keyframe], "cond_video_latents": [probe.first_frame]}
    context = network.preprocess_text_embeds(probe.states[None].to(device, dtype))
    latents = [stream.to(device, dtype) for stream in probe.latents]
    timestep = torch.tensor([1000 * probe.sigmas.video], device=device)
    slopes = network(latents, timestep, context, transformer_options=options, minimax_payload=payload)
    return Latents(*slopes).to("cpu")
