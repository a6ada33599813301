"""Few-step recipes in real ComfyUI: through H3 LoRA or the stock loader, on our MODEL and the stock one."""

from types import SimpleNamespace

import pytest

from comfyui_h3.h3.base.reporting import H3Error
from support.compare import assert_matches, distance, told
from support.loras import random_lora, write_lora
from support.networks import dit
from support.patches import stock_model, streams
from support.renders import command_line_latents
from support.stages import call, condition, our_clip_and_vaes, our_model

TOLERANCE = 1e-4
PIKA, DMAD, OPEN_2K = (
    f"{name}.safetensors" for name in ("pika_h3_flex_fl2va_v1_bf16", "dmad_4step", "open_h3_regenerate_2k_lora")
)


@pytest.fixture(scope="module", autouse=True)
def folder(comfyui, models):
    folder = comfyui / "models" / "loras"
    folder.mkdir(parents=True, exist_ok=True)
    for name in PIKA, DMAD, OPEN_2K:
        write_lora(folder / name, random_lora(dit(models), "fc2"))
    return folder


@pytest.fixture(scope="module")
def sampled(comfyui, tiny):
    positive, latent = condition(*our_clip_and_vaes(tiny))

    def sampled(model, **settings):
        output = call("sampler.Sampler", model=model, positive=positive, latent=latent, seed=7, **settings)
        return streams(output[0]), output.ui["notes"]

    return sampled


def with_lora(model, name):
    output = call("lora.Lora", model=model, lora_name=name)
    return output[0], output.ui["notes"]


@pytest.mark.parametrize("load", [our_model, stock_model])
def test_the_canvas_gives_the_command_lines_latents(sampled, models, folder, tmp_path, load):
    expected = command_line_latents(models, tmp_path, prompt="A kite.", steps=6, lora=folder / PIKA)
    model, notes = with_lora(load(models), PIKA)
    assert told(notes, "lcm", "ManualSigmas 1, 0.972973, 0.923077, 0.8, 0.571429, 0.333333, 0")
    stored, notes = sampled(model, solver="euler")  # as an older workflow holds it
    assert_matches(sampled(model)[0], expected, TOLERANCE, control=stored)
    assert told(notes, "Pika H3 Flex was made for renoise")


@pytest.mark.parametrize("load", [our_model, stock_model])
def test_the_inputs_for_sigmas_and_shifts_equal_a_node_that_sets_the_shifts(sampled, models, load):
    from comfy_extras.nodes_minimax_h3 import MiniMaxH3SigmaShift

    model = load(models)
    before = sampled(model, steps=2)[0]
    expected = sampled(MiniMaxH3SigmaShift.execute(model, 5.0, 2.0)[0], steps=2)[0]
    assert_matches(sampled(model, sigmas="1, 0.5, 0", shifts="5 2")[0], expected, 0, control=before)
    assert distance(sampled(model, steps=2)[0], before) == 0


def test_a_lora_from_the_stock_loader_gets_its_recipe_but_keeps_a_nodes_shifts(sampled, models):
    import nodes
    from comfy_extras.nodes_minimax_h3 import MiniMaxH3SigmaShift

    inputs = {"lora_name": DMAD, "strength_model": 1.0}
    prompt = {"1": {"class_type": "LoraLoaderModelOnly", "inputs": inputs}}
    hidden = SimpleNamespace(
        prompt=prompt | {"2": {"class_type": "", "inputs": {"model": ["1", 0]}}}, unique_id="2"
    )
    (stock,) = nodes.LoraLoaderModelOnly().load_lora_model_only(our_model(models), **inputs)
    ours, notes = with_lora(our_model(models), DMAD)
    assert told(notes, "lcm", "4 steps of the simple scheduler")

    (latents, notes), expected = sampled(stock, hidden=hidden), sampled(ours)[0]
    shifted = sampled(MiniMaxH3SigmaShift.execute(stock, 5.0, 3.0)[0], hidden=hidden)[0]
    assert_matches(latents, expected, TOLERANCE, control=shifted)
    assert told(notes, "from Load LoRA, is DMAD, made for 4 renoise steps with shifts 12 / 2")


def test_the_2k_stage_is_refused_on_an_empty_latent_and_with_another_few_step_lora(sampled, models):
    finishing = with_lora(our_model(models), OPEN_2K)[0]
    with pytest.raises(H3Error, match="only finishes a clip"):
        sampled(finishing)
    for model, name in (finishing, DMAD), (with_lora(our_model(models), PIKA)[0], OPEN_2K):
        with pytest.raises(H3Error, match="cannot be stacked"):
            with_lora(model, name)
