"""A custom node for the tests: it writes whatever reaches it to a file."""

import gc
import uuid
from pathlib import Path

import folder_paths
from safetensors.torch import save_file


class Probe:
    FUNCTION, RETURN_TYPES, OUTPUT_NODE = "write", (), True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*",)}}

    def write(self, value):
        if isinstance(value, list):
            tensors = {"states": value[0][0], "tags": value[0][1]["minimax_token_tags"]}
        elif not isinstance(value, dict):
            tensors = {"image": value}
        elif "samples" in value and not value["samples"].is_nested:
            tensors = {"video": value["samples"]}
        elif "samples" in value:
            tensors = dict(zip(("video", "audio"), value["samples"].unbind(), strict=True))
        else:
            tensors = {"sound": value["waveform"]}
        path = Path(folder_paths.get_output_directory()) / f"{uuid.uuid4().hex}.safetensors"
        path.parent.mkdir(exist_ok=True)
        save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)
        return {"ui": {"file": [str(path)]}}


gc.freeze()  # each stage ends with a full collection, which need not walk the host itself
NODE_CLASS_MAPPINGS = {"Probe": Probe}
