"""Where other layouts keep each of our tensors, and how they arrange it. Our names are ComfyUI's."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor

from ..models.quant.encodings import ROW_SCALES


@dataclass(frozen=True)
class StoredAs:
    """The stored tensors that make up one of our weights. `join` builds ours from them; `split` undoes that."""

    names: tuple[str, ...]
    join: Callable[..., Tensor] = lambda tensor: tensor
    split: Callable[[Tensor], Sequence[Tensor]] = lambda tensor: (tensor,)


KeyMap = Callable[[str], StoredAs]

_DIT_RENAMES = {
    r"^blocks\.": "transformer_blocks.",
    r"^token_refiner\.blocks\.": "token_refiner.refiner_blocks.",
    r"^video_patch_proj": "proj_in",
    r"^audio_patch_proj": "audio_proj_in",
    r"^condition_proj": "context_embedder",
    r"^time_embedder\.proj_in": "time_embedder.linear_1",
    r"^time_embedder\.proj_out": "time_embedder.linear_2",
    r"^final_layer\.norm": "norm_out.norm",
    r"^final_layer\.adaln_proj": "norm_out",
    r"^final_layer\.video_out": "proj_out",
    r"^final_layer\.audio_out": "audio_proj_out",
    r"\.([qk])_norm": r".norm_\1",
    r"\.out_proj": ".to_out.0",
    r"\.mlp\.fc1": ".ff.net.0.proj",
    r"\.mlp\.fc2": ".ff.net.2",
}
_VIDEO_VAE_RENAMES = {
    r"\.down\.": ".down_blocks.",
    r"\.block\.": ".resnets.",
    r"\.downsample\.": ".downsamplers.0.",
    r"\.nin_shortcut": ".conv_shortcut",
    r"\.x_embedder": ".proj_in",
    r"\.to_out": ".to_out.0",
    r"\.ff\.w1": ".ff.net.0.proj",
    r"\.ff\.w2": ".ff.net.2",
}


def unchanged(name: str) -> StoredAs:
    return StoredAs((name,))


def diffusers_dit(name: str) -> StoredAs:
    stored = _renamed(name, _DIT_RENAMES)
    if ".qkv_proj." in stored:
        names = _separate(stored, "qkv_proj")
        return StoredAs(names, lambda *parts: torch.cat(parts), lambda qkv: qkv.chunk(3))
    return _value_first(stored)


def diffusers_image_dit(heads: int) -> KeyMap:
    """Maps our tensor names to H3-Image's in diffusers' layout.

    That layout stores each sampling step's output layer whole and apart.
    """

    def join(first: Tensor, *others: Tensor) -> Tensor:
        return torch.cat([first.float(), *(other.float() - first.float() for other in others)])

    def split(stacked: Tensor) -> Sequence[Tensor]:
        first, *offsets = stacked.chunk(heads)
        return [first, *(first + offset for offset in offsets)]

    def locate(name: str) -> StoredAs:
        layer, _, kind = name.rpartition(".")
        if layer != "final_layer.video_out":
            return diffusers_dit(name)
        return StoredAs(tuple(f"pdd_proj_out.{head}.{kind}" for head in range(heads)), join, split)

    return locate


def per_head_dit(head_dim: int) -> KeyMap:
    """Returns the original layout's key map: our names, but with each head's Q, K and V rows together."""

    def reordered(pattern: str, rows: Tensor) -> Tensor:
        return rearrange(rows, pattern, part=3, d=head_dim) if rows.numel() > 1 else rows  # one scale for all

    def locate(name: str) -> StoredAs:
        if not name.endswith(tuple(f".qkv_proj.{part}" for part in ("weight", *ROW_SCALES))):
            return unchanged(name)
        return StoredAs(
            (name,),
            lambda rows: reordered("(head part d) ... -> (part head d) ...", rows),
            lambda rows: (reordered("(part head d) ... -> (head part d) ...", rows),),
        )

    return locate


def diffusers_video_vae(head_dim: int) -> KeyMap:
    def interleave(*parts: Tensor) -> Tensor:
        return torch.stack([part.unflatten(0, (-1, head_dim)) for part in parts], dim=1).flatten(0, 2)

    def separate(qkv: Tensor) -> Sequence[Tensor]:
        return rearrange(qkv, "(head part d) ... -> part (head d) ...", part=3, d=head_dim).unbind()

    def locate(name: str) -> StoredAs:
        stored = _renamed(name, _VIDEO_VAE_RENAMES)
        if ".to_qkv." in stored:
            return StoredAs(_separate(stored, "to_qkv"), interleave, separate)
        return _value_first(stored)

    return locate


def image_vae(others: KeyMap) -> KeyMap:
    """Returns the key map for H3-Image's VAE, whose convolution before the decoder has no time axis."""
    name = "post_quant_conv.weight"
    flat = StoredAs((name,), lambda kernel: kernel[:, :, None], lambda kernel: (kernel[:, :, 0],))
    return lambda wanted: flat if wanted == name else others(wanted)


def sol_video_vae(prefix: str) -> KeyMap:
    """Returns the key map for Sol-H3-VAE's tensors. As released, its decoder's names have no prefix."""
    return lambda name: unchanged(_renamed(name, {r"^decoder\.": prefix, "transformer_blocks": "blocks"}))


def weight_normed_audio_vae(name: str) -> StoredAs:
    """Locates a tensor in the official audio VAE, which stores convolutions as a length and a direction."""
    if name.startswith(("encoder.", "decoder.")) and name.endswith(".weight"):
        return StoredAs((f"{name}_g", f"{name}_v"), _scaled_to, lambda w: (_length(w), w / _length(w)))
    return unchanged(name)


def transformers_qwen(name: str) -> StoredAs:
    return StoredAs((f"model.{name}",))


def comfy_qwen(name: str) -> StoredAs:
    return StoredAs((re.sub(r"^language_model\.", "model.", name),))


def _renamed(name: str, renames: dict[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def _separate(name: str, fused: str) -> tuple[str, ...]:
    return tuple(name.replace(fused, f"to_{part}") for part in "qkv")


def _swap_halves(tensor: Tensor) -> Tensor:
    return torch.cat(tensor.chunk(2)[::-1])


def _value_first(stored: str) -> StoredAs:
    """Locates a tensor in diffusers' layout, which stores a SwiGLU's value before its gate."""
    if ".ff.net.0.proj." in stored:
        return StoredAs((stored,), _swap_halves, lambda tensor: (_swap_halves(tensor),))
    return unchanged(stored)


def _scaled_to(length: Tensor, direction: Tensor) -> Tensor:
    return direction * (length / _length(direction))


def _length(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, dim=(1, 2), keepdim=True)
