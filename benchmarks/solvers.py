"""Error against forwards for each solver and spacing, on the trained toy model, beside stock `res_multistep`.

The error of a stream is its distance from 200 Euler steps over the length of that result, averaged over clips.
Each model is diffusers' DiT with 0.93 million weights, and makes 32 clips.
The first run trains three models; they and their 200-step results are kept under `build/`.
"""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import torch
from matplotlib.figure import Figure
from safetensors.torch import load_file, save

from comfyui_h3.h3.base.writing import OWN_STATE, whole_file
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.sampling import Predict, denoise
from comfyui_h3.h3.diffusion.schedule import SPACINGS, SamplerSettings
from comfyui_h3.h3.diffusion.solvers import ODE_SOLVERS
from comfyui_h3.harness.peers import has_comfyui, load_comfyui

from . import toy_model

SEEDS = (0, 1, 2)
CLIPS = 32
REFERENCE_STEPS = 200
FORWARDS = (6, 8, 10, 14, 20)
TARGETS = {8: 1.0, 10: 0.7}  # forwards, and their largest fraction of the error of 20 Euler steps
STOCK = "res_multistep"
PLOT = Path(__file__).resolve().parents[1] / "docs" / "images" / "solvers.png"

# For each (solver, spacing), as [seed, forwards, stream].
Errors = dict[tuple[str, str], torch.Tensor]


def ours(predict: Predict, noise: Latents, sampler: SamplerSettings) -> Latents:
    return denoise(predict, noise, sampler.schedule(), solver=ODE_SOLVERS[sampler.solver])


def stock(predict: Predict, noise: Latents, sampler: SamplerSettings) -> Latents:
    """ComfyUI's own function. As there, both streams step on the video's σ, with the sound scaled to suit."""
    from comfy.k_diffusion.sampling import sample_res_multistep

    schedule, scale = sampler.schedule(), sampler.shifts.video / sampler.shifts.audio
    levels = iter(schedule)

    def pack(video: torch.Tensor, audio: torch.Tensor) -> torch.Tensor:
        return torch.cat([video.flatten(1), audio.flatten(1)], dim=1)

    def unpack(packed: torch.Tensor, audio_factor: float) -> Latents:
        video, audio = packed.split([stream[0].numel() for stream in noise], dim=1)
        return Latents(video.reshape_as(noise.video), audio.reshape_as(noise.audio) * audio_factor)

    def denoised(packed: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        sigmas = next(levels)
        latents = unpack(packed, sigmas.audio / sigmas.video)
        streams = zip(latents, predict(latents, sigmas), sigmas, strict=True)
        video, audio = (x + sigma * v for x, v, sigma in streams)
        return pack(video, audio * scale)

    denoised.inner_model = SimpleNamespace(model_patcher=SimpleNamespace(get_model_object=lambda name: None))
    sigmas = torch.tensor([level.video for level in schedule])
    return unpack(sample_res_multistep(denoised, pack(*noise), sigmas, disable=True), 1 / scale)


def problem(seed: int) -> tuple[Predict, Latents, Callable[[Latents], list[float]]]:
    """One trained model, its starting noise, and the error of a result in each stream."""
    prompts = torch.arange(CLIPS) % len(toy_model.DIRECTIONS)
    predict = toy_model.predictor(toy_model.trained(seed), prompts)
    noise = toy_model.noise(CLIPS, torch.Generator().manual_seed(1000 + seed))
    path = toy_model.CACHE / f"euler-{REFERENCE_STEPS}-{CLIPS}-{seed}.safetensors"
    if not path.exists():
        with whole_file(path, OWN_STATE) as file:
            file.write(save(ours(predict, noise, SamplerSettings(REFERENCE_STEPS))._asdict()))
    reference = Latents(**load_file(path))
    print(
        "Seed {}: R² against the ideal clips {:.3f} / {:.3f}".format(seed, *toy_model.fit(reference, prompts))
    )

    def error(result: Latents) -> list[float]:
        pairs = ((x.flatten(1), y.flatten(1)) for x, y in zip(result, reference, strict=True))
        return [((x - y).norm(dim=1) / y.norm(dim=1)).mean().item() for x, y in pairs]

    return predict, noise, error


def measure() -> Errors:
    solvers = list(ODE_SOLVERS)
    if has_comfyui():
        load_comfyui()
        solvers.append(STOCK)
    problems = [problem(seed) for seed in SEEDS]

    def run(solver: str, spacing: str, steps: int, predict: Predict, noise: Latents) -> Latents:
        if solver == STOCK:
            return stock(predict, noise, SamplerSettings(steps, spacing=spacing))
        return ours(predict, noise, SamplerSettings(steps, solver=solver, spacing=spacing))

    return {
        (solver, spacing): torch.tensor(
            [[error(run(solver, spacing, steps, *start)) for steps in FORWARDS] for *start, error in problems]
        )
        for solver in solvers
        for spacing in SPACINGS
    }


def verdicts(errors: Errors) -> list[str]:
    """Each target by its worst seed."""
    best, lines = errors["adams", "cosine"], []
    for steps, fraction in TARGETS.items():
        column = FORWARDS.index(steps)
        bars = {"20 Euler steps": (errors["euler", "model"][:, FORWARDS.index(20)], fraction)}
        if (STOCK, "cosine") in errors:
            bars[f"{STOCK} on the same grid"] = errors[STOCK, "cosine"][:, column], 1.0
        for name, (bar, limit) in bars.items():
            video, audio = (best[:, column] / bar).amax(0).tolist()
            outcome = "met" if max(video, audio) <= limit else "MISSED"
            lines.append(f"{steps} forwards over {name}: {video:.2f} / {audio:.2f}; target {limit}: {outcome}")
    return lines


def table(errors: Errors) -> list[str]:
    lines = [f"| Solver, spacing | {' | '.join(map(str, FORWARDS))} |", "|---" * (len(FORWARDS) + 1) + "|"]
    for method, values in errors.items():
        cells = (f"{video:.3f} / {audio:.3f}" for video, audio in values.mean(0).tolist())
        lines.append(f"| {', '.join(method)} | {' | '.join(cells)} |")
    return lines


def plot(errors: Errors) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    colours = {"euler": "tab:gray", "adams": "tab:blue", STOCK: "tab:orange"}
    for stream, axes in enumerate(figure.subplots(1, 2)):
        for (solver, spacing), values in errors.items():
            seeds, colour = values[..., stream], colours[solver]
            line = "o-" if spacing == "cosine" else "o--"
            axes.plot(FORWARDS, seeds.mean(0), line, color=colour, markersize=3, label=f"{solver}, {spacing}")
            axes.fill_between(FORWARDS, seeds.amin(0), seeds.amax(0), color=colour, alpha=0.12, linewidth=0)
        default = errors["euler", "model"][:, FORWARDS.index(20), stream].mean()
        axes.axhline(default, color="black", linewidth=0.7, linestyle=":", label="20 Euler steps")
        axes.set(title=Latents._fields[stream], xlabel="forwards", xticks=FORWARDS, yscale="log")
    figure.supylabel(f"error against {REFERENCE_STEPS} Euler steps", fontsize="medium")
    figure.suptitle(f"Toy model, not H3: mean and range of {len(SEEDS)} training seeds", fontsize="medium")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    PLOT.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(PLOT, dpi=90)


def main() -> None:
    errors = measure()
    plot(errors)
    print("Video / audio error, by forwards", "", *table(errors), "", *verdicts(errors), sep="\n")


if __name__ == "__main__":
    main()
