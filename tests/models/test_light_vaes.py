"""Sol-H3-VAE against a plain calculation with one dense mask, and LightVAE against diffusers."""

import math
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from comfyui_h3 import H3Error, H3Pipeline
from comfyui_h3.h3.models.text_encoder.encoder import TextEncoder
from comfyui_h3.h3.models.vae import video_decoder
from comfyui_h3.h3.pipeline.context import Context
from comfyui_h3.h3.pipeline.deliver.decoding import decode_frames
from comfyui_h3.h3.pipeline.vaes import frame_decoder
from comfyui_h3.h3.weights.folders import CheckpointFolder
from comfyui_h3.h3.weights.opening import open_video_vae
from comfyui_h3.harness.pictures import picture
from support import model_files as files
from support.compare import assert_matches, distance
from support.light_vaes import PRUNED_BLOCKS, decoder_alone, light, sol, unprefixed, write_vae
from support.model_files import rewrite
from support.networks import CPU

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def frames(path, latent, first=0):
    decode = frame_decoder(Context(CPU, torch.float32), open_video_vae(path))
    return torch.stack(list(decode_frames(decode, latent, first)))


def plain_sol(path, latent, shift=(2, 8, 8), head_dim=16):
    """Every row against every row, under a mask, from the file's own tensors."""
    stored = {name.removeprefix("decoder."): tensor.float() for name, tensor in files.read(path)[0].items()}

    def layer(name, x):
        return F.linear(x, stored[f"{name}.weight"].flatten(1), stored[f"{name}.bias"])

    def rms(x, weight=1):
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight

    size, window = latent.shape[2:], torch.tensor([5, 16, 16])
    at = torch.cartesian_prod(*map(torch.arange, size))
    z = latent[0].flatten(1).T * stored["latents_std"] + stored["latents_mean"]
    groups, cells = math.ceil(size[0] / 5), len(at)
    extra = F.pad(stored["register_tokens"][0], (0, 0, 0, 1))
    x = torch.cat([layer("x_embedder", layer("post_quant_conv", z)), extra.repeat(groups, 1)])
    group = torch.cat([at[:, 0] // 5, torch.arange(groups).repeat_interleave(len(extra))])
    for index in range(3):
        name, moved = f"blocks.{index}", at + torch.tensor(shift) * (index % 2)
        which = (moved // window) @ torch.tensor([10_000, 100, 1])
        sees = group[:, None] == group  # right for the summary rows
        sees[:cells, :cells] = which[:, None] == which
        sees[:cells, cells:] = sees[:cells, :cells].float() @ sees[:cells, cells:].float() > 0
        position = F.pad((moved % window + 0.5) / window * 2 - 1, (0, 0, 0, len(x) - cells))
        angle = (2 * math.pi * position[:, :, None] * 100 ** -torch.tensor([0, 0.5])).flatten(1)

        def turned(part, angle=angle):
            pair = torch.complex(part[..., :6], part[..., 6:12]) * torch.polar(torch.ones(()), angle)
            return torch.cat([pair.real, pair.imag, part[..., 12:]], -1)

        packed = layer(f"{name}.attn.to_qkv", rms(x, stored[f"{name}.norm1.weight"]))
        query, key, value = packed.view(len(x), -1, 3, head_dim).permute(2, 1, 0, 3)
        scores = turned(rms(query)) @ turned(rms(key)).mT / head_dim**0.5
        attended = (scores.masked_fill_(~sees, -math.inf).softmax(-1) @ value).transpose(0, 1).flatten(1)
        x = x + layer(f"{name}.attn.to_out", attended) * stored[f"{name}.scale1"]
        gate, value = layer(f"{name}.ff.w1", rms(x, stored[f"{name}.norm2.weight"])).chunk(2, -1)
        x = x + layer(f"{name}.ff.w2", F.silu(gate) * value) * stored[f"{name}.scale2"]
    x = F.layer_norm(x[:cells], x.shape[1:], stored["norm_out.weight"], stored["norm_out.bias"])
    pixels = layer("proj_out", x).view(*size, 3, 4, 16, 16).permute(0, 4, 1, 5, 2, 6, 3)
    pixels = pixels.reshape(4 * size[0], 16 * size[1], 16 * size[2], 3)
    return (pixels[torch.arange(len(pixels)) % 20 >= 3] * STD + MEAN).clamp(0, 1)


@pytest.mark.parametrize(
    ("changes", "size"),
    [([sol], (12, 10, 18)), ([sol, decoder_alone, unprefixed], (7, 18, 4)), ([sol, unprefixed], (2, 2, 4))],
    ids=["packed", "as released", "with the encoder"],
)
def test_sol(models, tmp_path, monkeypatch, changes, size):
    monkeypatch.setattr(video_decoder, "_ROWS_AT_ONCE", 300)
    path, latent = (
        write_vae(models, tmp_path / "sol.safetensors", *changes),
        noise(1, 24, *size),
    )
    ours, expected = frames(path, latent), plain_sol(path, latent)
    control = plain_sol(path, latent, shift=(0, 0, 0)) if size[0] > 2 else frames(path, latent.flip(-1))
    assert_matches(ours, expected, 1e-4, control)
    assert torch.equal(frames(path, latent, first=3), ours[3:])


def test_sol_in_int8_stays_close(models, tmp_path):
    latent = noise(1, 24, 7, 2, 4)
    plain = write_vae(models, tmp_path / "plain.safetensors", sol)
    quantised = write_vae(models, tmp_path / "int8.safetensors", files.int8, sol)
    # The third block is the first one rolled, which its codes and scales cannot follow.
    for path in plain, quantised:
        rewrite(path, path, lambda tensors: {n: t for n, t in tensors.items() if ".blocks.2." not in n})
    assert open_video_vae(quantised).weights.formats
    assert 0 < distance(frames(quantised, latent), frames(plain, latent)) < 0.02
    assert distance(frames(quantised, latent.flip(-1)), frames(plain, latent)) > 0.2


@torch.no_grad()
def test_lightvae_equals_diffusers_with_those_blocks_silenced(tiny, models, tmp_path):
    from diffusers import AutoencoderKLMiniMaxH3

    theirs = AutoencoderKLMiniMaxH3.from_pretrained(tiny / "vae")
    theirs.decoder.transformer_blocks = theirs.decoder.transformer_blocks[:1]
    for level, block in PRUNED_BLOCKS:
        for weight in theirs.encoder.down_blocks[level].resnets[block].conv2.parameters():
            weight.zero_()
    path = write_vae(models, tmp_path / "light.safetensors", light)
    ours, whole = (open_video_vae(file).load(CPU) for file in (path, models / files.VIDEO_VAE))

    pixels = torch.from_numpy(np.array(picture(96, 64)))[None] / 255
    expected = theirs.encode(((pixels - MEAN) / STD).movedim(-1, 0)[None]).latent_dist.mean
    assert_matches(ours.posterior(pixels, CPU)[0], expected, 1e-4, whole.posterior(pixels, CPU)[0])
    latent = noise(1, 24, 7, 2, 4)
    expected = theirs.decode(ours.config.statistics.restore(latent)).sample[0].movedim(0, -1) * STD + MEAN
    assert_matches(ours.decode_window(latent), expected, 1e-4, whole.decode_window(latent))


def test_a_block_that_lacks_one_tensor_is_not_taken_as_pruned(models, tmp_path):
    lost = "encoder.down.1.block.1.conv1.weight"
    path = write_vae(
        models,
        tmp_path / "vae.safetensors",
        lambda tensors: {name: tensor for name, tensor in tensors.items() if name != lost},
    )
    with pytest.raises(H3Error, match=f"lacks the tensor {lost}"):
        open_video_vae(path)


def test_a_render_takes_a_light_vae_only_when_it_is_picked(models, tmp_path, monkeypatch):
    root = shutil.copytree(models, tmp_path / "models")
    path = write_vae(root, root / "vae/a_sol.safetensors", sol, decoder_alone, unprefixed)
    write_vae(root, root / "vae/a_light.safetensors", light)
    assert CheckpointFolder(root).video_vae().weights.path == root / files.VIDEO_VAE

    pipe = H3Pipeline.from_pretrained(root, video_vae=path.name)
    request = {"width": 64, "height": 32, "num_frames": 39, "steps": 1, "allow_untrained_length": True}
    clip = pipe.generate("A kite.", **request)
    assert distance(np.stack(list(clip.frames())), plain_sol(path, clip.latents.video) * 255) <= 0.51
    clip.save(tmp_path / "out.mp4")

    monkeypatch.delattr(TextEncoder, "encode_group")
    with pytest.raises(H3Error, match="a decoder alone"):
        pipe.generate("A bird.", first_frame=picture(64, 32), **request)
