"""Random LoRAs of each kind, under ComfyUI's keys."""

from copy import deepcopy

import torch

from comfyui_h3.h3.weights.lora.stack import Base

from .loras import noise

KINDS = (
    "lora",
    "lokr",
    "factored lokr",
    "loha",
    "wide loha",
    "dora",
    "column dora",
    "lokr dora",
    "diff",
    "set",
)
HEADS = "final_layer.video_out", "final_layer.audio_out"


def kind_tensors(dit, kind, only="", seed=0):
    """For each layer with `only` in its name. A difference or a replacement changes the norms too."""
    base, tensors = Base.of(dit), {}
    for layer in [*base.shapes, *(base.norms if kind in ("diff", "set") else ())]:
        if only in layer:
            roles = _roles(kind, dit.get_submodule(layer), f"{seed}{layer}")
            tensors |= {f"diffusion_model.{layer}.{role}": t.contiguous() for role, t in roles.items()}
    return tensors


def _roles(kind, layer, seed):
    def draw(role, *shape, size=1.0):
        return {role: size * noise(seed + role, *shape)}

    weight = layer.weight.detach()
    small = weight.square().mean().sqrt() / 3
    if kind == "set":
        return {"set_weight": weight + small * noise(seed, *weight.shape)}
    if kind == "diff":
        bias = {} if getattr(layer, "bias", None) is None else draw("diff_b", len(weight), size=0.1)
        return draw("diff", *weight.shape, size=small) | bias

    (outputs, inputs), roles = weight.shape, {"alpha": torch.tensor(2.0)}
    if kind == "factored lokr":
        roles |= draw("lokr_w1_a", 4, 2) | draw("lokr_w1_b", 2, 2)
        roles |= draw("lokr_w2_a", outputs // 4, 3, size=small) | draw("lokr_w2_b", 3, inputs // 2, size=0.5)
    elif "lokr" in kind:  # four copies high, so that Q, K and V each end inside one
        roles |= draw("lokr_w1", 4, 4) | draw("lokr_w2", outputs // 4, inputs // 4, size=small)
    elif "loha" in kind:
        rank = 40 if kind == "wide loha" else 3
        for pair, size in ("hada_w1", small), ("hada_w2", 0.5):
            roles |= draw(f"{pair}_a", outputs, rank, size=size) | draw(f"{pair}_b", rank, inputs)
    else:
        roles |= draw("lora_up.weight", outputs, 4, size=small) | draw("lora_down.weight", 4, inputs)
    if "dora" in kind:
        norms = weight.norm(dim=0 if kind == "column dora" else 1, keepdim=True)
        roles["dora_scale"] = norms * (1 + noise(seed, *norms.shape) / 8)
    return roles


def head_tensors(dit, count, style):
    """Per-step heads as one of their conversions stores them, and the weights and biases that they mean."""
    tensors, meant = {}, {}
    for name in (f"{layer}.{part}" for layer in HEADS for part in ("weight", "bias")):
        own = dit.get_parameter(name).detach()
        offsets = noise(name, count, *own.shape) * own.std() / 4
        meant[name] = torch.cat([own + offsets[0], *offsets[1:]])
        layer, part = name.rsplit(".", 1)
        if style == "set":
            tensors[f"diffusion_model.{layer}.set_{part}"] = meant[name]
        elif style == "whole":
            heads = own + offsets[0] + torch.cat([0 * offsets[:1], offsets[1:]])
            tensors[f"{'proj_out' if 'video' in layer else 'audio_proj_out'}.{part}"] = heads
        else:
            stem, rows = f"diffusion_model.{name.removesuffix('.weight')}", offsets.flatten(0, 1)
            up, down = (torch.eye(len(rows)), rows) if part == "weight" else (rows[:, None], torch.ones(1, 1))
            roles = {"lora_up.weight": up, "lora_down.weight": down, "reshape_weight": torch.tensor(rows.shape)}
            tensors |= {f"{stem}.{role}": tensor for role, tensor in roles.items()}
    return {name: tensor.contiguous() for name, tensor in tensors.items()}, meant


def with_weights(dit, weights):
    copy = deepcopy(dit)
    copy.load_state_dict(dit.state_dict() | weights)
    return copy
