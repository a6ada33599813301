"""transformers' Qwen3-VL, taken apart so that several prompts can go through one layer before the next.

transformers still lays out each prompt: its embeddings, its pictures' places and its positions. That is
done on the CPU, since it reads tensors' values at every turn and would make a GPU wait each time.
"""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..linears import Matrix, StreamedLinear, without_weights
from ..quant.quantised import Quantised
from ..runtime import Prepared, torch_attention

if TYPE_CHECKING:
    from ...request.qwen_inputs import QwenInputs

_IMAGE_TOKEN_TYPE, _VIDEO_TOKEN_TYPE = 1, 2
_ATTENTION = "h3pack"  # our attention's name in transformers' table of them
_TOKENS = "language_model.embed_tokens"


class WeightSource(Protocol):
    def plain(self, name: str) -> Tensor: ...

    def matrix(self, layer: str) -> Matrix: ...

    def read_row(self, name: str, index: int) -> Tensor: ...


@dataclass
class Passage:
    """The state of one prompt on its way through Qwen's text layers."""

    states: Tensor  # [1, tokens, width]
    rotation: tuple[Tensor, ...]  # the cosines and sines of its positions
    picture_rows: Tensor | None
    picture_features: list[Tensor]  # on the CPU; each of the first layers adds the next to those rows

    def go_through(self, layer: nn.Module) -> None:
        self.states = layer(self.states, position_embeddings=self.rotation)
        if self.picture_features:
            self.states[0, self.picture_rows] += self.picture_features.pop(0).to(self.states)


class QwenNetwork:
    """The Qwen3-VL network, with its small tensors loaded and its matrices read from `source` at each use."""

    def __init__(self, config: Any, source: WeightSource, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_ATTENTION, _attention)
        self._config, self._device = config, device
        self._qwen = qwen = empty_qwen(copy.deepcopy(config))
        qwen.set_attn_implementation(_ATTENTION)
        for name, layer in list(qwen.named_modules()):
            if isinstance(layer, nn.Linear):
                qwen.set_submodule(name, _SharedLinear(layer.weight.shape, partial(_read_exact, source, name)))
        self._embedding = _StreamedEmbedding(source, dtype)
        qwen.set_submodule(_TOKENS, self._embedding)
        small = {name: source.plain(name).to(device, dtype) for name in qwen.state_dict()}
        qwen.load_state_dict(small, assign=True)
        for name, table in _rotary_tables(config).items():
            owner, _, leaf = name.rpartition(".")
            place = device if name.startswith("visual.") else torch.device("cpu")
            setattr(qwen.get_submodule(owner), leaf, table.to(place))
        qwen.eval()

        self.vision: Any = qwen.visual
        # Through a weak reference, so that the tower's weights are freed without a garbage collection.
        self.vision.forward = partial(_run_beside, device, weakref.proxy(self.vision))
        for merger in self.vision.merger, *self.vision.deepstack_merger_list:
            merger.register_forward_hook(lambda _, given, features: features.cpu())
        # Without its layers, Qwen's forward gives the states that enter the first.
        self.layers: Sequence[nn.Module] = list(qwen.language_model.layers)
        qwen.language_model.layers = nn.ModuleList()

    def begin(self, shown: "QwenInputs") -> Passage:
        """Embeds a prompt, and puts its pictures and videos through the vision tower."""
        text = self._qwen.language_model
        ids = shown.ids[None]
        is_image, is_video = ids == self._config.image_token_id, ids == self._config.video_token_id
        given: dict[str, Any] = {}
        rotation: list[Tensor] = []
        self._embedding.embedded = shown.embedded
        with (
            text.register_forward_pre_hook(lambda _, __, named: given.update(named), with_kwargs=True),
            text.rotary_emb.register_forward_hook(lambda _, __, tables: rotation.extend(tables)),
        ):
            output = self._qwen(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                mm_token_type_ids=is_image * _IMAGE_TOKEN_TYPE + is_video * _VIDEO_TOKEN_TYPE,
                use_cache=False,
                **shown.vision,
            )
        rows, features = None, []
        if shown.vision:
            rows = given["visual_pos_masks"][0].nonzero()[:, 0].to(self._device)
            features = list(given["deepstack_visual_embeds"])
        states = output.last_hidden_state.to(self._device)
        return Passage(states, tuple(table.to(self._device) for table in rotation), rows, features)


@contextmanager
def holding(part: nn.Module) -> Iterator[None]:
    """Keeps each of a module's streamed matrices on the device from its first use until the block ends."""
    linears = [layer for layer in part.modules() if isinstance(layer, _SharedLinear)]
    for linear in linears:
        linear.is_held = True
    try:
        yield
    finally:
        for linear in linears:
            linear.is_held, linear.held = False, None


def empty_qwen(config: Any) -> Any:
    """Builds the Qwen3-VL network on the meta device, with no weights."""
    with without_weights():
        network = _qwen(config)
    network.language_model.norm = nn.Identity()  # H3 takes the states before the final norm
    return network


class _SharedLinear(StreamedLinear):
    """A streamed linear layer that can serve several prompts with one fetch of its weight."""

    is_held = False
    held: Prepared | None = None

    def prepare(self, like: Tensor) -> Prepared:
        if not self.is_held:
            return super().prepare(like)
        if self.held is None:
            self.held = super().prepare(like)
        return self.held


class _StreamedEmbedding(nn.Module):
    """A token embedding that reads only the rows in use, and splices in a prompt's own embeddings."""

    def __init__(self, source: WeightSource, dtype: torch.dtype) -> None:
        super().__init__()
        self._row = cache(lambda token: source.read_row(f"{_TOKENS}.weight", token).to(dtype))
        self.embedded: Mapping[int, Tensor] = {}

    def forward(self, ids: Tensor) -> Tensor:
        tokens, indices = ids.unique(return_inverse=True)
        rows = torch.stack([self._row(token) for token in tokens.tolist()])[indices]
        for start, embedding in self.embedded.items():
            rows[:, start : start + len(embedding)] = embedding
        return rows


class _Following(TorchFunctionMode):
    """A torch mode that moves a CPU tensor to the device when it is used with a tensor that is there."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        is_on_device = any(isinstance(each, Tensor) and each.device.type != "cpu" for each in args)
        if is_on_device and func is not Tensor.copy_:  # which is how the prefetcher brings weights
            args = [self._moved(each) for each in args]
        return func(*args, **(kwargs or {}))

    def _moved(self, given: object) -> object:
        if isinstance(given, Tensor) and given.ndim:  # a scalar mixes with any device, and may be a size
            return given.to(self._device)
        return given


def _run_beside(device: torch.device, tower: nn.Module, pixels: Tensor, **named: Any) -> Any:
    """Runs Qwen's vision tower on the device, with the pictures' sizes left on the CPU.

    Each version of transformers derives other tables from those sizes, and leaves them where the sizes are.
    """
    forward = partial(tower.__class__.forward, tower)
    if device.type == "cpu":
        return forward(pixels, **named)
    with _Following(device):
        return forward(pixels.to(device), **named)


def _read_exact(source: WeightSource, layer: str) -> Matrix:
    """Reads a Qwen layer, marked so that its inputs, which have outliers and few rows, are never quantised."""
    weight, bias = source.matrix(layer)
    if isinstance(weight, Quantised):
        weight = replace(weight, format=replace(weight.format, full_precision=True))
    return Matrix(weight, bias)


def _attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object
) -> tuple[Tensor, None]:
    """Computes Qwen's attention with no mask, and with keys and values repeated for every head.

    Either would cost rows² of memory without flash attention, which PyTorch for Windows lacks. A prompt is
    never padded, so no mask is needed.
    """
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    return torch_attention(query, key, value, layer.is_causal), None


def _rotary_tables(config: Any) -> dict[str, Tensor]:
    """Computes Qwen's RoPE tables in a copy with no layers, since files and the meta device give none."""
    hollow = copy.deepcopy(config)
    text, vision = hollow.text_config, hollow.vision_config
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
    vision.depth, vision.deepstack_visual_indexes = 0, []
    vision.spatial_merge_size = vision.patch_size = 1
    vision.out_hidden_size = vision.num_position_embeddings = 1
    with torch.random.fork_rng(devices=[]):
        return dict(_qwen(hollow).named_buffers())


def _qwen(config: Any) -> Any:
    from transformers import Qwen3VLModel

    return Qwen3VLModel(config)
