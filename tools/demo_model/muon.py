"""Muon for weight matrices, beside AdamW for the rest: a small network learns in far fewer steps with it.

PyTorch's own is too new for us, and works in bfloat16, which most CPUs multiply slowly.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

_MOMENTUM = 0.95
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
_DECAY = 0.02


def _orthogonalised(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


class Muon:
    def __init__(self, network: nn.Module, matrices: tuple[str, ...], rate: float, adam_rate: float) -> None:
        """Sets up the optimiser. Muon moves the weights whose names end in `matrices`, and AdamW the rest."""
        weights = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        self._matrices = {name: weight for name, weight in weights.items() if name.endswith(matrices)}
        self._others = {name: weight for name, weight in weights.items() if name not in self._matrices}
        self._momenta = {name: torch.zeros_like(weight) for name, weight in self._matrices.items()}
        self._adam = torch.optim.AdamW(self._others.values(), betas=(0.9, 0.98), weight_decay=0, fused=True)
        self._rate, self._adam_rate = rate, adam_rate

    @torch.no_grad()
    def step(self, pace: float) -> None:
        """Takes an optimiser step at a fraction, `pace`, of the learning rates, and clears the gradients."""
        nn.utils.clip_grad_norm_([*self._matrices.values(), *self._others.values()], 1.0)
        for name, weight in self._matrices.items():
            assert weight.grad is not None
            momentum = self._momenta[name].lerp_(weight.grad, 1 - _MOMENTUM)
            update = _orthogonalised(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))
            scale = max(1, len(update) / update.shape[1]) ** 0.5
            weight.mul_(1 - pace * self._rate * _DECAY).sub_(
                update.reshape_as(weight), alpha=pace * self._rate * scale
            )
            weight.grad = None
        self._adam.param_groups[0]["lr"] = pace * self._adam_rate
        self._adam.step()
        self._adam.zero_grad()

    def state(self) -> dict[str, Tensor]:
        tensors = {f"{name}/momentum": momentum for name, momentum in self._momenta.items()}
        for name, weight in self._others.items():
            tensors |= {f"{name}/{key}": value for key, value in self._adam.state[weight].items()}
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self._momenta = {name: tensors[f"{name}/momentum"] for name in self._momenta}
        for name, weight in self._others.items():
            self._adam.state[weight] = {
                key: tensors[f"{name}/{key}"] for key in ("step", "exp_avg", "exp_avg_sq")
            }
