"""Custom nodes for the tests: one writes whatever reaches it to a file, and one looks for leaked tensors."""

import gc
import uuid
from pathlib import Path

import folder_paths
import torch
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


class Garbage:
    """Lists the tensors that only a garbage collection frees, and can stop Python's own collections."""

    FUNCTION, RETURN_TYPES, OUTPUT_NODE = "collect", ("STRING",), True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*",), "stop": ("BOOLEAN",)}, "optional": {"plant": ("BOOLEAN",)}}

    def collect(self, value, stop, plant=False):
        if plant:
            cycle = [torch.zeros(3, 5)]
            cycle.append(cycle)
            del cycle
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        gc.set_debug(0)
        tensors = [each for each in gc.garbage if issubclass(type(each), torch.Tensor)]
        shapes = [list(tensor.shape) for tensor in tensors if not tensor.is_meta]
        gc.garbage.clear()
        del tensors
        gc.collect()
        (gc.disable if stop else gc.enable)()
        return {"ui": {"shapes": shapes}, "result": (value,)}


gc.freeze()  # ComfyUI collects its garbage after each prompt, which need not walk the host itself
NODE_CLASS_MAPPINGS = {"Probe": Probe, "Garbage": Garbage}
