"""The text encoder: Qwen3-VL's layer-50 states for prompts, with few of its weights in memory at a time."""

import copy
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from packaging.version import Version
from torch import Tensor

from ...base.reporting import H3Error, Progress, no_progress
from ..flops import attention_flops
from ..prefetch import has_streams, prefetch_streamed
from .kept_weights import KeptWeights
from .qwen_network import QwenNetwork, WeightSource, empty_qwen, holding

if TYPE_CHECKING:
    from ...request.qwen_inputs import QwenInputs

OLDEST_TRANSFORMERS = "4.57"  # the first with Qwen3-VL; ComfyUI itself accepts older ones
DEPTH = 50
UNUSED_TENSORS = r"^lm_head\.|model\.norm\.|\.layers\.([5-9]\d|\d{3})\."
_AHEAD = 2  # matrices on their way to a GPU
_AHEAD_OF_GROUP = 4  # twice as many are being read, so the next layer's seven are ready when it begins


def check_transformers() -> None:
    import transformers

    if Version(transformers.__version__).release < Version(OLDEST_TRANSFORMERS).release:
        raise H3Error(
            f"H3's text encoder needs transformers {OLDEST_TRANSFORMERS} or later, and this is "
            f"{transformers.__version__}. Update it: {sys.executable} -m pip install -U transformers"
        )


class TextEncoder:
    """H3's text encoder: Qwen3-VL up to layer 50, which reads its weights as it runs."""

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
        """Lists the tensors that a text encoder's file must have. Its layers are alike, so one is built."""
        single = copy.deepcopy(self._config)
        single.text_config.num_hidden_layers = 1
        tensors = empty_qwen(single).state_dict()
        return {
            name.replace(".layers.0.", f".layers.{index}."): tensor
            for index in range(DEPTH)
            for name, tensor in tensors.items()
        }

    def working_bytes(self, tokens: int, device: torch.device, dtype: torch.dtype) -> int:
        """Estimates the device memory to encode one prompt.

        That is the widest matrix as stored, cast and prefetched, and the MLP's work.
        """
        widest = self._config.text_config.intermediate_size
        matrices = 2 + (_AHEAD if has_streams(device) else 0)
        return (matrices * widest * self.width + 8 * widest * tokens) * dtype.itemsize

    def group_bytes(self, prompts: Sequence["QwenInputs"], device: torch.device, dtype: torch.dtype) -> int:
        """Estimates the device memory to encode several prompts together.

        They also need a whole layer or the vision tower, and all their states.
        """
        text = self._config.text_config
        lengths = [len(shown.ids) for shown in prompts]
        alone = self.working_bytes(max(lengths), device, dtype)
        if len(prompts) == 1:
            return alone
        heads = text.num_attention_heads + text.num_key_value_heads
        held = self.width * (3 * text.intermediate_size + 2 * heads * text.head_dim)
        if any(shown.vision for shown in prompts):
            held = max(held, self._vision_weights())
        widest = text.intermediate_size * self.width
        held -= widest  # which a lone prompt holds too
        if has_streams(device):
            held += (_AHEAD_OF_GROUP - _AHEAD) * widest
        return alone + (held + sum(lengths) * (self.width + 2 * text.head_dim)) * dtype.itemsize

    def waiting_bytes(self, shown: "QwenInputs", dtype: torch.dtype) -> int:
        """Estimates the RAM that a prompt holds while it waits to be encoded with others.

        That is its pixels, vision features and result.
        """
        copies = 1
        if shown.vision:
            copies += len(self._config.vision_config.deepstack_visual_indexes)
        given = sum(tensor.nbytes for tensor in (*shown.vision.values(), *shown.embedded.values()))
        return given + copies * len(shown.ids) * self.width * dtype.itemsize

    def flops(self, shown: "QwenInputs") -> int:
        """Calculates the FLOPs of encoding a prompt, with its pictures and videos."""
        text, vision, tokens = self._config.text_config, self._config.vision_config, len(shown.ids)
        heads = text.num_attention_heads + text.num_key_value_heads
        weights = self.width * (3 * text.intermediate_size + 2 * heads * text.head_dim)
        attention = attention_flops(tokens, tokens, text.num_attention_heads * text.head_dim)
        count: int = DEPTH * (2 * tokens * weights + attention)
        block = vision.hidden_size * (4 * vision.hidden_size + 2 * vision.intermediate_size)
        mergers = (self._vision_weights() - vision.depth * block) // vision.spatial_merge_size**2
        embedding = 3 * vision.temporal_patch_size * vision.patch_size**2 * vision.hidden_size
        for kind in "image", "video":
            for grid in shown.vision.get(f"{kind}_grid_thw", ()):
                frames, patches = int(grid[0]), int(grid[1] * grid[2])
                count += frames * 2 * patches * (embedding + vision.depth * block + mergers)
                count += frames * vision.depth * attention_flops(patches, patches, vision.hidden_size)
        return count

    def encode(
        self,
        shown: "QwenInputs",
        device: torch.device,
        dtype: torch.dtype,
        progress: Progress = no_progress,
        kept: KeptWeights | None = None,
    ) -> Tensor:
        """Encodes a prompt to its hidden states, as [tokens, width] on the CPU."""
        return self.encode_group([shown], device, dtype, progress, kept)[0]

    @torch.no_grad()
    def encode_group(
        self,
        prompts: Sequence["QwenInputs"],
        device: torch.device,
        dtype: torch.dtype,
        progress: Progress = no_progress,
        kept: KeptWeights | None = None,
    ) -> list[Tensor]:
        """Encodes several prompts to their hidden states, with one read of the weights for all.

        The prompts take turns at a layer and are never batched, so each gives the bits that it gives alone.
        """
        source = self._source if kept is None else kept.over(self._source)
        network = QwenNetwork(self._config, source, device, dtype)
        # A prompt's pictures go through the vision tower together, and then its videos.
        looks = sum(name.startswith("pixel_values") for shown in prompts for name in shown.vision)
        blocks = list(network.vision.blocks) if looks else []
        done = count(1)
        total = looks * len(blocks) + len(prompts) * len(network.layers)
        steps = [*blocks, *network.layers]
        for step in steps:
            step.register_forward_hook(lambda *_: progress(next(done), total))

        is_group = len(prompts) > 1
        hold = holding if is_group else nullcontext  # a lone prompt needs one matrix at a time
        ahead = _AHEAD_OF_GROUP if is_group else _AHEAD
        with prefetch_streamed((layer for step in steps for layer in step.modules()), device, ahead):
            with hold(network.vision):
                passages = [network.begin(shown) for shown in prompts]
            for layer in network.layers:
                with hold(layer):
                    for passage in passages:
                        passage.go_through(layer)
        return [passage.states[0].cpu() for passage in passages]

    def _vision_weights(self) -> int:
        vision = self._config.vision_config
        block = vision.hidden_size * (4 * vision.hidden_size + 2 * vision.intermediate_size)
        merged = vision.hidden_size * vision.spatial_merge_size**2
        mergers = 1 + len(vision.deepstack_visual_indexes)
        return vision.depth * block + mergers * merged * (merged + vision.out_hidden_size)
