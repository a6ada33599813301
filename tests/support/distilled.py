"""Small distilled models, and their arithmetic written plainly from the published descriptions."""

from itertools import pairwise, product

import torch

from comfyui_h3.harness.films import noise

from .loras import lora_tensors, random_lora

HEADS = "final_layer.video_out", "final_layer.audio_out"
GATE = "attn.to_gate_compress"


def whole_heads(count):
    """A change for `model_files.rewrite`: each head is a whole one, as FastVideo stores them."""

    def change(tensors):
        names = [f"{layer}.{part}" for layer in HEADS for part in ("weight", "bias")]
        heads = {
            name: tensors[name] + 0.4 * tensors[name].std() * noise(count, *tensors[name].shape, seed=seed)
            for seed, name in enumerate(names)
        }
        return tensors | {name: stacked.flatten(0, 1) for name, stacked in heads.items()}

    return change


def offset_heads(count):
    """The same heads as ComfyUI stores them."""

    def change(tensors):
        changed = whole_heads(count)(tensors)
        for name in filter(lambda name: name.startswith(HEADS), tensors):
            first, *rest = changed[name].chunk(count)
            changed[name] = torch.cat([first, *(head - first for head in rest)])
        return changed

    return change


def with_gates(tensors):
    layers = [
        name.removesuffix("attn.out_proj.weight")
        for name in tensors
        if name.startswith("blocks.") and name.endswith("attn.out_proj.weight")
    ]
    width, inner = tensors["blocks.0.attn.out_proj.weight"].shape
    gates = {
        f"{block}{GATE}.weight": 2 * noise(inner, width, seed=seed) / width**0.5
        for seed, block in enumerate(layers)
    }
    return tensors | gates


def fast_h3_lora(dit, sparse):
    """The tensors and metadata of a LoRA in FastVideo's form, and the weights that it makes of the DiT's."""
    low_rank = {name: pairs for name, pairs in random_lora(dit, "blocks").items() if GATE not in name}
    tensors = {name.replace(".default", ""): part for name, part in lora_tensors(low_rank, "peft").items()}
    weights = {name: tensor.clone() for name, tensor in dit.state_dict().items()}
    for name, pairs in low_rank.items():
        weights[f"{name}.weight"] += torch.cat([up @ down for down, up in pairs])
    whole = {
        "proj_in.diff": "video_patch_proj.weight",
        "audio_proj_out.diff_b": "final_layer.audio_out.bias",
        "time_embedder.linear_1.diff": "time_embedder.proj_in.weight",
        "norm_out.linear.diff": "final_layer.adaln_proj.linear.weight",
        "norm_out.norm.diff": "final_layer.norm.weight",
        "transformer_blocks.0.norm1.diff": "blocks.0.norm1.weight",
        "transformer_blocks.1.adaln_proj.linear.diff_b": "blocks.1.adaln_proj.linear.bias",
    }
    for seed, (key, name) in enumerate(whole.items()):
        tensors[key] = 0.05 * noise(*weights[name].shape, seed=seed)
        weights[name] += tensors[key]
    if sparse:
        weights = with_gates(weights)
        for name in filter(lambda name: GATE in name, weights):
            tensors[f"transformer_{name.removesuffix('weight')}set_weight"] = weights[name]
    release = f"FastVideo/FastVideo-FastH3-{'' if sparse else 'Dense-'}4-step-v1"
    return tensors, {"format": "fastvideo-lora-v2", "finetuned_model": release, "rank": "4"}, weights


def plain_tiles(lengths, grid, side=4):
    """The rows of each tile, for segments of these lengths and then a picture, and how many precede it."""
    edges = torch.tensor([0, *lengths]).cumsum(0).tolist()
    prefix = [
        list(range(start, stop))[at : at + 64]
        for start, stop in pairwise(edges)
        for at in range(0, stop - start, 64)
    ]
    cubes = {}
    for row, place in enumerate(product(*map(range, grid)), start=edges[-1]):
        cubes.setdefault(tuple(axis // side for axis in place), []).append(row)
    return prefix + [cubes[corner] for corner in sorted(cubes)], len(prefix)


def plain_vsa(query, key, value, gate, tiles, prefix, kept=0.1):
    """FastVideo's VSA on [rows, heads, head_dim]. comfy-kitchen also keeps each tile and its two neighbours."""
    result, scale = torch.empty_like(value), query.shape[-1] ** -0.5
    for head in range(query.shape[1]):
        q, k, v = (part[:, head].double() for part in (query, key, value))
        q_means, k_means, v_means = (torch.stack([part[rows].mean(0) for rows in tiles]) for part in (q, k, v))
        for tile, rows in enumerate(tiles):
            scores = scale * k_means @ q_means[tile]
            best = prefix + scores[prefix:].topk(max(1, round(kept * (len(tiles) - prefix)))).indices
            chosen = {*range(prefix), *best.tolist(), tile - 1, tile, tile + 1}
            read = [row for other, own in enumerate(tiles) if tile < prefix or other in chosen for row in own]
            fine = (scale * q[rows] @ k[read].T).softmax(-1) @ v[read]
            result[rows, head] = (fine + gate[rows, head] * (scores.softmax(0) @ v_means)).to(result)
    return result
