"""Builds Qwen's input: labelled pictures, videos and sounds, then the prompt, with no chat template."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from ..base.reporting import H3Error
from ..diffusion.packing import Tag
from .embeddings import EmbeddingName, EmbeddingSource, split_prompt
from .labels import PICTURE_PIXELS, VIDEO_PIXELS, Shown, ShownVideo, kind_of, number
from .prompts import check_prompt

# In the order of their ids, which follow Qwen's own.
H3_TOKENS = (
    "<d>",
    "</d>",
    "<|cutoff|>",
    "<|lyrics_start|>",
    "<|lyrics_end|>",
    "<|caption_start|>",
    "<|caption_end|>",
)
_H3_TOKEN = re.compile("(" + "|".join(map(re.escape, H3_TOKENS)) + ")")

_PATCHES = {
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
# The released processors. An "edge" is a count of pixels.
_EDGES = "shortest_edge", "longest_edge"
IMAGE_SETTINGS: dict[str, Any] = {**_PATCHES, "size": dict(zip(_EDGES, PICTURE_PIXELS, strict=True))}
VIDEO_SETTINGS: dict[str, Any] = {**_PATCHES, "size": dict(zip(_EDGES, VIDEO_PIXELS, strict=True))}


@dataclass(frozen=True, eq=False)
class QwenInputs:
    """Qwen's input as CPU tensors: all that its result depends on besides its weights."""

    ids: Tensor  # [tokens]
    tags: Tensor  # [tokens], the DiT's tag for each
    vision: dict[str, Tensor]  # the pictures and videos as Qwen's forward takes them
    # Embeddings, each [tokens, width], by their first position. The ids there only keep the place.
    embedded: dict[int, Tensor] = field(default_factory=dict)


class QwenProcessor:
    def __init__(
        self,
        tokenizer_folder: Path,
        embeddings: EmbeddingSource,
        image_settings: dict[str, Any],
        video_settings: dict[str, Any] = VIDEO_SETTINGS,
    ) -> None:
        import transformers

        try:
            self._tokenizer = transformers.Qwen2TokenizerFast.from_pretrained(
                tokenizer_folder, local_files_only=True
            )
        except Exception as error:  # its parsers raise plain exceptions
            raise H3Error(f"Cannot read the tokenizer in {tokenizer_folder}: {error}") from None
        vocabulary = self._tokenizer.get_vocab()
        if not {"<|image_pad|>", "a"} <= vocabulary.keys():
            raise H3Error(f"{tokenizer_folder} does not hold Qwen's whole tokenizer. Download it again.")
        self._tokenizer.add_tokens(
            [token for token in H3_TOKENS if token not in vocabulary], special_tokens=True
        )
        self._image_settings, self._video_settings = image_settings, video_settings
        self.embeddings = embeddings

    def with_embeddings(self, embeddings: EmbeddingSource) -> "QwenProcessor":
        processor = copy.copy(self)
        processor.embeddings = embeddings
        return processor

    def process(self, prompt: str, shown: Sequence[Shown] = (), labels: Sequence[str] = ()) -> QwenInputs:
        """Turns a prompt and the media shown before it into Qwen's tokens and pixels.

        `labels` come before each of `shown`, in place of H3's own `<Picture 1>: ` and so on.
        """
        check_prompt(prompt)
        vision: dict[str, Tensor] = {}
        if pictures := [item for item in shown if isinstance(item, Image)]:
            vision |= dict(_image_processor(self._image_settings)(images=pictures, return_tensors="pt"))
        if videos := [item for item in shown if isinstance(item, ShownVideo)]:
            vision |= _process_videos(self._video_settings, videos)
        picture_grids, video_grids = (iter(vision.get(f"{kind}_grid_thw", ())) for kind in ("image", "video"))

        pieces: list[tuple[list[int], Tag]] = []
        labels = labels or [f"{label}: " for label in number(map(kind_of, shown))]
        for item, label in zip(shown, labels, strict=True):
            pieces.append((self.text_ids(label), Tag.TEXT))
            if isinstance(item, Image):
                pieces.append((self._block("<|image_pad|>", next(picture_grids)), Tag.VIDEO))
            elif isinstance(item, ShownVideo):
                block = self._block("<|video_pad|>", next(video_grids))
                for first in range(0, len(item.seconds), 2):  # Qwen takes frames in pairs
                    stamp = f"<{fmean(item.seconds[first : first + 2]):.1f} seconds>"
                    pieces += [(self.text_ids(stamp), Tag.TEXT), (block, Tag.VIDEO)]
        embedded = {}
        for piece in split_prompt(prompt, self.embeddings):
            if isinstance(piece, EmbeddingName):
                tokens = self.embeddings.read(piece)
                embedded[sum(len(ids) for ids, _ in pieces)] = tokens
                pieces.append((self._special("<|endoftext|>") * len(tokens), Tag.TEXT))
            else:
                pieces.append((self.text_ids(piece), Tag.TEXT))
        if not any(ids for ids, _ in pieces):  # the networks need a row; stock ComfyUI gives them this one
            pieces.append((self._special("<|endoftext|>"), Tag.TEXT))
        return QwenInputs(
            torch.tensor([token for ids, _ in pieces for token in ids]),
            torch.tensor([int(tag) for ids, tag in pieces for _ in ids]),
            vision,
            embedded,
        )

    def text_ids(self, text: str) -> list[int]:
        """Tokenises text. H3's own tags become tokens; Qwen's control tokens, if typed, stay text."""
        ids = []
        for piece in _H3_TOKEN.split(text):
            if piece in H3_TOKENS:
                ids += self._special(piece)
            elif piece:
                ids += self._tokenizer(piece, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        return ids

    def _block(self, pad: str, grid: Tensor) -> list[int]:
        tokens = int(grid[1:].prod()) // self._image_settings.get("merge_size", 2) ** 2
        return self._special("<|vision_start|>", *[pad] * tokens, "<|vision_end|>")

    def _special(self, *tokens: str) -> list[int]:
        return self._tokenizer.convert_tokens_to_ids(list(tokens))


def _image_processor(settings: dict[str, Any]) -> Any:
    import transformers

    # The torchvision processor, which the reference uses, lost its suffix in transformers 5.
    name = "Qwen2VLImageProcessorFast" if transformers.__version__.startswith("4.") else "Qwen2VLImageProcessor"
    return getattr(transformers, name).from_dict(dict(settings))


def _process_videos(settings: dict[str, Any], videos: Sequence[ShownVideo]) -> dict[str, Tensor]:
    from transformers import Qwen3VLVideoProcessor

    processor = Qwen3VLVideoProcessor.from_dict(dict(settings))
    # The default of this option is due to change, and older versions do not have it.
    uncapped = {"cap_pixels_per_frame": False} if hasattr(processor, "cap_pixels_per_frame") else {}
    # It repeats an odd last frame itself, but refuses a lone one.
    stacks = [np.array([*video.frames] * (2 if len(video.frames) == 1 else 1)) for video in videos]
    result = processor(
        videos=stacks,
        do_sample_frames=False,
        input_data_format="channels_last",
        return_tensors="pt",
        **uncapped,
    )
    return {name: result[name] for name in ("pixel_values_videos", "video_grid_thw")}
