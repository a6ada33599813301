"""What the demo model has learned, and what it learns from fine-tuning, judged from MP4 files alone.

python -m benchmarks.demo_model [prompts] [conditions] [finetuning] [--clips N]
"""

import argparse
import json
import tempfile
from pathlib import Path

from comfyui_h3.h3.weights.demo import DEMO_MODEL
from comfyui_h3.harness import demo_checks as checks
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


def main() -> None:
    parts = {part.__name__: part for part in (prompts, conditions, finetuning)}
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
