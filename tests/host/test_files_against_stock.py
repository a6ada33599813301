"""Stock ComfyUI reads our single files and gets our results, so our exporter is not the only witness."""

import sys
from functools import partial
from statistics import median

import numpy as np
import pytest
import torch
from einops import rearrange

from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.packing import Tag
from comfyui_h3.h3.diffusion.schedule import Shifts, sigma_schedule
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.models.runtime import Runtime
from comfyui_h3.h3.pipeline.deliver.decoding import decode_frames
from comfyui_h3.h3.weights import tiny_model
from comfyui_h3.h3.weights.opening import open_audio_vae, open_dit, open_text_encoder, open_video_vae
from comfyui_h3.harness.films import noise
from comfyui_h3.harness.pictures import picture
from comfyui_h3.harness.sparse_files import read_manifest, write_sparse
from support import model_files as files
from support.compare import CONTROL_MARGIN, assert_matches, distance
from support.host import require_comfyui
from support.kitchen import use_kernels
from support.model_files import fp8, int8, nvfp4_awq, pruned, rewrite, single_file_tensors
from support.networks import CPU

pytestmark = pytest.mark.usefixtures("comfyui")

TOLERANCE = 1e-4
SIGMAS = sigma_schedule(7, Shifts())[5]  # between two rows of a pruned file's table


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def swap_halves(layer):
    return lambda tensors: {
        name: tensor.roll(len(tensor) // 2, 0)
        if layer in name and tensor.ndim and "quant" not in name
        else tensor
        for name, tensor in tensors.items()
    }


def per_head_qkv(tensors):
    pattern, head_dim = "(part head d) ... -> (head part d) ...", tiny_model.DIT.block.head_dim
    return {
        n: rearrange(t, pattern, part=3, d=head_dim) if ".qkv_proj." in n else t for n, t in tensors.items()
    }


def set_kernels(network, wanted):
    """Left alone, ComfyUI on a CPU runs int8's kernel and not fp8's."""
    for layer in network.modules():
        if getattr(layer, "quant_format", None) and wanted:
            layer._full_precision_mm = layer._full_precision_mm_config
        elif getattr(layer, "quant_format", None):
            layer.weight_function = [lambda weight: weight]  # it dequantises a weight that it must patch


STATES = noise(5, tiny_model.DIT.text_dim, seed=2)


def latents(seed):
    return Latents(noise(1, 24, 2, 2, 4, seed=10 * seed), noise(1, 32, 2, 3, seed=10 * seed + 1))


def our_velocity(path, qkv_order=None, seed=0):
    dit, runtime = open_dit(path, qkv_order).load(CPU, torch.float32), Runtime(group_heads=3)
    text = Text(dit.refine_text(STATES, runtime), torch.full((len(STATES),), Tag.TEXT))
    return dit(latents(seed), SIGMAS, text, [], runtime)


def stock_dit(tensors, kernels=False):
    import comfy.sd

    network = comfy.sd.load_diffusion_model_state_dict(tensors, {"dtype": torch.float32}).model.diffusion_model
    set_kernels(network, kernels)
    return network


def stock_velocity(network, seed=0):
    streams = network(list(latents(seed)), torch.tensor([1000 * SIGMAS.video]), STATES[None])
    return [-stream for stream in streams]


@pytest.mark.parametrize(
    "changes",
    [
        [],
        [pruned],
        [int8],
        [pruned, int8],
        [pruned, fp8],
        [files.fp8_e5m2],
        [files.mxfp8],
        [files.w4a8],
        [files.w4a4],
        [files.plain_fp8],
    ],
    ids=lambda c: "-".join(f.__name__ for f in c),
)
def test_the_dit_dequantised(models, tmp_path, changes):
    path = rewrite(models / files.DIT, tmp_path / "dit.safetensors", *changes)
    ours, stock = our_velocity(path), stock_velocity(stock_dit(files.read(path)[0]))
    swapped = rewrite(models / files.DIT, tmp_path / "swapped.safetensors", swap_halves(".fc1."), *changes)
    per_head = rewrite(models / files.DIT, tmp_path / "per head.safetensors", per_head_qkv, *changes)
    assert_matches(ours, stock, TOLERANCE, control=our_velocity(per_head))
    if files.mxfp8 not in changes:  # whose tiled scales cannot be reordered
        assert distance(our_velocity(per_head, "per-head"), stock) <= TOLERANCE
    assert_matches(ours, stock, TOLERANCE, control=our_velocity(swapped))


@pytest.mark.parametrize("change", [int8, fp8])
def test_the_dit_on_kernels(models, tmp_path, monkeypatch, change):
    """The kernels round their inputs. Now and then float noise tips one value to the next step, which moves
    the whole result by 1e-2. So each layer must be exact on equal inputs, and the network on most inputs."""
    path = rewrite(models / files.DIT, tmp_path / "dit.safetensors", pruned, change)
    stock, dequantised = stock_dit(files.read(path)[0], kernels=True), our_velocity(path)
    use_kernels(monkeypatch)
    layers = [(name, layer) for name, layer in stock.named_modules() if getattr(layer, "quant_format", None)]
    ours = open_dit(path).load(CPU, torch.float32)
    assert len(layers) == 8
    for name, layer in layers:
        x = noise(20, layer.in_features)
        assert torch.equal(ours.get_submodule(name)(x), layer(x))
    distances = [distance(our_velocity(path, seed=seed), stock_velocity(stock, seed)) for seed in range(7)]
    assert median(distances) <= TOLERANCE
    assert distance(dequantised, stock_velocity(stock)) >= CONTROL_MARGIN * TOLERANCE


def test_the_official_layouts_as_a_state_dict(models, tiny, original):
    shards = original / "FL2VA/transformer"
    misread = stock_velocity(stock_dit(single_file_tensors(open_dit(shards, "stacked"))))
    for folder in shards, tiny / "transformer":
        stock = stock_velocity(stock_dit(single_file_tensors(open_dit(folder))))
        assert_matches(stock, our_velocity(models / files.DIT), TOLERANCE, control=misread)


def stock_video_vae(path, monkeypatch):
    import comfy.ops
    from comfy.ldm.minimax import vae

    encoder, decoder = tiny_model.VIDEO_VAE.encoder, tiny_model.VIDEO_VAE.decoder
    sizes = {
        "num_layers": decoder.depth,
        "heads": decoder.width // decoder.head_dim,
        "dim_head": decoder.head_dim,
    }
    monkeypatch.setattr(vae, "ViT3DDecoder", partial(vae.ViT3DDecoder, **sizes))
    monkeypatch.setattr(
        vae, "group_norm_3d", partial(vae.TemporalIsolatedGroupNorm, encoder.norm_groups, eps=1e-6)
    )
    operations = comfy.ops.mixed_precision_ops({}, torch.float32)
    network = vae.MiniMaxH3VideoVAE(ch=1, ch_mult=encoder.widths, operations=operations)
    network.load_state_dict(files.read(path)[0])
    set_kernels(network, False)
    return network


@pytest.mark.parametrize("changes", [[], [int8]], ids=["plain", "int8"])
def test_the_video_vae(models, tmp_path, monkeypatch, changes):
    def stacked_qkv(tensors):
        pattern, head_dim = "(head part d) ... -> (part head d) ...", tiny_model.VIDEO_VAE.decoder.head_dim
        fused = {name: tensor for name, tensor in tensors.items() if "to_qkv" in name and "quant" not in name}
        return tensors | {name: rearrange(rows, pattern, part=3, d=head_dim) for name, rows in fused.items()}

    def decoded(path):
        return torch.stack(list(decode_frames(open_video_vae(path).load(CPU).decode_window, latent)))

    path = rewrite(models / files.VIDEO_VAE, tmp_path / "vae.safetensors", *changes)
    stock, latent = stock_video_vae(path, monkeypatch), noise(1, 24, 7, 2, 4)
    ours, theirs = decoded(path), stock.decode(latent)[0].movedim(0, -1)
    for mistake in stacked_qkv, swap_halves(".w1."):
        assert_matches(ours, theirs, TOLERANCE, decoded(rewrite(path, tmp_path / "wrong.safetensors", mistake)))

    vae, frames = open_video_vae(path).load(CPU), noise(1, 32, 64, 3).sigmoid()
    means = [
        vae.config.statistics.normalise(vae.posterior(shown, CPU)[0]) for shown in (frames, frames.flip(-1))
    ]
    assert_matches(means[0], stock.encode(2 * frames.movedim(-1, 1) - 1), TOLERANCE, control=means[1])


def test_the_audio_vae(models):
    from comfy.ldm.minimax.audio_vae import MiniMaxH3AudioVAE

    sizes, path = tiny_model.AUDIO_VAE, models / files.AUDIO_VAE
    stock = MiniMaxH3AudioVAE(
        sizes.encoder_width, latent_dim=sizes.feature_width, decoder_dim=sizes.decoder_width
    )
    stock.pre_block = type(stock.pre_block)(sizes.feature_width, 32, num_heads=sizes.heads)
    stock.load_state_dict(files.read(path)[0])
    vae, latent, sound = open_audio_vae(path).load(CPU), noise(1, 32, 2, 3), 0.3 * noise(2, 2400)
    assert_matches(vae.decode(latent), stock.decode(latent)[0], TOLERANCE, control=vae.decode(latent.flip(2)))
    assert_matches(vae.encode(sound), stock.encode(sound[None]), TOLERANCE, control=vae.encode(sound.flip(0)))


def stock_qwen(path, monkeypatch):
    from comfy.text_encoders import minimax, qwen3vl

    text, vision = tiny_model.QWEN["text_config"], tiny_model.QWEN["vision_config"]
    sizes = ["vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"]
    small = {"head_dim": text["head_dim"], "rope_dims": text["rope_scaling"]["mrope_section"]}
    monkeypatch.setitem(
        qwen3vl.QWEN3VL_CONFIGS, "qwen3vl_32b", type("Small", (qwen3vl.Qwen3VL_32BConfig,), small)
    )
    monkeypatch.setitem(qwen3vl.QWEN3VL_VISION, "qwen3vl_32b", vision)
    options = {"model_name": "small", "small_model_config": {key: text[key] for key in sizes}}
    network = minimax.MiniMaxH3ClipModel(
        dtype=torch.float32, model_options=options | {"quantization_metadata": {}}
    )
    network.transformer.load_state_dict(files.read(path)[0])
    set_kernels(network, False)
    return network


@pytest.mark.parametrize("changes", [[], [int8], [nvfp4_awq]], ids=["bf16", "int8", "nvfp4-awq"])
def test_the_text_encoder(models, tmp_path, monkeypatch, changes):
    def encoded(path):
        return open_text_encoder(path, models / files.TOKENIZER).encoder.encode(shown, CPU, torch.float32)

    path = rewrite(models / files.QWEN, tmp_path / "qwen.safetensors", *changes)
    image = picture(320, 224)  # a size that neither side rescales
    shown = open_text_encoder(path, models / files.TOKENIZER).processor.process("A <d>kite</d>.", [image])
    ids, pad = shown.ids.tolist(), tiny_model.QWEN["image_token_id"]
    embedded = {"type": "image", "data": torch.from_numpy(np.array(image))[None] / 255}
    tokens = [*ids[: ids.index(pad)], embedded, *ids[ids.index(pad) + ids.count(pad) :]]
    theirs = stock_qwen(path, monkeypatch).encode_token_weights([[(token, 1.0) for token in tokens]])[0][0]
    # Quantising alone must move the result by far more than we and ComfyUI differ.
    other = models / files.QWEN if changes else rewrite(path, tmp_path / "other.safetensors", nvfp4_awq)
    assert_matches(encoded(path), theirs, TOLERANCE, control=encoded(other))


@pytest.mark.skipif(sys.platform == "win32", reason="NTFS would fill in the sparse file")
def test_comfyuis_vocabulary_serves_the_real_single_file(shared, tmp_path):
    path = tmp_path / "qwen.safetensors"
    write_sparse(read_manifest(shared, "text_encoder_comfy_nvfp4_awq"), path)
    processor = open_text_encoder(path, comfyui=require_comfyui()).processor
    assert processor.text_ids("<d>[English] Hi.</d>") == [151669, 58, 22574, 60, 21018, 13, 151670]
