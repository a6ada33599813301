"""Calling our nodes in the test's own process. These need the `comfyui` fixture."""

import importlib
from types import SimpleNamespace
from unittest.mock import patch

import torch

from comfyui_h3.h3.weights.folders import CheckpointFolder


def call(name, hidden=None, **inputs):
    """Run a node, named as `module.Class`, with its widgets' defaults for the inputs left out."""
    module, kind = name.split(".")
    node = getattr(importlib.import_module(f"comfyui_h3.nodes.{module}"), kind)
    for declared in node.define_schema().inputs:
        default = getattr(declared, "default", None)
        if default is None and getattr(declared, "options", None):
            default = declared.options[0]
        if declared.id in ("resume", "cache"):  # the store is shared, and these tests look at the work itself
            default = False
        if default is not None:
            inputs.setdefault(declared.id, default)
    with torch.inference_mode(), patch.object(node, "hidden", hidden or node.hidden):
        return node.execute(**inputs)


def from_load_image(**files):
    """The hidden inputs of a node whose inputs of these names come straight from Load Image."""
    prompt = {name: {"class_type": "LoadImage", "inputs": {"image": str(file)}} for name, file in files.items()}
    prompt["node"] = {"inputs": {name: [name, 0] for name in files}}
    return SimpleNamespace(prompt=prompt, unique_id="node")


def our_model(folder):
    from comfyui_h3.nodes.host.model import load_model

    return load_model(CheckpointFolder(folder).dit())


def our_clip_and_vaes(folder):
    from comfyui_h3.nodes.host.clip import load_clip
    from comfyui_h3.nodes.host.vae import HostedAudioVae, HostedVideoVae

    parts = CheckpointFolder(folder)
    return load_clip(parts.text_encoder()), HostedVideoVae(parts.video_vae()), HostedAudioVae(parts.audio_vae())


def condition(clip, vae, audio_vae, prompt="A kite.", **shot):
    """The CONDITIONING and LATENT of a small clip."""
    size = {"width": 96, "height": 64, "num_frames": 22, "allow_untrained_length": True}
    text = call(
        "conditioning.TextEncode", clip=clip, shot=call("shot.NewShot", **size | shot)[0], prompt=prompt
    )[0]
    return call("conditioning.Conditioning", text=text, vae=vae, audio_vae=audio_vae).args


def sample(model, positive, latent, **settings):
    return call(
        "sampler.Sampler",
        model=model,
        positive=positive,
        latent=latent,
        **{"steps": 2} | settings,
    )[0]
