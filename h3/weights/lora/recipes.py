"""The table of published few-step LoRAs: the sampling that each was distilled for, by the name of its file."""

import re
from dataclasses import replace

from ...diffusion.schedule import Recipe, Shifts
from ...diffusion.solvers import RENOISE
from ..fast_h3 import PREVIEW, V2

_SHIFTS_768P = Shifts(video=6.0)

TURBO = Recipe("a turbo LoRA", 6)  # larryvrh's steps, whose author gives 4 to 8
PIKA = Recipe("Pika H3 Flex", 6, (1.0, 0.75, 0.5, 0.25, 0.1, 0.04, 0.0), solver=RENOISE, rounds_keyframes=True)
DMAD = Recipe("DMAD", 4, shifts=Shifts(audio=2.0), solver=RENOISE)  # trained in continuous time, for any steps
HYPERFLOW = Recipe("HyperFlow", 8, (1.0, 0.931506, 0.839236, 0.703462, 0.5, 0.296538, 0.160764, 0.068494, 0.0))
TAOMATE = Recipe("TaoMate", 3, (1.0, 33 / 49, 16 / 49, 0.0))  # four of the base model's 50 levels
FLASHGEN = Recipe("FlashGen", 4, (1.0, 0.7, 0.4, 0.15, 0.0))
# The picture's σ is 0.909375, 6/7 and 2/3, or else 0.7 and 0.494118.
OPEN_2K = Recipe(
    "the open 2K stage", 3, (97 / 155, 0.5, 0.25, 0.0), _SHIFTS_768P, other_grids=((0.28, 0.14, 0.0),)
)

_STEPS = r"(?<![0-9])(?P<steps>[1-9][0-9]?)_?(step|nfe)"
_LIGHTX2V = rf"(fl2|ref2)va?_(lightx2v_)?turbo_{_STEPS}(_alpha[0-9]+)?_v[0-9]"  # the alpha is Wan2GP's
# The first pattern that a name contains decides. Any number of steps in it replaces the recipe's.
_TABLE = {
    rf"{_LIGHTX2V}.*_768p": replace(TURBO, shifts=_SHIFTS_768P),
    _LIGHTX2V: TURBO,
    rf"minimax_h3_turbo_({_STEPS}|v[0-9]+_step[0-9]+)": TURBO,
    rf"(fl2|ref2)va_acc_{_STEPS}": TURBO,  # alibaba-pai's, with per-step heads
    rf"pika_h3_flex_turbo_{_STEPS}.*fl2va": Recipe("Pika H3 Flex Turbo", shifts=_SHIFTS_768P),
    rf"pika_h3_flex_turbo_{_STEPS}.*ref2va": Recipe("Pika H3 Flex Turbo"),
    r"pika_h3_flex(?!.*turbo)": PIKA,
    rf"(?<![a-z])dmad_.*?{_STEPS}": DMAD,
    rf"(?<![a-z])pdmd_{_STEPS}": Recipe("PDMD"),
    r"hyperflow_8step": HYPERFLOW,
    r"taomate.*3step|taomate_h3(_fl2va)?/": TAOMATE,
    r"4step.*flashgen|flashgen.*4step": FLASHGEN,
    r"fasth3.*(?<![0-9])4_?step": Recipe(PREVIEW.name, PREVIEW.steps, shifts=PREVIEW.shifts),
    r"fasth3.*(?<![0-9])8_?step_v2": Recipe(V2.name, V2.steps, shifts=V2.shifts),
    r"open_(h3_)?regenerate_2k_lora": OPEN_2K,
}
_FEW_STEP_WORDS = re.compile(r"(?<![0-9.])([1-9]|1[0-2])_?(steps?|nfe)(?![a-z0-9])|turbo|distill|dmd")

# Where a whole clip from this file alone is not what its authors run.
CAVEATS = {
    HYPERFLOW.name: "lacks HyperFlow's second time embedder, so its clips differ from the authors'",
    TAOMATE.name: "was made to stream short chunks over the base model's sound, so check the sound",
}


def recipe_named(name: str) -> Recipe | None:
    """Returns the sampling settings of the published few-step LoRA that a name stands for, or None."""
    for pattern, recipe in _TABLE.items():
        if found := re.search(pattern, _plain(name)):
            return replace(recipe, steps=int(found.groupdict().get("steps") or recipe.steps))
    return None


def sounds_few_step(name: str) -> bool:
    return _FEW_STEP_WORDS.search(_plain(name)) is not None


def _plain(name: str) -> str:
    return re.sub(r"[- ]", "_", name.lower())
