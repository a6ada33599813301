"""Each published few-step LoRA with no other setting: against diffusers' Pika pipeline, or a plain loop."""

import shutil
from functools import partial
from itertools import pairwise

import pytest
import torch
from safetensors.torch import save_file

from comfyui_h3 import H3Error, H3Pipeline
from comfyui_h3.h3.diffusion import sampling
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.schedule import SamplerSettings, Sigmas
from comfyui_h3.h3.pipeline.deliver.latent_file import load_film
from comfyui_h3.h3.pipeline.sample.fast_paths import recipe_of
from comfyui_h3.h3.weights.lora.stack import Base, LoraChoice, open_stack
from comfyui_h3.h3.weights.opening import open_dit
from comfyui_h3.harness.films import random_latents
from comfyui_h3.harness.pictures import picture
from support import networks, ranks
from support.command import h3, refusal
from support.compare import assert_matches, distance, told
from support.forking import KILLED
from support.loras import lora_tensors, noise, random_lora, write_lora, write_unscaled
from support.reference import pipeline
from support.renders import saved_latents
from support.samplers import run_sampler

TOLERANCE = 1e-4
PROMPT, SEED, FRAMES = "A kite.", 7, 22
OPEN_2K = "open_h3_regenerate_2k_lora"


@pytest.fixture(scope="module")
def lora(tiny):
    return random_lora(networks.dit(tiny), "blocks.")


@pytest.fixture(scope="module")
def pika(lora, tmp_path_factory):
    matrices = {name: pairs for name, pairs in lora.items() if "adaln" not in name}
    return write_unscaled(tmp_path_factory.mktemp("pika") / "fl2va" / "adapter.safetensors", matrices)


@pytest.fixture
def command(tiny, tmp_path):
    def arguments(*flags):
        size = "--width=64", "--height=32", f"--frames={FRAMES}", "--allow-untrained-length"
        outputs = f"--output={tmp_path / 'a.png'}", f"--save-latents={tmp_path / 'latents'}"
        return ["generate", f"--model={tiny}", f"--prompt={PROMPT}", f"--seed={SEED}", *size, *outputs, *flags]

    return arguments


@pytest.fixture
def render(command, tmp_path):
    def run(*flags):
        h3(*command("--no-resume", *flags))
        return saved_latents(tmp_path / "latents")

    return run


@pytest.fixture(scope="module")
def pikas_pipeline(tiny, pika):
    from diffusers import MiniMaxH3Scheduler, MiniMaxH3Transformer3DModel, PikaH3FlexBlocks

    loaded, base = PikaH3FlexBlocks().init_pipeline(), pipeline(tiny)
    schedulers = {
        name: MiniMaxH3Scheduler(shift, stochastic_sampling=True, shift_provided_sigmas=True)
        for name, shift in (("scheduler", 12), ("audio_scheduler", 3))
    }
    shared = {
        name: getattr(base, name) for name in ("text_encoder", "tokenizer", "processor", "vae", "audio_vae")
    }
    transformer = MiniMaxH3Transformer3DModel.from_pretrained(tiny / "transformer", dtype=torch.float32)
    loaded.update_components(transformer=transformer, **shared, **schedulers)
    loaded.load_lora_weights(str(pika.parent.parent), weight_name="fl2va/adapter.safetensors")
    loaded.set_progress_bar_config(disable=True)
    return loaded


@pytest.mark.slow
@pytest.mark.parametrize("given", [[], ["image", "last_image"]], ids=["text", "keyframes"])
def test_pikas_adapter_gives_the_latents_of_its_pipeline(
    pika, pikas_pipeline, render, tmp_path, monkeypatch, given
):
    monkeypatch.setattr(type(pikas_pipeline), "min_duration", 0)  # a check only, which would cost time
    keyframes, flags = {name: picture(128, 64, seed) for seed, name in enumerate(given)}, []
    for name, flag in zip(given, ("--first-frame", "--last-frame"), strict=False):
        keyframes[name].save(tmp_path / f"{name}.png")
        flags += [flag, tmp_path / f"{name}.png"]
    size = {"width": 64, "height": 32, "num_frames": FRAMES}
    generator = torch.Generator("cpu").manual_seed(SEED)
    result = pikas_pipeline(
        prompt=PROMPT, **size, **keyframes, generator=generator, output=["latents", "audio_latents"]
    )
    expected = result["latents"], result["audio_latents"].transpose(0, 1)[None]

    renamed = shutil.copy(pika, tmp_path / "pika_h3_flex_fl2va_v1_bf16.safetensors")
    ours = render(f"--lora={pika}", *flags)
    assert distance(render(f"--lora={renamed}", *flags), ours) == 0
    for control in ["--solver=euler"], ["--sigmas=1,0.8,0.6,0.4,0.2,0.1"], ["--shifts", "6", "2"]:
        assert_matches(ours, expected, TOLERANCE, render(f"--lora={pika}", *flags, *control))
    if given:
        monkeypatch.setattr(sampling, "_rounded", lambda condition: condition)
        assert distance(render(f"--lora={pika}", *flags), expected) > TOLERANCE


@pytest.mark.slow
@pytest.mark.forks
def test_a_killed_render_resumes_to_the_same_bits_and_two_ranks_agree(pika, command, render, tmp_path):
    whole, other = render(f"--lora={pika}"), render(f"--lora={pika}", "--solver=euler")
    words = command(f"--lora={pika}", f"--state-dir={tmp_path / 'state'}")
    (ended,) = ranks.run_ranks([words], partial(ranks.killed, 0, 2 * 3 + 1))
    assert ended.status == KILLED and told(h3(*words)["notes"], "Resuming after step 3 of 6")
    assert_matches(saved_latents(tmp_path / "latents"), whole, 0, other)
    assert ranks.on_ranks([command(f"--lora={pika}", "--no-resume")] * 2)["solver"] == "renoise"
    assert_matches(saved_latents(tmp_path / "latents"), whole, TOLERANCE, other)


def velocity(latents, sigmas):
    """A nonlinear stand-in for the DiT, in which both streams depend on both levels."""
    return Latents(*((2 * stream + sigmas.video + 3 * sigmas.audio).sin() for stream in latents))


def plainly(given, grid, shifts, renoises):
    generator = torch.Generator().manual_seed(SEED)
    _, channels, frames, height, width = given.video.shape

    def sound():
        return torch.randn(2, given.audio.shape[-1], 32, generator=generator).permute(2, 0, 1)[None]

    def picture_by_rows():
        rows = torch.randn(frames, height // 2, width // 2, channels, 2, 2, generator=generator)
        return rows.permute(3, 0, 1, 4, 2, 5).reshape(given.video.shape)

    levels = [[shift * q / (1 + (shift - 1) * q) for shift in shifts] for q in grid]
    first = torch.randn(given.video.shape, generator=generator), sound()
    x = [(1 - sigma) * clean + sigma * pure for clean, pure, sigma in zip(given, first, levels[0], strict=True)]
    for now, then in pairwise(levels):
        v, fresh = velocity(x, Sigmas(*now)), (picture_by_rows(), sound())
        for stream in 0, 1:
            if renoises:
                x[stream] = (1 - then[stream]) * (x[stream] + now[stream] * v[stream]) + then[stream] * fresh[
                    stream
                ]
            else:
                x[stream] = x[stream] + (now[stream] - then[stream]) * v[stream]
    return x


def even(steps):
    return [1 - step / steps for step in range(steps + 1)]


def unshifted(sigmas, shift):
    return [sigma / (shift - (shift - 1) * sigma) for sigma in sigmas]


HYPERFLOW = [1, 0.931506, 0.839236, 0.703462, 0.5, 0.296538, 0.160764, 0.068494, 0]
TAOMATE = torch.linspace(1, 0, 50)[[0, 16, 33, 49]].tolist()
FASTH3 = {"format": "fastvideo-lora-v2", "finetuned_model": "FastVideo/FastVideo-FastH3-Dense-4-step-v1"}
DMAD = {"converted_layout": "comfyui_minimax_h3", "source": "dmad_minimax_h3_4step_full_critic.safetensors"}


@pytest.fixture(scope="module")
def opened(tiny, lora, tmp_path_factory):
    part, folder = open_dit(tiny / "transformer"), tmp_path_factory.mktemp("named")
    base, tensors = (
        Base.of(part.build(torch.float32)),
        lora_tensors({"blocks.0.mlp.fc2": lora["blocks.0.mlp.fc2"]}),
    )

    def opened(*names, metadata=None, more=None):
        paths = [folder / f"{name}.safetensors" for name in names]
        for path in paths:
            path.parent.mkdir(exist_ok=True)
            save_file(tensors | (more or {}), path, metadata)
        stack = open_stack(list(map(LoraChoice, paths)), base)
        return recipe_of(part, stack), list(stack.notes())

    return opened


@pytest.mark.parametrize(
    ("name", "metadata", "steps", "grid", "shifts", "renoises"),
    [
        ("pika_h3_flex_ref2va_6step_v1_bf16", None, None, [1, 0.75, 0.5, 0.25, 0.1, 0.04, 0], (12, 3), True),
        ("pika_h3_flex_turbo_4step_fl2va", None, None, even(4), (6, 3), False),
        ("pika_h3_flex_turbo_8step_hd_ref2va", None, None, even(8), (12, 3), False),
        ("minimax_h3_DMAD_4step_full_lora_avg_rank_39_bf16", None, None, even(4), (12, 2), True),
        ("minimax_h3_DMAD_8step_full_lora_avg_rank_58_bf16", None, None, even(8), (12, 2), True),
        ("dmad_minimax_h3_4step_lora_critic", None, 12, even(12), (12, 2), True),
        ("mine", DMAD, None, even(4), (12, 2), True),
        ("minimax_h3_hyperflow_8step_v1.0_comfyui_pruned_bf16", None, None, HYPERFLOW, (12, 3), False),
        ("mine", {"hyperflow_sigmas": "[1.0, 0.6, 0.2, 0.0]"}, None, [1, 0.6, 0.2, 0], (12, 3), False),
        ("mine", {"base_schedule": "1.0,0.7,0.4,0.15,0.0"}, None, [1, 0.7, 0.4, 0.15, 0], (12, 3), False),
        ("minimax_h3_t2va_flashgen_4step_v1.0_768p", None, None, [1, 0.7, 0.4, 0.15, 0], (12, 3), False),
        ("minimax_h3_taomate_3step_lora_avg_rank_19_bf16", None, None, TAOMATE, (12, 3), False),
        ("TaoMate-H3/adapter_model", None, None, TAOMATE, (12, 3), False),
        ("minimax_h3_pdmd_4step_lora_avg_rank_57_bf16", None, None, even(4), (12, 3), False),
        ("pdmd_2NFE_lora/lora_model_0", None, None, even(2), (12, 3), False),
        ("minimax_h3_lightx2v_fl2v_turbo_4step_alpha16_v0.1", None, None, even(4), (12, 3), False),
        ("minimax_h3_lightx2v_fl2v_turbo_8step_alpha8_v1.1_768p_bf16", None, None, even(8), (6, 3), False),
        ("dense-datafree/adapter_model", FASTH3, None, even(4), (12, 3), False),
        ("fasth3_8step_v2_lora", None, None, even(8), (10, 3), False),
        (OPEN_2K, None, None, unshifted([0.909375, 6 / 7, 2 / 3, 0], 6), (6, 3), False),
        (OPEN_2K, None, 2, unshifted([0.7, 0.494118, 0], 6), (6, 3), False),
    ],
)
def test_each_recipe_is_its_authors_loop(opened, name, metadata, steps, grid, shifts, renoises):
    def sampled(**options):
        settings = SamplerSettings.of({"seed": SEED, "steps": steps} | options, recipe)
        return run_sampler(settings, given, [], lambda *_: velocity)

    (recipe, notes), given = opened(name, metadata=metadata), random_latents(frames=22)
    control = sampled(solver="euler" if renoises else "renoise")
    assert_matches(sampled(), plainly(given, grid, shifts, renoises), TOLERANCE, control)
    assert told(notes, f"is {recipe.name}, made for") and not told(notes, "looks like")
    assert recipe.is_few_step and recipe.is_finishing == (name == OPEN_2K)


@pytest.mark.parametrize(
    ("name", "metadata", "is_noted"),
    [
        ("joyfox_fl2va_4step", None, True),
        ("Tutu-20to8-NFE", None, True),
        ("pika_h3_flex_turbo_next", None, True),
        ("lora_model_0", {"fuse": "W_base += lora_scale * (lora_B @ lora_A)"}, True),
        ("ink_style_1500steps", None, False),
        ("ink_v2_step600", {"hyperflow_sigmas": "none", "base_schedule": "0.5,1"}, False),
        ("pika_h3_flex/ink_style", None, False),
    ],
)
def test_an_unknown_lora_sets_nothing_and_is_noted_if_it_looks_few_step(opened, name, metadata, is_noted):
    recipe, notes = opened(name, metadata=metadata)
    assert not recipe.is_few_step and told(notes, "looks like", "sets no sampling") == is_noted


def test_what_cannot_run_right_is_refused_or_said(opened):
    second = {
        f"transformer.endpoint_time_embedder.linear_1.lora_{side}.weight": noise(side, 4, 4) for side in "AB"
    }
    with pytest.raises(H3Error, match=r"second time embedder.*Use a conversion"):
        opened("minimax_h3_hyperflow_8step_v1.0", more=second)
    assert told(opened("hyperflow_8step_v1.0_comfyui")[1], "differ from the authors'")
    for names in (OPEN_2K, "pdmd_4step"), ("pika_h3_flex", "ink", OPEN_2K):
        with pytest.raises(H3Error, match="includes a turbo LoRA, so it cannot be stacked"):
            opened(*names)
    assert opened(OPEN_2K, "ink")[0].is_finishing


def test_a_grid_that_starts_below_one_needs_a_clip(command, render, lora, tiny, tmp_path):
    finishing = write_lora(tmp_path / f"{OPEN_2K}.safetensors", lora)
    assert "only finishes a clip" in refusal(*command(f"--lora={finishing}"))
    assert "first level in sigmas, of 0.5" in refusal(*command("--sigmas=0.5,0.25"))
    render("--steps=1")
    again = tmp_path / "latents", f"--model={tiny}", "--no-resume", "-o", tmp_path / "b.mkv"
    result = h3("redo", *again, "--clip=1", "--allow-untrained-length", "--sigmas=0.5,0.25")
    assert (result["denoise"], result["steps"], result["sigmas"]) == (0.5, 2, [0.5, 0.25, 0])


def test_flags_keywords_and_columns_give_one_clip_and_one_record(render, tiny, tmp_path):
    expected = render("--sigmas=1,0.3", "--shifts", "5", "2", "--solver=renoise")
    record = load_film(tmp_path / "latents").settings
    assert [record[name] for name in ("sigmas", "shifts", "solver", "steps")] == [
        [1, 0.3, 0],
        [5, 2],
        "renoise",
        2,
    ]
    pipe = H3Pipeline.from_pretrained(tiny, resume=False)
    size = {"width": 64, "height": 32, "num_frames": FRAMES, "allow_untrained_length": True, "seed": SEED}
    clip = pipe.generate(PROMPT, sigmas=[1, 0.3, 0], shifts=(5, 2), solver="renoise", **size)
    clip.save_latents(tmp_path / "python.h3latent")
    rows = f'prompt,sigmas,shifts,solver\n{PROMPT},"1,0.3,0",5 2,renoise\n{PROMPT},1 0.3,,renoise\n'
    (tmp_path / "a.csv").write_text(rows)
    pipe.batch(
        tmp_path / "a.csv", tmp_path / "out", format="png", save_latents=tmp_path / "kept", steps=9, **size
    )
    listed, unshifted = (saved_latents(tmp_path / "kept" / f"a_00{row}.h3latent") for row in (1, 2))
    for latents in saved_latents(tmp_path / "python.h3latent"), listed:
        assert_matches(latents, expected, 0, control=unshifted)
