"""Each command's checks. They need no torch, so a mistake is reported before its slow import."""

import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..errors import H3Error
from ..files import check_writable
from ..geometry import DEFAULT_FRAMES, STILL_FRAMES, frames_for_seconds
from ..media.mp4 import check_crf
from ..media.pictures import read_picture
from ..prompts import check_prompt, read_prompt
from ..schedule import check_seed, check_steps
from ..shot import Shot, plan_shot
from .console import Console

Result = dict[str, Any]


def tiny(options: Namespace) -> Result:
    from ..checkpoints.tiny import write_tiny

    write_tiny(options.folder, options.seed)
    Console().note(f"Wrote a tiny random checkpoint to {options.folder}.")
    return {"output": str(options.folder)}


def demo(options: Namespace) -> Result:
    _check_outputs(options.output)
    from ..checkpoints.tiny import write_tiny
    from .arguments import build_parser

    Console().note("The demo's weights are random, so its picture and sound are noise.")
    with tempfile.TemporaryDirectory() as folder:
        write_tiny(Path(folder))
        request = ["--prompt=A kite over a windy beach.", "--width=320", "--height=192", "--steps=4"]
        return generate(
            build_parser().parse_args(["generate", f"--model={folder}", f"--output={options.output}", *request])
        )


def generate(options: Namespace) -> Result:
    prompt = options.prompt if options.prompt_file is None else read_prompt(options.prompt_file)
    check_prompt(prompt)
    check_steps(options.steps)
    check_seed(options.seed)
    check_crf(options.crf)
    shot = _shot(options)
    inputs = options.first_frame, options.last_frame, options.prompt_file
    _check_outputs(options.output, options.save_latents, inputs)
    from . import jobs

    with Console() as console:
        return jobs.generate(options, prompt, shot, console)


def decode(options: Namespace) -> Result:
    check_crf(options.crf)
    _check_outputs(options.output, inputs=(options.latents,))
    from . import jobs

    with Console() as console:
        return jobs.decode(options, console)


def _shot(options: Namespace) -> Shot:
    if options.seconds is not None:
        frames = frames_for_seconds(options.seconds)
    elif options.frames is not None:
        frames = options.frames
    else:
        frames = STILL_FRAMES if options.output.suffix.lower() == ".png" else DEFAULT_FRAMES
    return plan_shot(
        width=options.width,
        height=options.height,
        frames=frames,
        aspect_ratio=options.aspect_ratio,
        megapixels=options.megapixels,
        allow_untrained_length=options.allow_untrained_length,
        first_frame=options.first_frame and read_picture(options.first_frame, "The first frame"),
        last_frame=options.last_frame and read_picture(options.last_frame, "The last frame"),
    )


def _check_outputs(output: Path, latents: Path | None = None, inputs: tuple[Path | None, ...] = ()) -> None:
    if output.suffix.lower() not in (".mp4", ".png"):
        raise H3Error(f"The output {output} must end in .mp4, or in .png for a still.")
    taken = {path.resolve() for path in inputs if path is not None}
    for path in filter(None, (output, latents)):
        check_writable(path)
        if path.resolve() in taken:
            raise H3Error(f"Writing {path} would overwrite another file of this command. Choose another name.")
        taken.add(path.resolve())
