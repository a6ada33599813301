"""H3 Doctor in a real ComfyUI, whose own network must agree with ours unless ours has a fault."""

import pytest
import torch

from comfyui_h3.h3.models import functional
from comfyui_h3.h3.models.dit import block, network
from comfyui_h3.h3.weights.opening import open_dit
from support import model_files as files
from support.messages import left_in_english
from support.stages import call

FORMS = {"plain": (), "int8": (files.pruned, files.int8), "bfloat16": (files.pruned,)}
# Each as where it is planted, and what takes the place of the function there.
FAULTS = {
    "SwiGLU's halves swapped": (block, "swiglu", lambda x: functional.swiglu(x.roll(x.shape[-1] // 2, -1))),
    "no rotation": (functional.Rotation, "__call__", lambda self, x: x),
    "another RoPE base": (network, "frequency_ladder", lambda count, _: functional.frequency_ladder(count, 10)),
}


@pytest.fixture(params=FORMS)
def part(request, comfyui, models, tmp_path, monkeypatch):
    from comfy.cli_args import args

    monkeypatch.setattr(args, "bf16_unet", request.param == "bfloat16")
    if request.param == "bfloat16":
        monkeypatch.setattr("comfy.model_management.unet_manual_cast", lambda *_: None)
    return open_dit(files.rewrite(models / files.DIT, tmp_path / "dit.safetensors", *FORMS[request.param]))


@torch.inference_mode()
def comparison(part):
    from comfyui_h3.nodes.host.stock_network import compare_networks

    alone, compared = compare_networks(part, "tiny")
    assert alone.status == "ok"
    return compared


def test_a_planted_fault_is_caught_and_a_sound_network_agrees(part, monkeypatch):
    healthy = comparison(part)
    assert healthy.status == "ok" and "agrees with ComfyUI's own" in healthy.text
    for name, planted in FAULTS.items():
        with monkeypatch.context() as patch:
            patch.setattr(*planted)
            finding = comparison(part)
        assert finding.status == "problem" and "Load Diffusion Model" in finding.remedy, name


def test_comfyuis_network_runs_its_own_code_on_no_second_copy_of_the_weights(comfyui, models):
    from comfyui_h3.nodes.host.model import load_model
    from comfyui_h3.nodes.host.stock_network import _stock_network

    model = load_model(open_dit(models / files.DIT)).model
    stock = _stock_network(model)
    assert {id(weight) for weight in stock.parameters()} == set(map(id, model.diffusion_model.parameters()))
    assert not [module for module in stock.modules() if type(module).__module__.startswith("comfyui_h3")]


def test_a_comfyui_whose_network_cannot_be_built_gets_a_warning(comfyui, models, monkeypatch):
    monkeypatch.setattr("comfyui_h3.nodes.host.stock_network.MiniMaxH3Model", lambda: None)
    finding = comparison(open_dit(models / files.DIT))
    assert finding.status == "warning" and "TypeError" in finding.text


def test_the_node_reports_a_planted_fault_among_the_problems_and_names_no_path(comfyui, monkeypatch):
    from comfyui_h3.nodes.host.catalogue import DEMO

    (comfyui / "models").mkdir(exist_ok=True)
    healthy = call("doctor.Doctor", diffusion_model=DEMO)
    assert "network agrees" in healthy[0] and "differs" not in healthy[0]
    assert str(comfyui) not in healthy[0] and "h3_tokenizer" not in healthy[0]
    monkeypatch.setattr(*FAULTS["no rotation"])
    notes = call("doctor.Doctor", diffusion_model=DEMO).ui["notes"]
    assert any(line.startswith("Problem: H3 Pack's network differs") for line in notes)
    assert left_in_english([*healthy.ui["notes"], *notes]) == []


def test_a_missing_file_is_refused_with_its_folder_and_link_or_its_subfolder(comfyui):
    from comfyui_h3.h3.weights.downloads import USUAL_PARTS
    from comfyui_h3.h3.weights.kinds import Kind
    from comfyui_h3.nodes.host.catalogue import DEMO, where_to_get
    from comfyui_h3.nodes.loader import Loader

    file = USUAL_PARTS[Kind.VIDEO_VAE]
    assert Loader.validate_inputs(DEMO, None, "from the model's folder", "none") is True
    other, known = Loader.validate_inputs(DEMO, "../other.safetensors", file.name, "none").splitlines()
    assert "Pick one from the list" in other and "models/vae" in known and known.endswith(file.url)
    assert f"the list has h3\\{file.name}" in where_to_get(file.name, Kind.VIDEO_VAE, [f"h3\\{file.name}"])
