"""LoRAs on quantised and pruned bases."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.diffusion.schedule import Sigmas
from comfyui_h3.h3.models.linears import QuantisedLinear
from comfyui_h3.h3.models.quant.quantised import INT8, Quantised, WeightFormat
from comfyui_h3.h3.weights.lora.pruned import fitted
from comfyui_h3.h3.weights.lora.stack import Base, LoraChoice, fit_lora
from support import loras, networks
from support.compare import assert_matches
from support.loras import lora_tensors, merged, noise, random_lora, velocity, weight_changes, write_lora

TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def full(tiny):
    return networks.dit(tiny)


@pytest.fixture(scope="module")
def pruned(full):
    return loras.pruned_from(full)


@pytest.fixture
def wide(full, tmp_path):
    """A LoRA trained on the full model, as larryvrh's is."""
    return write_lora(
        tmp_path / "wide.safetensors", random_lora(full, "adaln") | random_lora(full, "mlp"), "bare"
    )


@pytest.fixture
def grid(full, tmp_path):
    save_file({"silu_t_emb_grid": loras.time_grid(full)}, tmp_path / "grid.safetensors")
    return tmp_path / "grid.safetensors"


@pytest.mark.parametrize("only", ["fc2", "blocks"])
def test_on_rotated_int8_it_equals_merging_into_the_dequantised_weights(full, tmp_path, only):
    int8, plain = deepcopy(full), deepcopy(full)
    for name, (outputs, inputs) in Base.of(full).shapes.items():
        if ".attn." in name or ".mlp." in name:
            codes = (40 * noise(name, outputs, inputs)).clamp(-127, 127).to(torch.int8)
            weight = Quantised(
                WeightFormat(INT8, rotation=64), codes, torch.full((outputs, 1), inputs**-0.5 / 40)
            )
            int8.set_submodule(name, QuantisedLinear(weight, None))
            plain.get_submodule(name).weight.copy_(weight.dequantise(torch.float32))
    lora = random_lora(full, only)
    ours = velocity(int8, write_lora(tmp_path / "a.safetensors", lora))
    assert_matches(ours, velocity(merged(plain, weight_changes(lora))), TOLERANCE, control=velocity(int8))


def test_narrow_adaln_keys_and_their_bias_apply_directly(pruned, full, tmp_path):
    lora = random_lora(pruned, "adaln")
    biases = {name: noise(name, len(pruned.get_submodule(name).bias)) / 4 for name in lora}
    tensors = lora_tensors(lora) | {f"diffusion_model.{name}.diff_b": bias for name, bias in biases.items()}
    save_file(tensors, path := tmp_path / "narrow.safetensors")
    without_bias = merged(pruned, weight_changes(lora))
    expected = merged(without_bias, {f"{name}.bias": bias for name, bias in biases.items()})
    assert_matches(velocity(pruned, path), velocity(expected), TOLERANCE, control=velocity(without_bias))
    with pytest.raises(H3Error, match=r"read 8 time features, where this model has 16\. Use the pruned model"):
        velocity(full, path)


@pytest.mark.parametrize("source", ["grid", "single file", "diffusers folder"])
@pytest.mark.parametrize("sigmas", [Sigmas(1, 1), Sigmas(0.61234, 0.2831)])
def test_wide_adaln_keys_on_a_pruned_base_give_the_full_models_result(
    full, pruned, wide, grid, tiny, tmp_path, source, sigmas
):
    save_file(
        {f"model.diffusion_model.{n}": t for n, t in full.state_dict().items()}, tmp_path / "dit.safetensors"
    )
    embedding = {
        "grid": grid,
        "single file": tmp_path / "dit.safetensors",
        "diffusers folder": tiny / "transformer",
    }
    ours = velocity(pruned, LoraChoice(wide, 0.8, embedding[source]), sigmas=sigmas)
    skipped = velocity(pruned, LoraChoice(wide, 0.8, skip_adaln=True), sigmas=sigmas)
    assert_matches(ours, velocity(full, LoraChoice(wide, 0.8), sigmas=sigmas), TOLERANCE, control=skipped)


def test_wide_adaln_keys_are_never_dropped_unasked(pruned, full, wide, tmp_path):
    with pytest.raises(H3Error, match=r"3 AdaLN modules.*--lora-time-embedding.*--lora-skip-adaln"):
        fit_lora(LoraChoice(wide), Base.of(pruned))

    choice = LoraChoice(wide, skip_adaln=True)
    applied, skipped = fit_lora(choice, Base.of(pruned)).notes()
    assert "applied 6 of 9 modules" in applied and "skipped 3 AdaLN modules" in skipped
    rest = merged(pruned, weight_changes(random_lora(full, "mlp")))
    assert_matches(velocity(pruned, choice), velocity(rest), TOLERANCE, control=velocity(pruned))
    assert fit_lora(choice, Base.of(full)).applied == 9

    only_adaln = write_lora(tmp_path / "adaln.safetensors", random_lora(full, "adaln"))
    with pytest.raises(H3Error, match="leaves nothing to apply"):
        fit_lora(LoraChoice(only_adaln, skip_adaln=True), Base.of(pruned))


def test_what_a_time_embedding_cannot_mend_is_refused(pruned, full, wide, grid, tmp_path):
    save_file({"silu_t_emb_grid": torch.zeros(9, 20)}, other := tmp_path / "other.safetensors")
    with pytest.raises(H3Error, match=r"other\.safetensors gives 20"):
        fit_lora(LoraChoice(wide, 1, other), Base.of(pruned))
    with pytest.raises(H3Error, match=r"wide\.safetensors is not a time embedding"):
        fit_lora(LoraChoice(wide, 1, wide), Base.of(pruned))
    on_embedder = write_lora(tmp_path / "time.safetensors", random_lora(full))
    with pytest.raises(H3Error, match=r"time_embedder\.proj_in, which a pruned model lacks"):
        fit_lora(LoraChoice(on_embedder, 1, grid), Base.of(pruned))


def test_the_fit_for_other_networks_tells_how_far_off_it_is(pruned, wide, grid):
    (adapter,) = loras.load(pruned, LoraChoice(wide, 0.8, grid))
    update = adapter["blocks.0.adaln_proj.linear"]
    assert fitted(update, pruned.adaln_t_table)[1] < 1e-5
    assert fitted(replace(update, down=noise("unrelated", *update.down.shape)), pruned.adaln_t_table)[1] > 0.9
