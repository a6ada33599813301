"""Our VAEs under ComfyUI's start-up flags, on a card that is only named, or is the meta device."""

import pytest
import torch

from comfyui_h3.h3.weights.folders import CheckpointFolder


@pytest.fixture
def video_vae(comfyui, tiny):
    from comfyui_h3.nodes.host.vae import HostedVideoVae

    return lambda: HostedVideoVae(CheckpointFolder(tiny).video_vae())


@pytest.mark.parametrize(("fp32_vae", "dtype"), [(False, torch.float16), (True, torch.float32)])
def test_fp32_vae_keeps_the_decoder_out_of_float16(video_vae, monkeypatch, fp32_vae, dtype):
    monkeypatch.setattr("comfy.cli_args.args.fp32_vae", fp32_vae)
    monkeypatch.setattr("comfy.model_management.vae_device", lambda: torch.device("cuda"))
    assert video_vae().first_stage_model.decoder.proj_out.weight.dtype == dtype


@pytest.mark.parametrize("kind", ["video", "audio"])
def test_novram_still_brings_every_weight_to_the_device(video_vae, tiny, monkeypatch, kind):
    import comfy.model_management as host

    from comfyui_h3.nodes.host.vae import HostedAudioVae
    from comfyui_h3.nodes.host.vae_use import sound_decoder, window_decoder

    card, free = torch.device("meta"), 1 << 40
    monkeypatch.setattr(host, "vae_device", lambda: card)
    monkeypatch.setattr(host, "vram_state", host.VRAMState.NO_VRAM)
    monkeypatch.setattr(
        host, "get_free_memory", lambda *_, torch_free_too=False: (free, free) if torch_free_too else free
    )
    monkeypatch.setattr(host, "current_loaded_models", [])
    if kind == "video":
        assert window_decoder(vae := video_vae())(torch.zeros(1, 24, 7, 2, 4)).shape == (22, 32, 64, 3)
    else:
        vae = HostedAudioVae(CheckpointFolder(tiny).audio_vae())
        vae.output_device = card
        assert sound_decoder(vae)(torch.zeros(1, 32, 2, 8)).shape == (2, 6400)
    assert {weight.device for weight in vae.first_stage_model.parameters()} == {card}
