"""A forward of a short DiT with random weights: ours, the baseline's, stock ComfyUI's and diffusers'.

All but diffusers' take the same tensors, so their results can be compared. None has a text refiner, which
runs once for a whole clip.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from comfyui_h3.h3.diffusion import schedule
from comfyui_h3.h3.diffusion.geometry import ClipShape
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.packing import Tag, audio_rows, clip_starts, pack, video_rows
from comfyui_h3.h3.diffusion.schedule import Sigmas
from comfyui_h3.h3.models.attention.approximate import Protected, int8_attention, sparse_attention
from comfyui_h3.h3.models.dit.network import DiT, DiTConfig, Text
from comfyui_h3.h3.models.functional import frequency_ladder
from comfyui_h3.h3.models.linears import QuantisedLinear
from comfyui_h3.h3.models.quant.quantised import INT8, Quantised, WeightFormat
from comfyui_h3.h3.models.runtime import Runtime, torch_attention
from comfyui_h3.h3.models.vae.video import VideoVae, VideoVaeConfig
from comfyui_h3.h3.weights.configs import ROPE_TENSOR
from comfyui_h3.h3.weights.formats import MARKER, marker
from comfyui_h3.h3.weights.lora.adapter import Update
from comfyui_h3.h3.weights.lora.applying import add_loras, merge_in_place

from .peers import load_comfyui
from .stock_block import StockBlock, role_runs

LORA_RANK = 64
# The command line merges at load; under ComfyUI the weights are the host's, and stay as they are.
BESIDE, AT_LOAD, AT_EACH_STEP = "applied exactly", "merged at load", "merged at each step"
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

    @property
    def protected(self) -> Protected:
        return Protected(*clip_starts(len(self.text) + self.latents.clip_shape().rows, self.latents))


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

    def ours(
        self,
        attention: str = schedule.EXACT,
        *,
        lora: str | None = None,
        low_memory: bool = False,
        exact: bool = False,
        runtime: Runtime | None = None,
    ) -> Forward:
        """`exact` is the yardstick: the same weights as plain float32, with no kernel but PyTorch's."""
        dit, adapters = self._network(exact), [self.lora()] if lora else []
        if lora == AT_LOAD:
            adapters = merge_in_place(dit, adapters, torch.empty(0, device=self.device, dtype=dit.dtype))
        runtime = replace(runtime or Runtime(), low_memory=low_memory)
        runtime = add_loras(runtime, dit, adapters, self.device, lora == AT_EACH_STEP)

        def forward(request: Request) -> Latents:
            cheaper = {
                schedule.INT8: int8_attention,
                schedule.SPARSE: partial(sparse_attention, request.protected),
            }
            return _forward(dit, request, replace(runtime, attend=cheaper.get(attention, torch_attention)))

        return forward

    def stock(self, attention: str = schedule.EXACT, repeats: int = 1) -> Forward:
        """The baseline, for int8 weights and one request. It goes through its blocks `repeats` times."""
        dit, blocks = self._network(), []

        def forward(request: Request) -> Latents:
            if not blocks:  # they keep the statistics of the step before
                runs = role_runs(pack(request.tags, [], request.latents).roles)
                blocks.extend(StockBlock(block, attention, runs, request.protected) for block in dit.blocks)
            return _forward(dit, request, Runtime(blocks=lambda _: blocks * repeats, chunk_rows=1 << 30))

        return forward

    def _network(self, exact: bool = False) -> DiT:
        dit, tensors = self._empty(torch.float32 if exact else self.dtype), dict(self._tensors)
        for name, weight in self._quantised.items():
            if exact:
                tensors[f"{name}.weight"] = weight.dequantise(dit.dtype)
            else:
                dit.set_submodule(name, QuantisedLinear(weight, None))
        _fill(dit, tensors)
        if exact:
            for norm in (layer for layer in dit.modules() if isinstance(layer, nn.RMSNorm)):
                norm.register_forward_hook(lambda *_: None)  # a hooked layer is never fused
        return dit

    def comfyui(self) -> Forward:
        load_comfyui(self.device)
        import comfy.ops
        from comfy.ldm.minimax.model import MiniMaxH3Model

        config, block = self.config, self.config.block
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
        dit.load_state_dict(self.stored(), assign=True)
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
        _fill(dit, random_tensors(dit.state_dict(), self.device))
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

    def stored(self) -> dict[str, Tensor]:
        """As ComfyUI's file would hold them."""
        rope = frequency_ladder(self.config.rope_frequencies, self.config.rope_theta).to(self.device)
        tensors = self._tensors | {ROPE_TENSOR: rope}
        for name, weight in self._quantised.items():
            parts = weight.tensors | {MARKER: marker(weight.format)}
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        return tensors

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
        plain = {name: like for name, like in likes.items() if name.rpartition(".")[0] not in self._quantised}
        return random_tensors(plain, self.device)

    @cached_property
    def _quantised(self) -> dict[str, Quantised]:
        generator, matrices = torch.Generator(self.device).manual_seed(1), self._matrices if self.int8 else {}
        return {name: random_int8(shape, self.device, generator) for name, shape in matrices.items()}

    def lora(self) -> dict[str, Update]:
        """In RAM, as a file's is."""
        adapter = {}
        for name, (rows, columns) in self._matrices.items():
            sizes = {"down": (LORA_RANK, columns), "up": (rows, LORA_RANK)}
            likes = {part: torch.empty(size, dtype=self.dtype, device="meta") for part, size in sizes.items()}
            adapter[name] = Update(**random_tensors(likes, torch.device("cpu")), scale=0.5)
        return adapter


def random_int8(shape: torch.Size, device: torch.device, generator: torch.Generator) -> Quantised:
    rows, columns = shape
    codes = torch.randint(-127, 128, shape, generator=generator, device=device, dtype=torch.int8)
    scale = torch.full((rows, 1), (3 / columns) ** 0.5 / 127, device=device)
    return Quantised(WeightFormat(INT8, 64 if columns % 256 else 256), codes, scale)


def random_tensors(likes: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Matrices that keep their input's size, and gains and biases large enough that every layer counts."""
    generator, tensors = torch.Generator(device).manual_seed(2), {}
    for name, like in likes.items():
        reach = (3 / like[0].numel()) ** 0.5 if like.ndim > 1 else 0.5
        middle = 1 if like.ndim == 1 and name.endswith("weight") else 0
        tensors[name] = torch.empty_like(like, device=device)
        tensors[name].uniform_(middle - reach, middle + reach, generator=generator)
    return tensors


def int8_video_vae(config: VideoVaeConfig, device: torch.device, exact: bool = False) -> VideoVae:
    """Its decoder alone. `exact` gives the same weights as plain float32."""
    with torch.device("meta"):
        vae = VideoVae(config, torch.float32 if exact else torch.float16)
        likes = VideoVae(config).state_dict()
    del vae.encoder
    _fill(vae, random_tensors({name: likes[name] for name in vae.state_dict()}, device))
    generator = torch.Generator(device).manual_seed(1)
    for name, layer in list(vae.decoder.transformer_blocks.named_modules(prefix="decoder.transformer_blocks")):
        if isinstance(layer, nn.Linear):
            weight = random_int8(layer.weight.shape, device, generator)
            if exact:
                layer.weight.copy_(weight.dequantise(torch.float32))
            else:
                vae.set_submodule(name, QuantisedLinear(weight, layer.bias))
    return vae


def _forward(dit: DiT, request: Request, runtime: Runtime) -> Latents:
    text = Text(dit.refine_text(request.text.to(dit.dtype), runtime), request.tags)
    return dit(request.latents, _SIGMAS, text, [], runtime)


def _fill(network: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Shares the tensors that already have the network's dtype."""
    own = network.state_dict()
    network.load_state_dict(own | {name: t.to(own[name].dtype) for name, t in tensors.items()}, assign=True)
    network.requires_grad_(False).eval()
