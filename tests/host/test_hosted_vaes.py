"""Our VAEs under ComfyUI's own nodes and start-up flags. A card is only named, or is the meta device."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.media.film import settings_of_clips
from comfyui_h3.h3.pipeline.deliver.decoding import decode_frames
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.opening import open_video_vae
from comfyui_h3.harness.films import random_film
from support.compare import assert_matches, told
from support.decoder_attention import counted_attention
from support.light_vaes import sol, write_vae
from support.model_files import VIDEO_VAE, rewrite
from support.overflow import in_float16, overflowing
from support.stages import call
from support.stand_in_vaes import play
from support.stock_objects import stock_video_vae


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

    from comfyui_h3.nodes.host.vae import HostedAudioVae, frame_decoder, sound_decoder

    card, free = torch.device("meta"), 1 << 40
    monkeypatch.setattr(host, "vae_device", lambda: card)
    monkeypatch.setattr(host, "vram_state", host.VRAMState.NO_VRAM)
    monkeypatch.setattr(
        host, "get_free_memory", lambda *_, torch_free_too=False: (free, free) if torch_free_too else free
    )
    monkeypatch.setattr(host, "current_loaded_models", [])
    if kind == "video":
        assert frame_decoder(vae := video_vae())(torch.zeros(1, 24, 7, 2, 4)).shape == (22, 32, 64, 3)
    else:
        vae = HostedAudioVae(CheckpointFolder(tiny).audio_vae())
        vae.output_device = card
        assert sound_decoder(vae)(torch.zeros(1, 32, 2, 8)).shape == (2, 6400)
    assert {weight.device for weight in vae.first_stage_model.parameters()} == {card}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_a_clone_is_ours_and_leaves_the_original_alone(video_vae, tiny):
    from comfyui_h3.nodes.host.vae import HostedAudioVae

    audio_vae = HostedAudioVae(CheckpointFolder(tiny).audio_vae())
    for vae, latent in (video_vae(), noise(1, 24, 2, 2, 4)), (audio_vae, noise(1, 32, 2, 8)):
        twin = vae.clone()
        assert type(twin) is type(vae) and twin.patcher is not vae.patcher
        assert_matches(twin.decode(latent), vae.decode(latent), 0, control=twin.decode(latent.flip(-1)))
        twin.device = twin.patcher.load_device = torch.device("meta")
        assert vae.device == vae.patcher.load_device == torch.device("cpu")


def test_select_vae_device_gives_a_copy_that_runs_on_the_other_card(video_vae, monkeypatch):
    import comfy.model_management as host
    from comfy_extras.nodes_multigpu import SelectVAEDeviceNode

    from comfyui_h3.nodes.host.vae import frame_decoder

    card, free = torch.device("meta"), 1 << 40
    monkeypatch.setattr(host, "resolve_gpu_device_option", lambda option: card)
    monkeypatch.setattr(
        host, "get_free_memory", lambda *_, torch_free_too=False: (free, free) if torch_free_too else free
    )
    monkeypatch.setattr(host, "current_loaded_models", [])
    moved = SelectVAEDeviceNode.execute(vae := video_vae(), "gpu:1")[0]
    assert frame_decoder(moved)(noise(1, 24, 7, 2, 4)).device == card
    assert {weight.device for weight in moved.first_stage_model.parameters()} == {card}
    assert vae.decode(noise(1, 24, 2, 2, 4)).isfinite().all()


def test_one_latent_through_vae_decode_is_the_first_frame_of_a_group_of_copies(video_vae, tiny):
    """As the text-to-image template has it. The reference is ComfyUI's decoder, called as 0.45 calls it."""
    from nodes import VAEDecode, VAEDecodeTiled

    vae, stock, latent = video_vae(), stock_video_vae(tiny).first_stage_model, noise(2, 24, 1, 4, 18)
    with torch.inference_mode():
        restored = vae.first_stage_model.config.statistics.restore(latent)
        decoded = stock.tiled_decode(restored.repeat(1, 1, 5, 1, 1))[:, :, 3:4]
        expected = (decoded * stock.pixel_std + stock.pixel_mean).clamp(0, 1)[:, :, 0].movedim(1, -1)
        (ours,), (other,) = (VAEDecode().decode(vae, {"samples": z}) for z in (latent, latent.flip(0)))
        assert_matches(ours, expected, 1e-4, control=other)
        assert torch.equal(VAEDecodeTiled().decode(vae, {"samples": latent}, 128)[0], ours)
        assert torch.equal(vae.decode(latent[:, :, 0])[:, 0], ours)


def test_a_decoder_tuned_for_stills_gets_its_latent_alone(comfyui, models, tiny, tmp_path):
    from comfyui_h3.nodes.host.vae import HostedVideoVae

    def still(**metadata):
        path = rewrite(models / VIDEO_VAE, tmp_path / "vae.safetensors", metadata=metadata)
        return HostedVideoVae(open_video_vae(path)).decode(latent)

    latent, stock = noise(1, 24, 1, 2, 4), stock_video_vae(tiny).first_stage_model
    with torch.inference_mode():
        decoded = stock.tiled_decode(open_video_vae(models / VIDEO_VAE).config.statistics.restore(latent))
        expected = (decoded[:, :, 1:2] * stock.pixel_std + stock.pixel_mean).clamp(0, 1).movedim(1, -1)
        assert_matches(still(h3_t1_direct="true", h3_t1_output_slice="1"), expected, 1e-4, control=still())


def test_the_encodes_of_the_controlnet_and_of_editing(video_vae):
    """The ControlNet hands over a channels-first view and checks the latent's shape."""
    from nodes import VAEEncode, VAEEncodeTiled

    vae, frames = video_vae(), noise(22, 3, 32, 48).sigmoid().movedim(1, -1)
    latent = vae.encode(frames)
    assert latent.shape == (1, 24, 7, 32 // vae.spacial_compression_encode(), 3)
    assert torch.equal(VAEEncodeTiled().encode(vae, frames, 64, 16)[0]["samples"], latent)
    with_alpha = torch.nn.functional.pad(frames[:1], (0, 1))
    assert torch.equal(VAEEncode().encode(vae, with_alpha)[0]["samples"], vae.encode(frames[:1]))
    assert vae.encode(torch.stack([frames[:5], frames[5:10]])).shape == (2, 24, 2, 2, 3)


def test_swapped_vaes_under_the_stock_nodes_are_named(video_vae, tiny):
    from comfyui_h3.nodes.host.vae import HostedAudioVae

    with pytest.raises(H3Error, match="audio VAE"):
        video_vae().decode(noise(1, 32, 2, 8))
    with pytest.raises(H3Error, match="video VAE"):
        HostedAudioVae(CheckpointFolder(tiny).audio_vae()).decode(noise(1, 24, 2, 2, 2))


def test_sol_decodes_the_whole_clip_under_our_node_and_the_stock_one(comfyui, models, tmp_path):
    from comfyui_h3.nodes.host.vae import HostedVideoVae, frame_decoder

    part = open_video_vae(write_vae(models, tmp_path / "sol.safetensors", sol))
    vae, latent = HostedVideoVae(part), noise(1, 24, 12, 2, 4)
    expected = torch.cat(list(part.load(torch.device("cpu")).decode_groups(latent))).clamp(0, 1)
    by_windows = torch.stack(list(decode_frames(vae.first_stage_model.decode_window, latent)))
    with torch.inference_mode():
        ours = torch.stack(list(decode_frames(frame_decoder(vae), latent))), vae.decode(latent)[0]
        assert_matches(ours, (expected, expected), 1e-6, control=(by_windows, by_windows))
        assert vae.decode(latent[:, :, :1]).shape == (1, 1, 32, 64, 3)


@pytest.mark.parametrize("node", ["H3 Decode", "H3 Decode Image", "VAE Decode"])
def test_the_decoders_attention_follows_the_films_settings(video_vae, tiny, tmp_path, node, monkeypatch):
    from nodes import VAEDecode

    from comfyui_h3.nodes.decode import Decode, DecodeImage
    from comfyui_h3.nodes.host.data import to_latent
    from comfyui_h3.nodes.host.vae import HostedAudioVae

    def is_attended(attention):
        film, settings = random_film(), settings_of_clips([{"attention": attention}] * 2)
        latent = to_latent(replace(film, segments=film.segments * 2, settings=settings))
        with torch.inference_mode():
            if node == "H3 Decode":
                Decode.execute(latent, video_vae(), HostedAudioVae(CheckpointFolder(tiny).audio_vae()))
            elif node == "H3 Decode Image":
                DecodeImage.execute(latent, video_vae(), 0)
            else:
                VAEDecode().decode(video_vae(), latent)
        return (tmp_path / "attended").exists()

    monkeypatch.setattr("comfyui_h3.nodes.host.vae.decoder_attention", counted_attention(tmp_path / "attended"))
    assert [is_attended("exact"), is_attended("sparse")] == [False, True]


def test_video_is_encoded_as_on_the_command_line_unless_fp32_vae_is_given(video_vae, monkeypatch):
    monkeypatch.setattr("comfyui_h3.nodes.host.vae.encoding_dtype", lambda device, frames: torch.float16)
    vae, frames, shape = video_vae(), noise(5, 32, 32, 3).sigmoid(), (1, 3, 5, 32, 32)
    half, exact = (vae.first_stage_model.encode(frames, vae.device, each) for each in (torch.half, torch.float))
    assert torch.equal(vae.encode(frames), half) and not torch.equal(half, exact)
    room = vae.memory_used_encode(shape)
    monkeypatch.setattr("comfy.cli_args.args.fp32_vae", True)
    assert torch.equal(vae.encode(frames), exact) and vae.memory_used_encode(shape) > 1.9 * room


@pytest.mark.parametrize("kind", [dict, sol])
def test_an_overflow_is_decoded_again_under_our_node_and_the_stock_one(
    comfyui, models, tmp_path, kind, monkeypatch
):
    from comfyui_h3.nodes.host.data import to_latent
    from comfyui_h3.nodes.host.vae import HostedVideoVae

    def decoded(film):
        vae, video = HostedVideoVae(part), film.latents.video
        result = call("decode.DecodeImage", samples=to_latent(film), vae=vae, count=0)
        with torch.inference_mode():
            return (result[0], vae.decode(video), vae.decode(video[:, :, :1])), result.ui["notes"]

    part = open_video_vae(write_vae(models, tmp_path / "vae.safetensors", kind, overflowing))
    (expected, _), (control, _) = decoded(random_film()), decoded(random_film(seed=1))
    in_float16(monkeypatch.setattr)
    found, notes = decoded(random_film())
    assert_matches(found, expected, 1 / 255, control)
    assert told(notes, "overflowed in float16")


@pytest.mark.parametrize("node", ["decode.Decode", "decode.Export"])
def test_a_trim_decodes_only_the_sound_that_it_keeps(video_vae, tiny, node, monkeypatch):
    from comfyui_h3.nodes.host.data import to_latent
    from comfyui_h3.nodes.host.vae import HostedAudioVae

    film, audio_vae, decoded = random_film(), HostedAudioVae(CheckpointFolder(tiny).audio_vae()), []
    monkeypatch.setattr(audio_vae.first_stage_model, "decode", lambda latent: decoded.append(1) or play(latent))
    latent, hidden = (
        to_latent(replace(film, segments=film.segments * 60)),
        SimpleNamespace(prompt={}, extra_pnginfo={}),
    )
    call(node, hidden, samples=latent, vae=video_vae(), audio_vae=audio_vae, trim_to=0.5)
    assert len(decoded) == 1
