"""The flags that name the result, and writing it."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import H3Error
from ..files import check_writable, user_path
from ..geometry import FPS, STILL_FRAMES
from ..media.mp4 import DEFAULT_CRF, check_crf
from .console import Console
from .parser import Result

if TYPE_CHECKING:
    from ..checkpoints.parts import AudioVaePart, VideoVaePart
    from ..film import Film
    from ..stages.context import Context


def add_output_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=user_path, required=True, metavar="OUT", help="an .mp4, or a .png for a still")
    add(
        "--crf",
        type=int,
        default=DEFAULT_CRF,
        metavar="N",
        help="H.264 quality, 1 (best) to 51; default %(default)s",
    )


def is_still(output: Path) -> bool:
    return output.suffix.lower() == ".png"


def check_output_flags(options: Namespace, latents: Path | None = None, inputs: Iterable[Path] = ()) -> None:
    check_crf(options.crf)
    check_outputs(options.output, latents, inputs)


def check_outputs(output: Path, latents: Path | None = None, inputs: Iterable[Path] = ()) -> None:
    if output.suffix.lower() not in (".mp4", ".png"):
        raise H3Error(f"The output {output} must end in .mp4, or in .png for a still.")
    taken = {path.resolve() for path in inputs}
    for path in filter(None, (output, latents)):
        check_writable(path)
        if path.resolve() in taken:
            raise H3Error(f"Writing {path} would overwrite another file of this command. Choose another name.")
        taken.add(path.resolve())


def write_output(
    options: Namespace,
    context: "Context",
    film: "Film",
    video_vae: "VideoVaePart",
    audio_vae: "AudioVaePart | None",
    console: Console,
) -> Result:
    """A still needs no `audio_vae`."""
    from ..stages.save import save_still, save_video

    health = None
    if audio_vae is None or is_still(options.output):
        if film.frames > STILL_FRAMES:
            console.note(f"The PNG is the first of {film.frames} frames.")
        save_still(context, film, video_vae, options.output)
    else:
        with context.draining("Decoding"):
            health = save_video(context, film, video_vae, audio_vae, options.output, options.crf)
        for line in health.lines():
            console.say(line)
    console.say(f"Wrote {options.output}.")
    size = {"width": film.canvas.width, "height": film.canvas.height, "frames": film.frames}
    result = {**film.settings, "output": str(options.output), **size, "seconds": film.frames / FPS}
    return result | {"health": health and health.to_json()}
