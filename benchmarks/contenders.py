"""A forward of a short DiT with random weights: ours, stock ComfyUI's and diffusers'.

Ours and ComfyUI's take the same tensors, so their results can be compared. None has a text refiner, which
runs once for a whole clip.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from comfyui_h3.h3.checkpoints.configs import ROPE_TENSOR
from comfyui_h3.h3.checkpoints.formats import MARKER, marker
from comfyui_h3.h3.geometry import ClipShape
from comfyui_h3.h3.latents import Latents
from comfyui_h3.h3.lora.adapter import Update
from comfyui_h3.h3.lora.branch import with_loras
from comfyui_h3.h3.models.dit import DiT, DiTConfig, Text
from comfyui_h3.h3.models.functional import frequency_ladder
from comfyui_h3.h3.models.linears import QuantisedLinear
from comfyui_h3.h3.models.quantised import INT8, Format, Quantised
from comfyui_h3.h3.models.runtime import Runtime, hold_resident
from comfyui_h3.h3.packing import Tag, audio_rows, pack, video_rows
from comfyui_h3.h3.schedule import Sigmas

from .peers import load_comfyui

LORA_RANK = 64
_SIGMAS = Sigmas(12 / 13, 3 / 4)  # halfway, at the model's shifts of 12 and 3
_MATRIX = re.compile(r"blocks\.\d+\.(attn\.(qkv|out)_proj|mlp\.fc\d)")


@dataclass(frozen=True)
class Request:
    latents: Latents
    text: Tensor  # as the text encoder gives it

    @classmethod
    def random(cls, config: DiTConfig, shape: ClipShape, text_rows: int, device: torch.device) -> "Request":
        generator = torch.Generator().manual_seed(0)
        sizes = shape.video_latent, shape.audio_latent, (text_rows, config.text_dim)
        video, audio, text = (torch.randn(size, generator=generator).to(device) for size in sizes)
        return cls(Latents(video, audio), text)

    @property
    def tags(self) -> Tensor:
        return torch.full((len(self.text),), Tag.TEXT)


Forward = Callable[[Request], Latents]


def block_flops(config: DiTConfig, rows: int) -> int:
    return 2 * rows * config.block.matrix_weights + 4 * rows**2 * config.block.attention_width


@dataclass(frozen=True)
class Contenders:
    """With `int8`, the blocks' matrices are rotated int8, as in ComfyUI's default file."""

    config: DiTConfig
    device: torch.device
    dtype: torch.dtype
    int8: bool = False

    def ours(self, *, lora: bool = False, low_memory: bool = False, exact: bool = False) -> Forward:
        """`exact` is the yardstick: the same weights as plain float32, with no kernel but PyTorch's."""
        dtype = torch.float32 if exact else self.dtype
        dit = self._empty(dtype)
        tensors = dict(self._tensors)
        for name, weight in self._quantised.items():
            if exact:
                tensors[f"{name}.weight"] = weight.dequantise(dtype)
            else:
                parent, _, leaf = name.rpartition(".")
                setattr(dit.get_submodule(parent), leaf, QuantisedLinear(weight, None))
        _fill(dit, tensors)
        if exact:
            for norm in (layer for layer in dit.modules() if isinstance(layer, nn.RMSNorm)):
                norm.register_forward_hook(lambda *_: None)  # a hooked layer is never fused
        hold = with_loras(hold_resident, dit, [self._lora()] if lora else [])
        runtime = Runtime(hold=hold, low_memory=low_memory)

        def forward(request: Request) -> Latents:
            text = Text(dit.refine_text(request.text.to(dtype), runtime), request.tags)
            return dit(request.latents, _SIGMAS, text, [], runtime)

        return forward

    def comfyui(self) -> Forward:
        load_comfyui(self.device)
        import comfy.ops
        from comfy.ldm.minimax.model import MiniMaxH3Model

        config, block = self.config, self.config.block
        rope = frequency_ladder(config.rope_frequencies, config.rope_theta).to(self.device)
        tensors = self._tensors | {ROPE_TENSOR: rope}
        for name, weight in self._quantised.items():
            parts = weight.tensors | {MARKER: marker(weight.format)}
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        dit = MiniMaxH3Model(
            hidden_size=block.width,
            num_layers=config.depth,
            token_refiner_num_layers=0,
            num_attention_heads=block.heads,
            attention_head_dim=block.head_dim,
            ffn_hidden_size=block.mlp_width,
            text_dim=config.text_dim,
            timestep_input_dim=config.time_input_dim,
            time_embed_hidden_size=config.time_hidden_dim,
            time_embed_dim=config.time_dim,
            rope_inv_freq_len=config.rope_frequencies,
            dtype=self.dtype,
            device=self.device,
            operations=(
                comfy.ops.mixed_precision_ops({}, self.dtype) if self.int8 else comfy.ops.disable_weight_init
            ),
        )
        dit.load_state_dict(tensors, assign=True)
        dit.requires_grad_(False)
        timestep = torch.tensor([1000 * _SIGMAS.video], device=self.device)

        def forward(request: Request) -> Latents:
            slopes = dit(list(request.latents), timestep, request.text.to(self.dtype)[None])
            return Latents(*(-slope for slope in slopes))

        return forward

    def diffusers(self) -> Callable[[Request], object]:
        """With weights of its own, and never int8."""
        from diffusers import MiniMaxH3Transformer3DModel

        config, block = self.config, self.config.block
        with torch.device("meta"):
            dit = MiniMaxH3Transformer3DModel(
                hidden_size=block.width,
                num_layers=config.depth,
                num_refiner_layers=0,
                num_attention_heads=block.heads,
                attention_head_dim=block.head_dim,
                ffn_dim=block.mlp_width,
                text_dim=config.text_dim,
                freq_dim=config.time_input_dim,
                time_embed_hidden_dim=config.time_hidden_dim,
                time_embed_dim=config.time_dim,
                rope_freq_dim=config.rope_frequencies,
            )
        for name, layer in dit.named_children():
            layer.to(torch.float32 if name in dit._keep_in_fp32_modules else self.dtype)
        _fill(dit, self._random(dit.state_dict()))
        dit.rope.inv_freq = frequency_ladder(config.rope_frequencies, config.rope_theta).to(self.device)
        times = 1 - torch.tensor(_SIGMAS, device=self.device)

        def forward(request: Request) -> object:
            packed = pack(request.tags, [], request.latents)
            roles, rows = packed.roles.to(self.device), torch.arange(len(packed.roles), device=self.device)
            return dit(
                video_rows(request.latents.video)[None],
                audio_rows(request.latents.audio)[None],
                request.text.to(self.dtype)[None],
                times,
                roles // len(Tag),
                roles % len(Tag),
                packed.positions.to(self.device),
                *(
                    rows[part]
                    for part in (packed.video[0].rows, packed.audio[0].rows, slice(len(request.text)))
                ),
            )

        return forward

    def _empty(self, dtype: torch.dtype) -> DiT:
        with torch.device("meta"):
            return DiT(replace(self.config, refiner_depth=0), dtype=dtype)

    @cached_property
    def _matrices(self) -> dict[str, torch.Size]:
        layers = self._empty(self.dtype).named_modules()
        return {name: layer.weight.shape for name, layer in layers if _MATRIX.fullmatch(name)}

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        likes = self._empty(self.dtype).state_dict()
        return self._random({n: t for n, t in likes.items() if n.rpartition(".")[0] not in self._quantised})

    @cached_property
    def _quantised(self) -> dict[str, Quantised]:
        generator, weights = torch.Generator(self.device).manual_seed(1), {}
        for name, (rows, columns) in self._matrices.items() if self.int8 else ():
            codes = torch.randint(
                -127, 128, (rows, columns), generator=generator, device=self.device, dtype=torch.int8
            )
            scale = torch.full((rows, 1), (3 / columns) ** 0.5 / 127, device=self.device)
            weights[name] = Quantised(Format(INT8, 64 if columns % 256 else 256), codes, scale)
        return weights

    def _lora(self) -> dict[str, Update]:
        adapter = {}
        for name, (rows, columns) in self._matrices.items():
            sizes = {"down": (LORA_RANK, columns), "up": (rows, LORA_RANK)}
            likes = {part: torch.empty(size, dtype=self.dtype, device="meta") for part, size in sizes.items()}
            adapter[name] = Update(**self._random(likes), scale=0.5)
        return adapter

    def _random(self, likes: dict[str, Tensor]) -> dict[str, Tensor]:
        """Matrices that keep their input's size, and gains and biases large enough that every layer counts."""
        generator, tensors = torch.Generator(self.device).manual_seed(2), {}
        for name, like in likes.items():
            reach = (3 / like.shape[1]) ** 0.5 if like.ndim == 2 else 0.5
            middle = 1 if like.ndim == 1 and name.endswith("weight") else 0
            tensors[name] = torch.empty_like(like, device=self.device)
            tensors[name].uniform_(middle - reach, middle + reach, generator=generator)
        return tensors


def _fill(network: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Shares the tensors that already have the network's dtype."""
    own = network.state_dict()
    network.load_state_dict(own | {name: t.to(own[name].dtype) for name, t in tensors.items()}, assign=True)
    network.requires_grad_(False).eval()
