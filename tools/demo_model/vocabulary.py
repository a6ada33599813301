"""The demo's text: a token for each of its words, and a fixed random state for each token."""

import json
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from comfyui_h3.h3.request.qwen_inputs import H3_TOKENS, IMAGE_SETTINGS
from comfyui_h3.h3.weights.demo import WORDS
from comfyui_h3.h3.weights.tiny_model import QWEN_TOKENS

from .scenes import PHRASINGS, SCENES

TEXT_WIDTH = 32
# Qwen's own settings would enlarge a keyframe to 70 tokens, a quarter of a short clip's rows.
PICTURE_SETTINGS: dict[str, Any] = IMAGE_SETTINGS | {"size": {"shortest_edge": 1024, "longest_edge": 4096}}
_SPACE = "\u0120"  # as byte-level BPE writes it


class Vocabulary:
    """The demo's tokenizer: byte-level BPE in which each of its words is one token, and others are split."""

    def __init__(self) -> None:
        from tokenizers import Tokenizer, models, pre_tokenizers, trainers

        words = [word for group in WORDS.values() for word in group]
        spellings = [spelling for word in words for spelling in (word, word.title())]
        corpus = [scene.prompt(phrasing) for scene in SCENES for phrasing in PHRASINGS]
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
        tokenizer.train_from_iterator([*corpus, "<Picture", *(f"{word} {word}" for word in spellings)], trainer)
        trained = json.loads(tokenizer.to_str())["model"]
        self.ids: dict[str, int] = trained["vocab"]
        self.merges = [" ".join(pair) for pair in trained["merges"]]
        self.special_ids = {token: len(self.ids) + at for at, token in enumerate(QWEN_TOKENS + H3_TOKENS)}
        self.meaningless_ids = [index for token, index in self.ids.items() if _plain(token) not in words]

    def states(self) -> Tensor:
        """Returns a fixed random embedding for each token id. A capital or a leading space changes nothing."""
        ids = self.ids | self.special_ids
        seeds = [zlib.crc32(_plain(token).encode()) for token in sorted(ids, key=ids.__getitem__)]
        rows = np.stack([np.random.default_rng(seed).standard_normal(TEXT_WIDTH) for seed in seeds])
        return torch.from_numpy(rows).bfloat16()

    def files(self) -> dict[str, Any]:
        special = {str(index): {"content": token, "special": True} for token, index in self.special_ids.items()}
        return {
            "vocab.json": self.ids,
            "merges.txt": "\n".join(["#version: 0.2", *self.merges, ""]),
            "tokenizer_config.json": {
                "tokenizer_class": "Qwen2Tokenizer",
                "added_tokens_decoder": special,
                "unk_token": None,
                **dict.fromkeys(("eos_token", "pad_token"), "<|endoftext|>"),
            },
        }


def _plain(token: str) -> str:
    return token.removeprefix(_SPACE).lower()
