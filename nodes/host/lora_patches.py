"""Our LoRAs as patches that ComfyUI merges into another loader's weights.

Its own readers would give another result than our model does: they norm a DoRA's rows before the update and
not after, and replace a weight whatever the strength.
"""

from typing import Any

import comfy.lora
from comfy.weight_adapter import WeightAdapterBase
from torch import Tensor, nn

from ...h3.weights.lora.adapter import Adapter, Update, comfy_tensors
from ...h3.weights.lora.patch import HEAD_OUTPUTS, Patch


class _WeightPatch(WeightAdapterBase):
    name = "h3pack"

    def __init__(self, loaded_keys: set[str], weights: tuple[Patch, tuple[int, ...] | None]) -> None:
        """Stores a patch, with the weight's new shape if it adds rows. ComfyUI copies it by these arguments."""
        self.loaded_keys, self.weights = loaded_keys, weights

    def calculate_shape(self, key: str) -> tuple[int, ...] | None:
        return self.weights[1]

    def calculate_weight(self, weight: Tensor, key: str, strength: float, *_: Any, **__: Any) -> Tensor:
        return self.weights[0].times(strength).merge_into(weight)


class _BiasPatch(_WeightPatch):
    def calculate_weight(self, weight: Tensor, key: str, strength: float, *_: Any, **__: Any) -> Tensor:
        return _written(weight, self.weights[0].times(strength).bias_after(weight.float()))


def _written(old: Tensor, new: Tensor) -> Tensor:
    """Writes a patched tensor over the old one, in place where it fits, as ComfyUI's own patches do."""
    return old.copy_(new) if old.shape == new.shape else new.to(old.dtype)


def host_patches(adapter: Adapter, dit: nn.Module) -> dict[str, Any]:
    """Converts a LoRA to ComfyUI's patches, by the key of each weight or bias.

    ComfyUI's own LoRA loader would skip an output head that has grown per step.
    """
    plain = {
        layer: change
        for layer, change in adapter.items()
        if isinstance(change, Update) and layer not in HEAD_OUTPUTS
    }
    keys = {f"diffusion_model.{layer}": f"diffusion_model.{layer}.weight" for layer in plain}
    patches: dict[str, Any] = comfy.lora.load_lora(comfy_tensors(plain), keys)
    for layer, change in adapter.items():
        if layer in plain:
            continue
        patch = change.as_patch() if isinstance(change, Update) else change
        rows = patch.parts[0].reach
        grows = rows > HEAD_OUTPUTS.get(layer, rows)
        shape = (rows, dit.get_parameter(f"{layer}.weight").shape[1]) if grows else None
        patches[f"diffusion_model.{layer}.weight"] = _WeightPatch(set(), (patch, shape))
        if grows or any(part.bias is not None for part in patch.parts):
            patches[f"diffusion_model.{layer}.bias"] = _BiasPatch(set(), (patch, shape and shape[:1]))
    return patches
