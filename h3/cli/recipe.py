"""The flags that set the steps and the noise."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace

from ..recipe import Recipe
from ..schedule import DEFAULT_SPACING, DEFAULT_STEPS, SPACINGS
from ..solvers import DEFAULT_SOLVER, SOLVERS


def add_recipe_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--steps",
        type=int,
        metavar="N",
        help=f"model forwards; default: a turbo LoRA's own, else {DEFAULT_STEPS}",
    )
    add("--seed", type=int, default=0, metavar="N", help="default %(default)s")
    add("--solver", choices=list(SOLVERS), default=DEFAULT_SOLVER, help="default %(default)s, the reference's")
    add(
        "--spacing",
        choices=list(SPACINGS),
        default=DEFAULT_SPACING,
        help="where the steps fall; cosine suits adams",
    )


def read_recipe(options: Namespace, usual: Recipe) -> Recipe:
    """`usual` has the shifts, and the steps to take if the flags name none."""
    steps = usual.steps if options.steps is None else options.steps
    return replace(usual, steps=steps, seed=options.seed, solver=options.solver, spacing=options.spacing)
