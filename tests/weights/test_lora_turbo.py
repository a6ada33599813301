"""Published turbo LoRAs under other names. Their headers are rebuilt from the manifests, without the data."""

import json
import math

import pytest
import torch

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.models.dit.network import DiT
from comfyui_h3.h3.weights.lora import files
from comfyui_h3.h3.weights.lora.stack import Base, LoraChoice, fit_lora
from comfyui_h3.h3.weights.tensor_files import DTYPES, read_header
from comfyui_h3.harness import production
from support.compare import told
from support.loras import steps_and_shifts

PEFT, COMFY, LARRYVRH = "lora_lightx2v_peft", "lora_lightx2v_comfy", "lora_larryvrh"
LIGHTX2V = {"format": "pt", "floating_dtype": "bfloat16"}
FIRST = LIGHTX2V | {
    "source": "/mnt/aigc/fanxiangyu/repos/video_gen/zoe-diffusion/results/dmd_minimax_h3_t2va4/checkpointing/"
    "00000650/gen-base_dit.pt"
}
LATER = LIGHTX2V | {"key_format": "minimax-h3-diffusers"}
# In the published file's order.
REF2V_COMFY = {
    "base_model": "Comfy-Org/MiniMax-H3 minimax_h3_fl2va_bf16.safetensors",
    "format": "pt",
    "source_format": "Diffusers PEFT LoRA",
    "training_scale": "0.0625",
    "swi_glu_mapping": "Diffusers [value;gate] -> ComfyUI [gate;value]",
    "training_alpha": "8.0",
    "qkv_fusion": "block diagonal B; concat A; alpha multiplied by 3",
    "training_rank": "128",
    "target_format": "ComfyUI generic LoRA",
}


@pytest.fixture(scope="module")
def base():
    with torch.device("meta"):
        return Base.of(DiT(production.DIT))


@pytest.fixture
def opened(shared, base, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "open_file", read_header)

    def opened(manifest, metadata, name="fast", prefix="", change=lambda listed: listed):
        listed = change(json.loads((shared / "checkpoints" / "manifests" / f"{manifest}.json").read_bytes()))
        header, size = {"__metadata__": metadata}, 0
        for key in sorted(listed, key=lambda key: (listed[key][0] != "F32", key)):
            dtype, shape = listed[key]
            start, size = size, size + math.prod(shape) * DTYPES[dtype].itemsize
            header[prefix + key] = {"dtype": dtype, "shape": shape, "data_offsets": [start, size]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        path = tmp_path / f"{name}.safetensors"
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        return fit_lora(LoraChoice(path, qkv_order="stacked"), base)

    return opened


def scale(lora):
    return lora.file.modules[0].scale({}, lora.file.alpha)


@pytest.mark.parametrize("name", ["fast", "fl2v_turbo_4step_v0.1 - Copy", "fl2v_turbo_4step_v1.0_768p"])
def test_the_release_without_an_alpha_is_known_under_any_name(opened, name):
    lora = opened(PEFT, FIRST, name)
    assert (steps_and_shifts(lora.turbo), scale(lora), lora.file.is_rescaled) == ((4, (12, 3)), 1 / 16, True)
    assert not opened(PEFT, FIRST, "minimax_h3_fl2v_turbo_4step_v0.1").file.is_rescaled


@pytest.mark.parametrize(
    ("manifest", "metadata", "turbo", "partition"),
    [
        (PEFT, LATER | {"alpha": "128"}, (4, (6, 3)), "fl2va"),
        (COMFY, REF2V_COMFY, (4, (12, 3)), "ref2va"),
        (COMFY, FIRST | {"baked_scale": "0.125"}, (4, (12, 3)), "fl2va"),
        (LARRYVRH, {"application": "W_eff = W + lora_B @ lora_A"}, (6, (12, 3)), None),
    ],
)
def test_a_header_that_tells_sets_the_sampling(opened, manifest, metadata, turbo, partition):
    lora = opened(manifest, metadata)
    assert (steps_and_shifts(lora.turbo), lora.file.describe()["partition"]) == (turbo, partition)


def test_a_published_name_comes_before_a_header_that_releases_share(opened):
    assert steps_and_shifts(opened(PEFT, LATER | {"alpha": "128"}, "fl2v_turbo_8step_v2.0").turbo) == (
        8,
        (12, 3),
    )


@pytest.mark.parametrize(
    ("manifest", "metadata"),
    [(PEFT, LATER | {"alpha": "8"}), (COMFY, dict(sorted(REF2V_COMFY.items()))), (LARRYVRH, {})],
)
def test_a_header_that_does_not_tell_which_sets_nothing_and_says_so(opened, manifest, metadata):
    lora = opened(manifest, metadata)
    assert lora.turbo is None and told(list(lora.notes()), "looks like a published turbo", "published name")


@pytest.mark.parametrize("metadata", [{}, LIGHTX2V, FIRST | {"baked_scale": "0.0625"}])
def test_a_file_that_could_be_16_times_too_strong_is_refused_until_its_alpha_is_known(
    opened, tmp_path, metadata
):
    with pytest.raises(H3Error, match=r"16 times too strong.*published name.*adapter_config"):
        opened(PEFT, metadata)
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 128}')
    assert scale(opened(PEFT, metadata, "adapter_model")) == 1


@pytest.mark.parametrize(
    ("manifest", "metadata", "prefix"),
    [(PEFT, {"format": "pt"}, "transformer."), (PEFT, {"alpha": "128"}, "base_model.model."), (COMFY, {}, "")],
)
def test_an_ordinary_lora_of_the_same_rank_is_no_turbo(opened, manifest, metadata, prefix):
    lora = opened(manifest, metadata, prefix=prefix)
    assert lora.turbo is None and scale(lora) == 1 and not told(list(lora.notes()), "turbo")


def as_float32(listed, rank=128):
    return {
        key: ["F32", [rank if size == 128 else size for size in shape]] for key, (_, shape) in listed.items()
    }


def as_taomate(listed):
    pairs = {key: entry for key, entry in listed.items() if "adaln" not in key}
    return {key.removesuffix(".weight").lower(): entry for key, entry in pairs.items()}


@pytest.mark.parametrize(
    ("manifest", "change", "name", "expected"),
    [
        (PEFT, as_float32, "adapter (1)", "Pika H3 Flex"),
        (PEFT, dict, "pika_h3_flex_mine", "Pika H3 Flex"),
        (PEFT, lambda listed: as_float32(listed, 576), "big", "the open 2K stage"),
        (LARRYVRH, as_taomate, "adapter_model", "TaoMate"),
    ],
)
def test_later_releases_need_no_alpha_and_no_name(opened, tmp_path, manifest, change, name, expected):
    (tmp_path / "adapter_config.json").write_text('{"rank": 64, "alpha": 64}')  # as TaoMate's
    lora = opened(manifest, {}, name, change=change)
    assert (lora.turbo.name, scale(lora)) == (expected, 1) and not told(list(lora.notes()), "no alpha")


@pytest.mark.parametrize(("change", "name"), [(as_float32, "mine"), (dict, "adapter")])
def test_what_only_resembles_pikas_file_is_not_taken_for_it(opened, change, name):
    with pytest.raises(H3Error, match="If it is Pika's, put pika_h3_flex in its name"):
        opened(PEFT, {}, name, change=change)


@pytest.mark.parametrize(
    ("name", "metadata", "expected", "is_noted"),
    [
        ("fl2v_turbo_4step_alpha16_v0.1", {}, 8, False),
        ("fl2v_turbo_4step_alpha16_v0.1", {"alpha": "16"}, 16, True),
        ("fl2v_turbo_4step_alpha128_v1.1_768p_bf16", {}, 128, False),
    ],
)
def test_wan2gps_names_give_the_releases_alpha(opened, name, metadata, expected, is_noted):
    lora = opened(PEFT, metadata, f"minimax_h3_lightx2v_{name}")
    assert scale(lora) == expected / 128 and told(list(lora.notes()), "strength 0.5") == is_noted
