"""The example workflows, and how to run one without the real weights."""

import copy
import json
from pathlib import Path

from .graphs import FROM_FOLDER, TINY

EXAMPLES = Path(__file__).resolve().parents[2] / "example_workflows"
NAMES = sorted(path.stem for path in (EXAMPLES / "api").glob("*.json"))
TINY_REF2VA = "tiny Ref2VA test model (random weights: makes noise)"
STILL_FRAMES = 5


def api_form(name):
    return json.loads((EXAMPLES / "api" / f"{name}.json").read_text(encoding="utf-8"))


def canvas_form(name):
    return json.loads((EXAMPLES / f"{name}.json").read_text(encoding="utf-8"))


def on_tiny_model(prompt):
    """The same graph on the tiny checkpoint, with a small canvas, a short clip and two steps."""
    prompt = copy.deepcopy(prompt)
    for node in prompt.values():
        kind, inputs = node["class_type"], node["inputs"]
        if kind == "H3PackLoader":
            inputs["diffusion_model"] = TINY_REF2VA if "ref2va" in inputs["diffusion_model"] else TINY
            inputs |= dict.fromkeys(("text_encoder", "video_vae", "audio_vae"), FROM_FOLDER)
        if kind == "H3PackShot":
            inputs |= {"width": 96, "height": 64}
            if inputs["num_frames"] != STILL_FRAMES:
                inputs |= {"num_frames": 22, "allow_untrained_length": True}
        if kind.startswith("H3Pack") and "steps" in inputs:
            inputs["steps"] = 2
    return prompt
