"""The state that training changes: the LoRA in float32, and its optimiser."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..base.errors import H3Error
from ..models.dit.block import MATRICES
from ..weights.lora.adapter import Update
from ..weights.lora.stack import Base
from .plan import derive_seed
from .settings import LoraSettings

_ADAM_EPSILON = 1e-12  # real gradients are near 4e-9, which the usual 1e-8 would swamp
_WEIGHT_DECAY = 1e-4
_MAX_GRADIENT_NORM = 1.0


class Learner:
    """The LoRA in training, and its optimiser. It allocates all at once, so the rest can go to the model."""

    def __init__(self, dit: nn.Module, settings: LoraSettings, device: torch.device) -> None:
        """Creates a fresh LoRA, which changes nothing yet. Only the shapes of `dit` are read."""
        self.adapter: dict[str, Update] = {}
        self.weights: dict[str, Tensor] = {}
        for layer, (outputs, inputs) in Base.of(dit).shapes.items():
            if layer.startswith("blocks.") and layer.endswith(MATRICES):
                generator = torch.Generator("cpu").manual_seed(derive_seed(settings.seed, layer))
                down = (2 * torch.rand(settings.rank, inputs, generator=generator) - 1) / math.sqrt(inputs)
                down, up = (t.to(device).requires_grad_() for t in (down, torch.zeros(outputs, settings.rank)))
                self.adapter[layer] = Update(down, up, settings.LORA_SCALE)
                self.weights |= {f"{layer}.down": down, f"{layer}.up": up}
        self._optimiser = torch.optim.AdamW(
            self.weights.values(), settings.learning_rate, eps=_ADAM_EPSILON, weight_decay=_WEIGHT_DECAY
        )
        for weight in self.weights.values():
            weight.grad = torch.zeros_like(weight)
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self._optimiser.state[weight] = {"step": torch.tensor(0.0), **moments}

    def gradients(self) -> list[Tensor]:
        """Returns the LoRA's gradients: its own tensors, not copies."""
        return [weight.grad for weight in self.weights.values() if weight.grad is not None]

    def step(self) -> float:
        """Takes an optimiser step with the gradients gathered so far, and returns their norm."""
        norm = nn.utils.clip_grad_norm_(self.weights.values(), _MAX_GRADIENT_NORM).item()
        if not math.isfinite(norm):
            raise H3Error(
                "The LoRA's gradient is NaN or infinite, so training stopped before applying it. "
                "Lower the learning rate."
            )
        self._optimiser.step()
        self._optimiser.zero_grad(set_to_none=False)
        return norm

    def state(self) -> dict[str, Tensor]:
        """Returns the LoRA's weights and optimiser state, for a checkpoint: its own tensors, not copies."""
        tensors = {}
        for name, weight in self.weights.items():
            tensors[name] = weight.detach()
            tensors |= {f"{name}.{kind}": value for kind, value in self._optimiser.state[weight].items()}
        return tensors

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(saved[name])
