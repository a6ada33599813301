"""Detecting distilled models' parts in any H3 MODEL: per-step heads, gates and ComfyUI's sparse node."""

from contextlib import suppress
from inspect import signature
from pathlib import Path
from typing import Any

import comfy.lora
from comfy.ldm.minimax.model import FinalLayer
from comfy.patcher_extension import CallbacksMP

from ...h3.base.errors import H3Error
from ...h3.pipeline.speed import VSA
from ...h3.weights.tensor_files import read_header
from .model import VALUES_PER_ROW
from .network import Hosted

LORA_HEADS = "h3pack.heads"  # an attachment: how many per-step heads H3 LoRA has left
_HEAD = "diffusion_model.final_layer.video_out.weight"


def step_heads(model: Any) -> int:
    """Counts a MODEL's per-step output heads once it is patched, by H3 LoRA or by ComfyUI's loaders."""
    patches, backup = model.patches.get(_HEAD, []), model.backup.get(_HEAD)
    # Clones share the network, which may hold another one's patches.
    weight = model.model.diffusion_model.final_layer.video_out.weight if backup is None else backup.weight
    outputs = max([comfy.lora.calculate_shape(patches, weight, _HEAD)[0], *_replacements(model)])
    return max(outputs // VALUES_PER_ROW, model.get_attachment(LORA_HEADS) or 1)


def host_takes_heads() -> bool:
    """Says whether this ComfyUI supports per-step heads. Its network and LoRA loader got them in one update."""
    return "sample_sigmas" in signature(FinalLayer.forward).parameters


def check_heads(model: Any) -> None:
    dit = model.model.diffusion_model
    if host_takes_heads() or step_heads(model) == 1:
        return
    if not isinstance(dit, Hosted) or _replacements(model):
        raise H3Error(
            f"The model has {step_heads(model)} per-step heads, which this ComfyUI's own loaders cannot give "
            "it. Use H3 Loader and H3 LoRA, or update ComfyUI."
        )


def has_gates(model: Any, path: Path | None) -> bool:
    """Says whether a MODEL has FastH3's gates. An older ComfyUI drops them, and then only the file tells."""
    attention = model.model.diffusion_model.blocks[0].attn
    if hasattr(attention, "to_gate_compress") or path is None:
        return getattr(attention, "to_gate_compress", None) is not None
    with suppress(H3Error):
        return any(".to_gate_compress." in name for name in read_header(path).tensors)
    return False


def sparse_node(model: Any) -> str | None:
    """Returns the method of a MODEL's Model Sparse Attention node, or None. Its callback holds its state."""
    for callback in reversed(model.get_callbacks(CallbacksMP.ON_CLEANUP, "block_sparse_attention")):
        for state in (cell.cell_contents for cell in getattr(callback, "__closure__", None) or ()):
            if hasattr(state, "vsa"):
                return VSA if state.vsa else "sla" if getattr(state, "topk_ratio", 0) else "sol-attn"
    return None


def _replacements(model: Any) -> list[int]:
    """Returns the output size of each weight that ComfyUI's patches put in place of the video head."""
    changes = (patch[1] for patch in model.patches.get(_HEAD, []))
    return [len(change[1][0]) for change in changes if isinstance(change, tuple) and change[0:1] == ("set",)]
