"""Qwen3-VL's layer-50 states, through transformers, with only the next few weight matrices in memory."""

import copy
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, Protocol

import torch
from packaging.version import Version
from torch import Tensor, nn

from ..base.errors import H3Error
from ..base.progress import Progress, no_progress
from .empty import without_weights
from .linears import Matrix, StreamedLinear
from .prefetch import has_streams, prefetch_streamed
from .quantised import Quantised
from .runtime import torch_attention

if TYPE_CHECKING:
    from ..request.qwen_inputs import QwenInputs

OLDEST_TRANSFORMERS = "4.57"  # the first with Qwen3-VL; ComfyUI itself accepts older ones
DEPTH = 50
UNUSED_TENSORS = r"^lm_head\.|model\.norm\.|\.layers\.([5-9]\d|\d{3})\."
_IMAGE_TOKEN_TYPE, _VIDEO_TOKEN_TYPE = 1, 2
_ATTENTION = "h3pack"  # our attention's name in transformers' table of them
_AHEAD = 2  # matrices on their way to a GPU


class WeightSource(Protocol):
    def plain(self, name: str) -> Tensor: ...

    def matrix(self, layer: str) -> Matrix: ...

    def read_row(self, name: str, index: int) -> Tensor: ...


def check_transformers() -> None:
    import transformers

    if Version(transformers.__version__).release < Version(OLDEST_TRANSFORMERS).release:
        raise H3Error(
            f"H3's text encoder needs transformers {OLDEST_TRANSFORMERS} or later, and this is "
            f"{transformers.__version__}. Update it: {sys.executable} -m pip install -U transformers"
        )


def _read_exact(source: WeightSource, layer: str) -> Matrix:
    """Qwen's activations have outliers and a prompt has few rows, so its inputs are never quantised."""
    weight, bias = source.matrix(layer)
    if isinstance(weight, Quantised):
        weight = replace(weight, format=replace(weight.format, full_precision=True))
    return Matrix(weight, bias)


def _attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object
) -> tuple[Tensor, None]:
    """With no mask, and a key for every head: either would cost rows² of memory without flash attention.

    PyTorch for Windows has none. There is one unpadded prompt, so no mask is needed.
    """
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    return torch_attention(query, key, value, layer.is_causal), None


class _StreamedEmbedding(nn.Module):
    """Reads only the rows of the prompt's own tokens, and puts its embeddings in their places."""

    def __init__(
        self, source: WeightSource, name: str, dtype: torch.dtype, embedded: Mapping[int, Tensor]
    ) -> None:
        super().__init__()
        self.source, self.name, self.dtype, self.embedded = source, name, dtype, embedded

    def forward(self, ids: Tensor) -> Tensor:
        tokens, indices = ids.cpu().unique(return_inverse=True)
        rows = torch.stack([self.source.read_row(f"{self.name}.weight", token) for token in tokens.tolist()])
        rows = rows.to(self.dtype)[indices]
        for start, embedding in self.embedded.items():
            rows[:, start : start + len(embedding)] = embedding
        return rows.to(ids.device)


class TextEncoder:
    """Qwen3-VL up to layer 50, which reads its weights as it runs and keeps none between calls."""

    def __init__(self, settings: dict[str, Any], source: WeightSource) -> None:
        check_transformers()
        from transformers import Qwen3VLConfig

        self._source = source
        self._config = Qwen3VLConfig.from_dict(copy.deepcopy(settings))
        text = self._config.text_config
        if text.num_hidden_layers < DEPTH:
            raise H3Error(
                f"The text encoder has {text.num_hidden_layers} layers; H3 needs Qwen3-VL-32B's first {DEPTH}."
            )
        text.num_hidden_layers = DEPTH
        self.width: int = text.hidden_size

    def expected_tensors(self) -> dict[str, Tensor]:
        """The tensors that a file must have. The text layers are all alike, so only one is built."""
        single = copy.deepcopy(self._config)
        single.text_config.num_hidden_layers = 1
        tensors = _empty_network(single).state_dict()
        return {
            name.replace(".layers.0.", f".layers.{index}."): tensor
            for index in range(DEPTH)
            for name, tensor in tensors.items()
        }

    def working_bytes(self, tokens: int, device: torch.device, dtype: torch.dtype) -> int:
        """The memory to encode in: the widest matrix as stored, cast and prefetched, and the MLP's work."""
        widest = self._config.text_config.intermediate_size
        matrices = 2 + (_AHEAD if has_streams(device) else 0)
        return (matrices * widest * self.width + 8 * widest * tokens) * dtype.itemsize

    @torch.no_grad()
    def encode(
        self, shown: "QwenInputs", device: torch.device, dtype: torch.dtype, progress: Progress = no_progress
    ) -> Tensor:
        """The prompt's hidden states, as [tokens, width] on the CPU."""
        network = self._streaming_network(device, dtype, shown.embedded)
        steps = [*(network.visual.blocks if shown.vision else ()), *network.language_model.layers]
        done = count(1)
        for layer in steps:
            layer.register_forward_hook(lambda *_: progress(next(done), len(steps)))
        ids = shown.ids[None].to(device)
        is_image, is_video = ids == self._config.image_token_id, ids == self._config.video_token_id
        with prefetch_streamed((layer for step in steps for layer in step.modules()), device, _AHEAD):
            output = network(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                mm_token_type_ids=is_image * _IMAGE_TOKEN_TYPE + is_video * _VIDEO_TOKEN_TYPE,
                use_cache=False,
                **{name: value.to(device) for name, value in shown.vision.items()},
            )
        return output.last_hidden_state[0].cpu()

    def _streaming_network(
        self, device: torch.device, dtype: torch.dtype, embedded: Mapping[int, Tensor]
    ) -> Any:
        from transformers import AttentionInterface

        AttentionInterface.register(_ATTENTION, _attention)
        network = _empty_network(copy.deepcopy(self._config))
        network.set_attn_implementation(_ATTENTION)
        for name, layer in list(network.named_modules()):
            if isinstance(layer, nn.Linear):
                read = partial(_read_exact, self._source, name)
                network.set_submodule(name, StreamedLinear(layer.weight.shape, read))
        tokens = "language_model.embed_tokens"
        network.set_submodule(tokens, _StreamedEmbedding(self._source, tokens, dtype, embedded))
        small = {name: self._source.plain(name).to(device, dtype) for name in network.state_dict()}
        network.load_state_dict(small, assign=True)
        for name, table in self._rotary_tables().items():
            owner, _, leaf = name.rpartition(".")
            setattr(network.get_submodule(owner), leaf, table.to(device))
        return network.eval()

    def _rotary_tables(self) -> dict[str, Tensor]:
        """No file stores these, and the meta device computes none: take them from a Qwen with no layers."""
        hollow = copy.deepcopy(self._config)
        text, vision = hollow.text_config, hollow.vision_config
        text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
        vision.depth, vision.deepstack_visual_indexes = 0, []
        vision.spatial_merge_size = vision.patch_size = 1
        vision.out_hidden_size = vision.num_position_embeddings = 1
        with torch.random.fork_rng(devices=[]):
            return dict(_qwen(hollow).named_buffers())


def _empty_network(config: Any) -> Any:
    with without_weights():
        network = _qwen(config)
    network.language_model.norm = nn.Identity()  # H3 takes the states before the final norm
    return network


def _qwen(config: Any) -> Any:
    from transformers import Qwen3VLModel

    return Qwen3VLModel(config)
