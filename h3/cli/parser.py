"""The argument parser, with all the commands."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from ..base.reporting import H3Error, Reporter
from ..base.version import VERSION
from ..distributed.launch import Result
from ..request.request import BridgeRequest, EditRequest, ExtendRequest, NewRequest, RedoRequest, RefineRequest
from ..training.launch import run_training
from ..training.request import FinetuneRequest, RewardRequest
from . import describing, doctor, films, prompt, toys
from .flags import LORA_OPTIONS, add_flags
from .render import add_batch_flags, add_render_flags, batch, render

_SAMPLING: dict[str, tuple[Any, str]] = {
    "generate": (NewRequest, "Make a clip with sound, or a still, from a prompt and any media."),
    "extend": (ExtendRequest, "Add a clip to saved latents or any video, and write the whole film."),
    "edit": (EditRequest, "Retake, inpaint, restyle, loop or widen a video or latents, or give it new sound."),
    "bridge": (
        BridgeRequest,
        "Make a clip that leads from one video or film into another, and write all three.",
    ),
    "redo": (RedoRequest, "Sample one clip of a saved film again, and write the whole film."),
    "refine": (RefineRequest, "Finish a draft, a film or any video at a larger size. Its sound stays."),
}
_TRAINING: dict[str, tuple[Any, str]] = {
    "finetune": (FinetuneRequest, "Train a LoRA on your own clips and stills. Run it again to go on."),
    "train": (RewardRequest, "Train a LoRA from rewards, with FlowGRPO. Run it again to go on."),
}
# Each is named and described by its function, which imports torch only after its checks, so help comes at once.
_OTHERS = {
    batch: add_batch_flags,
    prompt.prompt: prompt.add_prompt_flags,
    films.clips: films.add_clips_flags,
    films.decode: films.add_decode_flags,
    describing.check: describing.add_check_flags,
    describing.inspect: describing.add_inspect_flags,
    doctor.doctor: doctor.add_doctor_flags,
    toys.demo: toys.add_demo_flags,
    toys.tiny: toys.add_tiny_flags,
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        cause = getattr(sys.exc_info()[1], "__context__", None)
        if isinstance(cause, H3Error):  # argparse has put its own words in place of those of a flag's type
            raise cause
        raise H3Error(f"{message}. See `{self.prog} --help`.")


def build_parser() -> ArgumentParser:
    # No abbreviations: a flag added later would change what one means.
    parser = _Parser(prog="h3", description="Video and sound from MiniMax H3.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"H3 Pack {VERSION}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        name: str, help: str | None, run: Callable[[Namespace, Reporter], Result]
    ) -> ArgumentParser:
        command = subparsers.add_parser(name, help=help, description=help, allow_abbrev=False)
        command.add_argument("--json", action="store_true", help="print the result as one JSON object")
        command.set_defaults(run=run)
        return command

    for name, (kind, help) in _SAMPLING.items():
        add_render_flags(add_command(name, help, partial(render, kind)), kind)
    for name, (kind, help) in _TRAINING.items():
        add_flags(add_command(name, help, partial(_train, kind)), kind, without=LORA_OPTIONS)
    for run, add_own_flags in _OTHERS.items():
        add_own_flags(add_command(run.__name__, run.__doc__, run))
    return parser


def _train(kind: type[FinetuneRequest | RewardRequest], options: Namespace, reporter: Reporter) -> Result:
    return run_training(reporter, kind.among(vars(options)))
