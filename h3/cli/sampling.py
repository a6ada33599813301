"""The flags for the denoising: its steps and noise, its speed and memory, and resuming it."""

from argparse import ArgumentParser

from ..base.files import user_path
from ..diffusion.schedule import DEFAULT_SPACING, DEFAULT_STEPS, SPACINGS
from ..diffusion.solvers import DEFAULT_SOLVER, SOLVERS
from ..pipeline.speed import ATTENTION_CHOICES, AUTO, EXACT, LORA_MODES


def add_sampling_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--steps",
        type=int,
        metavar="N",
        help=f"model forwards; default: a turbo LoRA's or FastH3's own, else {DEFAULT_STEPS}",
    )
    add("--seed", type=int, default=0, metavar="N", help="default %(default)s")
    add("--solver", choices=list(SOLVERS), default=DEFAULT_SOLVER, help="default %(default)s, the reference's")
    add(
        "--spacing",
        choices=list(SPACINGS),
        default=DEFAULT_SPACING,
        help="where the steps fall; cosine suits adams",
    )
    add(
        "--attention",
        choices=ATTENTION_CHOICES,
        default=EXACT,
        help="int8 is faster and sparse the fastest, and both are approximate; FastH3 runs its own sparse "
        "attention unless this is dense or int8; default %(default)s",
    )
    add(
        "--lora-mode",
        choices=LORA_MODES,
        default=AUTO,
        help="merged into int8 weights is faster; the default, auto, merges unless the attention is exact",
    )
    add(
        "--weight-ram",
        type=float,
        metavar="GB",
        help="the most RAM for the weights that the device has no room for; default: all that fit",
    )
    add(
        "--low-memory",
        action="store_true",
        help="slower, in the least memory; on by itself when memory runs out",
    )
    state = parser.add_mutually_exclusive_group().add_argument
    state(
        "--state-dir",
        type=user_path,
        metavar="DIR",
        help="where steps and prompts are kept; default: your cache folder",
    )
    state("--no-resume", action="store_true", help="keep nothing on disk, and use nothing that was kept")
