"""Checks where and how a clip is to be saved, before a render and without importing torch."""

from collections.abc import Iterable
from pathlib import Path

from ...base.reporting import H3Error
from ...base.writing import check_writable
from ...media.formats import NUMBERED, PRORES, STILLS, TIMELINE
from ...media.numbered import existing_frames, frame_path, has_number, is_numbered, older_frames
from ...media.otio import existing_media, older_files, shot_path
from ...request.request import Delivery


def is_still(output: Path) -> bool:
    return output.suffix.lower() in (format.suffix for format in (NUMBERED, *STILLS)) and not is_numbered(
        output
    )


def check_outputs(
    output: Path, latents: Path | None = None, inputs: Iterable[Path] = (), delivery: Delivery | None = None
) -> None:
    """Refuses outputs that cannot be written, or that would replace an input or anything else of the user's."""
    format, taken, written = (delivery or Delivery()).format_of(output), list(inputs), [output]
    if is_numbered(output):
        written = [frame_path(output, 1), *existing_frames(output).values()]
    elif has_number(output):
        raise H3Error(
            f"{output} has a place for a frame's number, but only a .png can be numbered frames. "
            f"End it in .png, or take the number out for one {output.suffix}."
        )
    elif format is TIMELINE:
        written += [shot_path(output, 1), *existing_media(output)]
    _check_no_inputs(written, taken)
    if is_numbered(output):
        older_frames(output)
    elif format is TIMELINE:
        older_files(output)
        check_writable(written[1], PRORES.kind)  # its name is longer
    check_writable(written[0], format.kind)
    if latents is not None:
        check_latents_output(latents, [*taken, *written])


def check_latents_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    _check_no_inputs([path], inputs)
    if path.exists():
        from .latent_file import LATENTS

        check_writable(path, LATENTS)
    elif path.suffix.lower() == ".safetensors" and (path.parent / "config.json").exists():
        raise H3Error(f"{path} would be read as a shard of the model beside it. Choose another folder.")
    else:
        check_writable(path)


def _check_no_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    taken = set(map(_place_of, inputs))
    for output in outputs:
        if _place_of(output) in taken:
            raise H3Error(
                f"Writing {output} would overwrite another file of this request. Choose another name."
            )


def _place_of(path: Path) -> object:
    """Returns a key that is equal for all the paths of one file, even in another letter case."""
    if not path.exists():
        return path.resolve()
    status = path.stat()
    return status.st_dev, status.st_ino
