"""Light video VAEs made from the tiny one."""

import json
import re

from .model_files import VIDEO_VAE, read, rewrite

PRUNED_BLOCKS = (0, 1), (2, 0), (3, 0), (3, 1), (5, 0)  # with and without a shortcut of their own


def write_vae(models, target, *changes):
    """As with the real files, nothing but the tensors tells its depth."""
    header = json.loads(read(models / VIDEO_VAE)[1]["h3_pack_settings"])
    del header["settings"]["decoder_num_layers"]
    return rewrite(models / VIDEO_VAE, target, *changes, metadata={"h3_pack_settings": json.dumps(header)})


def light(tensors):
    """LightVAE: the last decoder block goes, and some of the encoder's keep only their shortcut."""
    gone = [r"decoder\.transformer_blocks\.1\."]
    gone += [rf"encoder\.down\.{level}\.block\.{block}\.(norm|conv)" for level, block in PRUNED_BLOCKS]
    return {name: tensor for name, tensor in tensors.items() if not re.match("|".join(gone), name)}


def decoder_alone(tensors):
    return {
        name: tensor for name, tensor in tensors.items() if not name.startswith(("encoder.", "quant_conv."))
    }


def sol(tensors):
    """Sol-H3-VAE as ComfyUI packs it, with a third block so that a shifted one feeds another."""
    renamed = {name.replace("transformer_blocks", "blocks"): tensor for name, tensor in tensors.items()}
    third = {
        name.replace(".0.", ".2."): tensor.roll(1, -1)
        for name, tensor in renamed.items()
        if name.startswith("decoder.blocks.0.")
    }
    return {name: tensor for name, tensor in (renamed | third).items() if name != "decoder.mask_token"}


def unprefixed(tensors):
    return {name.removeprefix("decoder."): tensor for name, tensor in tensors.items()}
