"""Checks where and how a clip is to be saved, before a render and without importing torch."""

from collections.abc import Iterable
from pathlib import Path

from ...base.files import check_writable
from ...base.reporting import H3Error
from ...media.formats import NUMBERED
from ...media.writer import existing_frames, frame_path, is_numbered
from ...request.request import SUFFIXES, Delivery


def is_still(output: Path) -> bool:
    return output.suffix.lower() == NUMBERED.suffix and not is_numbered(output)


def check_outputs(
    output: Path, latents: Path | None = None, inputs: Iterable[Path] = (), delivery: Delivery | None = None
) -> None:
    (delivery or Delivery()).format_of(output)
    taken = list(inputs)
    written = [frame_path(output, 1)] if is_numbered(output) else [output]
    check_writable(written[0])
    for older in existing_frames(output).values() if is_numbered(output) else ():
        written.append(older)
        if not older.is_file():
            check_writable(older)
    for path in written:
        _check_not_an_input(path, taken)
    if latents is not None:
        check_latents_output(latents, [*taken, *written])


def check_latents_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    check_writable(path)
    _check_not_an_input(path, inputs)
    if path.suffix.lower() in SUFFIXES and path.exists():
        from ...weights.tensor_files import is_tensor_file

        if not is_tensor_file(path):
            raise H3Error(f"Latents would replace {path} with what no player opens. Name a .h3latent.")


def _check_not_an_input(output: Path, inputs: Iterable[Path]) -> None:
    for path in inputs:
        # `samefile` also sees through another letter case, where the drive ignores that.
        if output.samefile(path) if output.exists() and path.exists() else output.resolve() == path.resolve():
            raise H3Error(
                f"Writing {output} would overwrite another file of this request. Choose another name."
            )
