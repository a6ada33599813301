"""What the demo model has learned, and what it learns from fine-tuning, judged from its clips alone.

python -m benchmarks.demo_model [prompts] [conditions] [finetuning] [finish] [low_res] [--clips N]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.weights.demo import DEMO_MODEL, LOW_RES_STEPS
from comfyui_h3.harness import demo_checks as checks
from comfyui_h3.harness import demo_large
from comfyui_h3.harness.demo_checks import Following, Studio
from comfyui_h3.harness.demo_judge import agreement
from comfyui_h3.tools.demo_model.scenes import is_held_out


def prompts(model: Path, scratch: Path, count: int) -> None:
    seen, warned = checks.from_prompts(Studio(model, scratch), scenes := checks.spread_scenes(count))
    held_out = [pair for pair in zip(seen, scenes, strict=True) if is_held_out(pair[1])]
    print(f"{count} clips: {Following.of(seen, scenes)}; {warned} with a health warning")
    print(f"Of those, {len(held_out)} held out: {Following.of(*zip(*held_out, strict=True))}")
    print(f"Against shuffled prompts: {Following.shuffled(seen, scenes)}")
    print("Pitch with height {:.3f}, stereo position with place {:.3f}".format(*agreement(seen)))
    print("Under other clips' sound: {:.3f}, {:.3f}".format(*checks.mismatched_sound(seen)))


def conditions(model: Path, scratch: Path, count: int) -> None:
    def summary(values: list[float]) -> str:
        return f"mean {sum(values) / len(values):.1f} px, from {min(values):.1f} to {max(values):.1f}"

    studio, count = Studio(model, scratch), count // 4
    for title, with_keyframe in ("With a first frame", True), ("Without", False):
        print(
            f"{title}, {count} clips start off by: {summary(checks.start_errors(studio, count, with_keyframe))}"
        )
    joins, cuts, goes_on = zip(*checks.join_steps(studio, count), strict=True)
    print(f"{count} extensions step by: {summary(joins)}; {sum(goes_on)} go on as the prompt says")
    print(f"A cut back to the clip's start would step by: {summary(cuts)}")


def finetuning(model: Path, scratch: Path, count: int) -> None:
    lora, scenes = checks.learn_novelty(model, scratch), checks.spread_scenes(count // 2)
    rows = map(json.loads, lora.with_name("metrics.jsonl").read_bytes().splitlines())
    print(
        checks.FINETUNING,
        "held out:",
        [round(row["held_out_loss"], 3) for row in rows if "held_out_loss" in row],
    )
    for title, loras in ("With the LoRA", [lora]), ("Without", []):
        studio = Studio(model, scratch, loras)
        print(
            f"{title}, the new thing is in {checks.novelty_share(studio, count):.0%} of {count} clips",
            flush=True,
        )
        seen, _ = checks.from_prompts(studio, scenes, checks.SHORT)
        print(f"{title}, {len(scenes)} old prompts: {Following.of(seen, scenes)}", flush=True)


def finish(model: Path, scratch: Path, count: int) -> None:
    ways = {
        "By the upscaler": {},
        "Through pixels": {"upscaler": "none"},
        "At denoise 0.15": {"denoise": 0.15},
        "From an empty latent": {"upscaler": demo_large.empty_upscaler(scratch)},
    }
    pipe = H3Pipeline.from_pretrained(model, resume=False)
    drafts = [demo_large.finishes(pipe, *case, list(ways.values())) for case in demo_large.cases(count // 2)]
    for title, clips in zip(ways, zip(*drafts, strict=True), strict=True):
        distances = np.array([each.distances for each in clips])
        edges = np.median([[each.finish.edges, each.draft.edges] for each in clips], axis=(0, 2))
        flaws = np.median([[each.finish.flaws, each.draft.flaws] for each in clips], axis=(0, 2))
        print(
            f"{title}, of {len(clips)} clips: {sum(each.keeps_looks for each in clips)} keep colour and shape, "
            f"{sum(each.keeps_path for each in clips)} the path (mean {distances.mean():.1f} px, at most "
            f"{distances.max():.1f}), and {sum(each.is_sharper for each in clips)} are sharper (edge "
            f"{edges[0]:.1f} px against {edges[1]:.1f}, flaws {flaws[0]:.1%} against {flaws[1]:.1%})"
        )


def low_res(model: Path, scratch: Path, count: int) -> None:
    ways = {
        "Every step at full size": {},
        "Low resolution first": {"low_res_steps": LOW_RES_STEPS},
        "From an empty latent": {
            "low_res_steps": LOW_RES_STEPS,
            "upscaler": demo_large.empty_upscaler(scratch),
        },
    }
    pipe, cases = H3Pipeline.from_pretrained(model, resume=False), list(demo_large.cases(count // 2))
    for title, way in ways.items():
        seen = [demo_large.seen(demo_large.large(pipe, *case, **way)) for case in cases]
        following = Following.of(seen, [scene for _, scene in cases])
        flaws = np.median([each.flaws for each in seen])
        print(f"{title}, {len(seen)} clips: {following}, flaws {flaws:.1%}", flush=True)
    misses = np.mean([demo_large.conditioned(pipe, *case) for case in demo_large.cases(count // 8)], axis=0)
    print("Off a first frame by {:.1f} px and a soundtrack by {:.1f}; a join steps by {:.1f}".format(*misses))


def main() -> None:
    parts = {part.__name__: part for part in (prompts, conditions, finetuning, finish, low_res)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--clips", type=int, default=32)
    parser.add_argument("--model", type=Path, default=DEMO_MODEL)
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](options.model, Path(scratch), options.clips)


if __name__ == "__main__":
    main()
