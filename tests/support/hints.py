"""Giving a DiT's file the hints with which ComfyUI picks a block's attention."""

import json

import torch

INT8, SPARSE = {"attention": "comfy_kitchen_int8"}, {"attention": "comfy_kitchen_sol"}


def hinted(by_block):
    """A change for `write_wide`. A hint is JSON, or the tensor itself."""

    def stored(hint):
        if isinstance(hint, torch.Tensor):
            return hint
        return torch.tensor(list(json.dumps(hint).encode()), dtype=torch.uint8)

    hints = {f"blocks.{block}.attn.comfy_attention.config": stored(hint) for block, hint in by_block.items()}
    return lambda tensors: tensors | hints
