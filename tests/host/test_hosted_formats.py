"""Each weight format and layout in H3 Loader's MODEL: its result, its patches, its RAM and Model Save."""

import inspect
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.weights.opening import open_dit
from comfyui_h3.harness.films import noise
from support import loras, networks
from support import model_files as files
from support.compare import assert_matches
from support.kitchen import use_kernels
from support.lora_kinds import kind_tensors
from support.narrow_files import w3a8, w5a8
from support.stages import call, condition, our_clip_and_vaes, sample

pytestmark = pytest.mark.kitchen

LATENTS, TEXT = loras.inputs(32)
QKV = "diffusion_model.blocks.1.attn.qkv_proj.weight"


@pytest.fixture(autouse=True)
def _as_in_a_node(comfyui):
    with torch.inference_mode():
        yield


@pytest.fixture
def written(models, tmp_path):
    return lambda name, *changes: files.rewrite(models / files.DIT, tmp_path / f"{name}.safetensors", *changes)


@pytest.fixture(params=["gguf", files.w6a8, w3a8])
def lacking(request, models, tmp_path, written, monkeypatch):
    """A file in a format that the host lacks, and one of its dequantised weights."""
    import comfy.quant_ops

    for name in "w6a8_int8", "w3a8_int8":
        monkeypatch.delitem(comfy.quant_ops.QUANT_ALGOS, name, raising=False)
    if request.param == "gguf":
        values = files.write_gguf(models / files.DIT, path := tmp_path / "dit.gguf")
        values.pop("rope.inv_freq")
    else:
        weights = open_dit(path := written("dit", request.param)).weights
        values = {name: weights.plain(name) for name in files.read(models / files.DIT)[0]}
    return path, written("values", lambda tensors: tensors | values)


def ours(path):
    from comfyui_h3.nodes.host.model import load_model

    model = load_model(open_dit(path))
    network = model.model.diffusion_model
    network.runtime = replace(network.runtime, chunk_rows=8, group_heads=3)
    return model


def stock(path):
    import comfy.sd

    return comfy.sd.load_diffusion_model(str(path))


def slopes(model, room=1e12):
    """With as many bytes of its weights resident as there is `room` for."""
    model.partially_load(model.load_device, room)
    network = model.model.diffusion_model
    context = network.preprocess_text_embeds(TEXT.states[None])
    return network(list(LATENTS), torch.tensor([700.0]), context, {}, minimax_payload={})


def patched(model, strength=1.0):
    model = model.clone()
    assert model.add_patches({QKV: ("diff", (noise(384, 64) / 20,))}, strength) == [QKV]
    return model


def saved(model, path):
    import comfy.sd

    comfy.sd.save_checkpoint(str(path), model)  # all that Model Save does
    return path


@pytest.mark.parametrize("change", [files.w4a8, files.w4a4], ids=["w4a8", "w4a4"])
def test_kernels_give_the_stock_models_result(written, change, monkeypatch):
    from comfyui_h3.nodes.host import layers

    path = written("dit", files.pruned, change)
    expected, dequantised = slopes(stock(path)), slopes(ours(path))
    use_kernels(monkeypatch)
    monkeypatch.setattr(layers, "has_kernels", lambda device: True)
    assert_matches(slopes(ours(path)), expected, 1e-4, dequantised)


@pytest.mark.parametrize("change", [files.mxfp8, files.fp8_e5m2, files.plain_fp8], ids=["mx", "e5m2", "plain"])
def test_fp8_stays_a_byte_a_weight_and_gives_the_stock_models_result(models, written, change):
    model, path = ours(written("dit", change)), written("dit for stock", change)
    assert model.model.diffusion_model.blocks[0].mlp.fc1.weight.nbytes == 384 * 64
    assert_matches(slopes(model), slopes(stock(path)), 1e-4, slopes(ours(models / files.DIT)))


@pytest.mark.parametrize("room", [1e12, 1], ids=["resident", "offloaded"])
def test_a_format_that_the_host_lacks_stays_quantised_and_takes_its_patches(models, lacking, room):
    from comfy.model_management import module_size as size

    model, plain = ours(lacking[0]), stock(lacking[1])
    expected, with_patch = slopes(plain), slopes(patched(patched(plain), 0.5))
    assert_matches(slopes(model, room), expected, 1e-4, slopes(ours(models / files.DIT)))
    twice = patched(patched(model), 0.5)
    assert_matches(slopes(twice, room), with_patch, 1e-4, expected)
    twice.partially_unload(twice.offload_device, 1e12)
    assert_matches(slopes(twice, 1), with_patch, 1e-4, expected)
    assert model.model.diffusion_model.blocks[1].attn.qkv_proj.weight.nbytes <= 384 * 64 * 8.5 / 8
    assert_matches(slopes(model, room), expected, 1e-4, with_patch)
    assert (
        0
        < size(model.model.diffusion_model.blocks[0].mlp)
        < 0.3 * size(plain.model.diffusion_model.blocks[0].mlp)
    )


def test_dora_takes_its_norms_again_when_such_a_model_is_patched(comfyui, tiny, lacking):
    (folder := comfyui / "models" / "loras").mkdir(parents=True, exist_ok=True)
    save_file(kind_tensors(networks.dit(tiny), "dora", "qkv_proj"), folder / "dora of qkv.safetensors")
    request = condition(*our_clip_and_vaes(tiny))

    def with_dora():
        return call("lora.Lora", model=ours(lacking[0]), lora_name="dora of qkv.safetensors")[0]

    def sampled(model):
        return sample(model, *request, steps=1)["samples"].unbind()

    before = sampled(used := with_dora())
    assert_matches(sampled(patched(used, 3)), sampled(patched(with_dora(), 3)), 1e-5, control=before)


def test_an_input_scale_inside_a_lacking_format_counts_where_kernels_run(written, monkeypatch):
    import comfy.quant_ops

    from comfyui_h3.nodes.host import layers

    monkeypatch.delitem(comfy.quant_ops.QUANT_ALGOS, "w6a8_int8", raising=False)
    scale = {"blocks.0.mlp.fc1.pre_quant_scale": 2 + noise(64).abs()}
    paths = written("scaled", files.w6a8, lambda tensors: tensors | scale), written("plain", files.w6a8)

    def product(path):
        layer, x = ours(path).model.diffusion_model.blocks[0].mlp.fc1, noise(4, 64)
        with layers.prepare_hosted(layer, x) as prepared:
            return prepared(x)

    expected, control = map(product, paths)
    use_kernels(monkeypatch)
    monkeypatch.setattr(layers, "has_kernels", lambda device: True)
    assert_matches(product(paths[0]), expected, 1e-4, control)


def test_such_a_model_keeps_its_identity_when_patched_and_is_not_saved(lacking, tmp_path):
    from comfyui_h3.nodes.host.identity import patcher_identity

    one, again, weaker = (patcher_identity(patched(ours(lacking[0]), strength)) for strength in (1, 1, 0.5))
    assert one == again != weaker
    model = ours(lacking[0])
    assert model.clone_has_same_weights(model.clone()) and not model.clone_has_same_weights(patched(model))
    with pytest.raises(H3Error, match="cannot save a model in the format of dit"):
        saved(ours(lacking[0]), tmp_path / "saved.safetensors")


def test_such_a_weight_can_be_fetched_ahead_and_moved(lacking):
    from comfyui_h3.nodes.host.layers import RawWeights, is_offloaded

    fc1, plain = (
        load(path).model.diffusion_model.blocks[0].mlp.fc1
        for load, path in zip((ours, stock), lacking, strict=True)
    )
    x, moved = noise(20, 64), []
    fetched = RawWeights(fc1.weight, None).mapped(lambda part: moved.append(part.nbytes) or part.clone())
    assert is_offloaded(fc1, torch.device("cuda")) and 384 * 64 // 2 < sum(moved) < 1.1 * 384 * 64
    assert_matches(fetched.prepared(fc1, x)(x), plain(x), 1e-5, control=plain(x.flip(0)))
    assert fc1.weight.to("meta").dequantize().is_meta


def test_h3_loader_samples_a_pruned_gguf_file_in_bfloat16(comfyui, tiny, written, monkeypatch):
    from comfyui_h3.nodes.host import model as hosted

    def latents():
        names = dict.fromkeys(["text_encoder", "video_vae", "audio_vae"], "none")
        model = call("loader.Loader", diffusion_model=path.name, **names)[0]
        return model, sample(model, *request, steps=1)["samples"].unbind()

    files.write_gguf(written("pruned", files.pruned), path := comfyui / "models/diffusion_models/fl2va.gguf")
    request = condition(*our_clip_and_vaes(tiny), num_frames=5)
    _, exact = latents()
    monkeypatch.setattr(hosted, "_dtypes", lambda *_: (torch.bfloat16, torch.bfloat16))
    model, rounded = latents()
    path.unlink()
    network = model.model.diffusion_model
    assert (network.blocks[0].mlp.fc1.weight.dtype, network.video_patch_proj.weight.dtype) == (
        torch.bfloat16,
        torch.float32,
    )
    assert all(0 < (a - b).norm() < 0.1 * b.norm() for a, b in zip(rounded, exact, strict=True))


@pytest.mark.parametrize(("change", "bits", "group"), [(files.w6a8, 6, 32), (w5a8, 5, 16), (w3a8, 3, 16)])
def test_grouped_codes_run_on_the_int8_kernel_whatever_the_host(written, change, bits, group, monkeypatch):
    from comfyui_h3.nodes.host import layers

    if not files.has_six_bits():
        pytest.skip("needs a comfy-kitchen that multiplies 6 bits, to compare with")
    weight = files.read(written("plain"))[0]["blocks.0.mlp.fc1.weight"]
    fc1, x = ours(written("dit", change)).model.diffusion_model.blocks[0].mlp.fc1, noise(20, 64)
    theirs = files.kitchen_tensor(
        weight, "AsymW4A8Int8Layout", bits=bits, group_size=group, convrot_groupsize=64
    )
    use_kernels(monkeypatch)
    monkeypatch.setattr(layers, "has_kernels", lambda device: True)
    with layers.prepare_hosted(fc1, x) as prepared:
        assert_matches(prepared(x), torch.nn.functional.linear(x, theirs), 1e-5, control=fc1(x))


@pytest.mark.parametrize("layout", ["diffusers", "original"])
def test_rearranged_weights_are_not_copied_at_load(tiny, original, models, layout):
    from comfyui_h3.nodes.host.weights import read_weights

    folder = tiny / "transformer" if layout == "diffusers" else original / "FL2VA/transformer"
    (tensors, _, mapped), expected = read_weights(open_dit(folder)), files.read(models / files.DIT)[0]
    in_the_file = {tensor.untyped_storage().data_ptr() for tensor in mapped.values()}
    assert len(tensors[QKV.removeprefix("diffusion_model.")].pieces) in (3, 3 * 4)
    for name, tensor in tensors.items():
        assert {
            piece.untyped_storage().data_ptr() for piece in getattr(tensor, "pieces", [tensor])
        } <= in_the_file
        assert torch.equal(tensor, expected[name]) and tensor.to("cpu") is tensor


@pytest.mark.parametrize(
    "changes", [[], [files.pruned, files.int8], [files.w4a8]], ids=["plain", "int8", "w4a8"]
)
def test_model_save_writes_a_file_that_both_loaders_open(written, tmp_path, changes):
    path = written("dit", *changes)
    copy = saved(model := patched(ours(path)), tmp_path / "saved.safetensors")
    assert_matches(slopes(ours(copy)), slopes(model), 1e-4, slopes(ours(path)))
    assert_matches(slopes(stock(copy)), slopes(patched(stock(path))), 1e-4, slopes(stock(path)))


def test_model_save_does_not_drop_an_h3_lora(models, tmp_path):
    from comfyui_h3.h3.weights.lora.stack import LoraChoice
    from comfyui_h3.nodes.host.lora import apply_lora

    pair = {"lora_A.weight": noise(2, 64), "lora_B.weight": noise(384, 2)}
    save_file({QKV.replace("weight", name): part for name, part in pair.items()}, tmp_path / "lora.safetensors")
    with_lora, _ = apply_lora(model := ours(models / files.DIT), LoraChoice(tmp_path / "lora.safetensors"))
    with pytest.raises(H3Error, match="would lack it"):
        saved(with_lora, tmp_path / "saved.safetensors")
    assert saved(model, tmp_path / "saved.safetensors").exists()


@pytest.mark.parametrize("is_fast", [True, False])
def test_a_later_host_is_told_whether_the_disk_is_fast(models, is_fast, monkeypatch):
    import comfy.model_patcher

    if "fast_disk" in inspect.signature(comfy.model_patcher.ModelPatcher).parameters:
        pytest.skip("this stands in for a later host")

    class Later(comfy.model_patcher.ModelPatcher):
        def __init__(self, *args, fast_disk=None, **kwargs):
            super().__init__(*args, **kwargs)
            self.fast_disk = fast_disk

    storage = SimpleNamespace(state_dict_fast_disk=lambda tensors: "rope.inv_freq" in tensors and is_fast)
    monkeypatch.setitem(sys.modules, "comfy.storage", storage)
    for name in "ModelPatcher", "CoreModelPatcher":
        monkeypatch.setattr(comfy.model_patcher, name, Later)
    assert ours(models / files.DIT).fast_disk is is_fast
