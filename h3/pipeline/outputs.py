"""The kinds of file that a clip can be saved as. Checked before a render, without importing torch."""

from collections.abc import Iterable
from pathlib import Path

from ..base.errors import H3Error
from ..base.files import check_writable
from ..media.mp4 import write_mp4

# By suffix. Each takes what `write_mp4` takes, and gets the frames one at a time.
VIDEO_WRITERS = {".mp4": write_mp4}
STILL = ".png"


def is_still(output: Path) -> bool:
    return output.suffix.lower() == STILL


def check_outputs(output: Path, latents: Path | None = None, inputs: Iterable[Path] = ()) -> None:
    if output.suffix.lower() not in (*VIDEO_WRITERS, STILL):
        raise H3Error(
            f"The output {output} must end in {' or '.join(VIDEO_WRITERS)}, or in {STILL} for a still."
        )
    taken = {path.resolve() for path in inputs}
    for path in filter(None, (output, latents)):
        check_writable(path)
        if path.resolve() in taken:
            raise H3Error(f"Writing {path} would overwrite another file of this command. Choose another name.")
        taken.add(path.resolve())
