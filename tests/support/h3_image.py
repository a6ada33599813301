"""A tiny H3-Image beside the tiny H3: as diffusers' folder and as ComfyUI's files, and diffusers' run of it."""

import json
import shutil
from dataclasses import replace
from functools import cache

import torch

from comfyui_h3.h3.diffusion.schedule import PICTURE_GRID
from comfyui_h3.h3.models.dit.network import DiT
from comfyui_h3.h3.models.linears import without_weights
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.request import picture
from comfyui_h3.h3.weights import keymaps, tiny, tiny_model

from .model_files import tiny_in

DIT = "diffusion_models/minimax_h3_image_tiny.safetensors"
VAE = "vae/minimax_h3_image_vae_tiny.safetensors"
HEADS = len(PICTURE_GRID) - 1
_DIT = replace(tiny_model.DIT, is_image=True, step_heads=HEADS)
_VAE = replace(
    tiny_model.VIDEO_VAE, decoder=replace(tiny_model.VIDEO_VAE.decoder, is_image=True, rope_fraction=0.5)
)
_CLASSES = {"transformer": "MiniMaxH3ImageTransformer2DModel", "vae": "AutoencoderKLMiniMaxH3Image"}
# Sizes that keep a test quick, in place of 2048², 1024 and 2048.
SMALL_AREA, SMALL_EDGES = 320**2, (256, 288)


def _weights():
    with without_weights():
        networks = {"image dit": DiT(_DIT), "image vae": VideoVae(_VAE)}
    return [tiny_model.random_weights(network.state_dict(), 0, part) for part, network in networks.items()]


def _vae_settings():
    settings = tiny._video_settings(_VAE)
    return {name: value for name, value in settings.items() if name not in ("clip_length", "token_drop")}


def folder_in(h3_folder, tmp_path_factory):
    """H3-Image as it is downloaded, with the tiny H3's text encoder. Shared, so copy it before changing it."""
    folder = tmp_path_factory.getbasetemp() / "tiny-image"
    if folder.exists():
        return folder
    for part in "text_encoder", "tokenizer", "processor":
        shutil.copytree(h3_folder / part, folder / part)
    index = json.loads((h3_folder / "modular_model_index.json").read_bytes())
    index = {name: entry for name, entry in index.items() if "audio" not in name and name != "transformer_ref"}
    index |= {"_class_name": "MiniMaxH3ImageModularPipeline", "_blocks_class_name": "MiniMaxH3ImageBlocks"}
    dit, vae = _weights()
    vae_names = keymaps.image_vae(keymaps.diffusers_video_vae(_VAE.decoder.head_dim))
    parts = {
        "transformer": (tiny._stored(dit, keymaps.diffusers_image_dit(HEADS)), tiny._dit_settings(_DIT)),
        "vae": (tiny._stored(vae, vae_names), _vae_settings()),
    }
    scheduler = {"_class_name": "MiniMaxH3Scheduler", "shift_provided_sigmas": False}
    files = {"scheduler/scheduler_config.json": scheduler}
    for part, (tensors, settings) in parts.items():
        hint, subfolder = ["diffusers", _CLASSES[part]], f"{part}_diffusers"
        files[f"{subfolder}/diffusion_pytorch_model.safetensors"] = tiny.Tensors(tensors)
        files[f"{subfolder}/config.json"] = {"_class_name": _CLASSES[part], **settings}
        index[part] = [*hint, {"type_hint": hint, "pretrained_model_name_or_path": ".", "subfolder": subfolder}]
    tiny.write_files(folder, files | {"modular_model_index.json": index})
    return folder


def both_in(tmp_path_factory):
    """A `models` folder with the tiny H3 and the tiny H3-Image. Shared too."""
    folder = tmp_path_factory.getbasetemp() / "tiny-both" / "models"
    if not folder.exists():
        shutil.copytree(tiny_in("comfy", tmp_path_factory), folder)
        dit, vae = _weights()
        vae["post_quant_conv.weight"] = vae["post_quant_conv.weight"][:, :, 0]
        vae |= {name: torch.tensor(values) for name, values in tiny._statistics(_VAE.statistics).items()}
        files = {DIT: tiny.Tensors(tiny._native_dit(dit)), VAE: tiny.Tensors(vae, _vae_settings())}
        tiny.write_files(folder, files)
    return folder


def shrink(monkeypatch, area=SMALL_AREA, edges=SMALL_EDGES):
    monkeypatch.setattr(picture, "LEAST_AREA", area)
    monkeypatch.setattr(picture, "LEAST_EDGE", edges[0])
    monkeypatch.setattr(picture, "MOST_EDGE", edges[1])


@cache
def _pipeline(folder, is_small):
    from diffusers import ModularPipeline

    loaded = ModularPipeline.from_pretrained(str(folder))
    loaded.load_components(dtype=torch.float32)
    loaded.set_progress_bar_config(disable=True)
    if is_small:
        least, most = SMALL_EDGES
        edges = dict.fromkeys(("reference_min", "vision_min", "vision_max"), least) | {"reference_max": most}
        loaded.update_components(**{f"{name}_short_edge": edge for name, edge in edges.items()})
    return loaded


def run_reference(folder, *, seed, is_small=True, **request):
    """diffusers' latent as [1, 24, 1, h, w], and its picture as [1, height, width, 3] in 8-bit levels."""
    if is_small:
        request["min_generation_area"] = SMALL_AREA
    generator = torch.Generator("cpu").manual_seed(seed)
    run = _pipeline(folder, is_small)
    result = run(**request, generator=generator, output_type="pt", output=["latents", "images"])
    return result["latents"][:, :, None], (result["images"].movedim(1, -1) * 255).round()
