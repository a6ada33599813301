"""How far loading the text encoder and encoding a prompt raise resident memory, beside transformers.

Four production-width layers and the real embedding encode 16 tokens in bfloat16, from a file of zeros. The peer
is transformers' `from_pretrained`, which diffusers calls. It maps the file, so only the weights that it touches
count against it. Linux only.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from comfyui_h3.h3.models.text_encoder import encoder as text_encoder
from comfyui_h3.h3.request.qwen_inputs import QwenInputs
from comfyui_h3.h3.weights import opening, qwen
from comfyui_h3.harness.peers import OURS
from comfyui_h3.harness.sparse_files import write_sparse

from .resident_memory import rise_gib

TRANSFORMERS = "transformers"
LAYERS, TOKENS = 4, 16
_TEXT = {
    "vocab_size": 151_936,
    "hidden_size": 5120,
    "intermediate_size": 25_600,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": LAYERS,
}
_VISION = {"depth": 1, "deepstack_visual_indexes": [0], "out_hidden_size": 5120}  # a prompt alone never runs it


def _write_encoder(folder: Path) -> None:
    from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

    sizes = {"text_config": _TEXT, "vision_config": _VISION}
    config = Qwen3VLConfig.from_dict(qwen.QWEN | {key: qwen.QWEN[key] | sizes[key] for key in sizes})
    config.save_pretrained(folder)
    with torch.device("meta"):
        tensors = Qwen3VLForConditionalGeneration(config).state_dict()
    write_sparse({name: ("BF16", list(t.shape)) for name, t in tensors.items()}, folder / "model.safetensors")


def ours(folder: Path) -> Callable[[], object]:
    text_encoder.DEPTH = qwen.DEPTH = LAYERS  # in a process of its own
    opening.check_kind = lambda *_: None  # which knows the file by its 50th layer
    _, encoder = opening.open_qwen(folder)
    shown = QwenInputs(torch.arange(TOKENS), torch.ones(TOKENS), {})
    return lambda: encoder.encode(shown, torch.device("cpu"), torch.bfloat16)


def transformers(folder: Path) -> Callable[[], object]:
    from transformers import Qwen3VLModel, logging

    logging.set_verbosity_error()  # it would list the unused head
    logging.disable_progress_bar()
    ids = torch.arange(TOKENS)[None]
    return lambda: Qwen3VLModel.from_pretrained(folder, dtype=torch.bfloat16)(input_ids=ids, use_cache=False)


def figures() -> dict[str, float]:
    """The rise in GiB."""
    with tempfile.TemporaryDirectory() as folder:
        _write_encoder(Path(folder))
        cases = {OURS: ours, TRANSFORMERS: transformers}
        return {
            name: rise_gib(f"Text, {name}", partial(prepare, Path(folder))) for name, prepare in cases.items()
        }


if __name__ == "__main__":
    for name, rise in figures().items():
        print(f"{name:14}{rise:6.2f} GiB")
