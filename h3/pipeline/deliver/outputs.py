"""Checks where and how a clip is to be saved, before a render and without importing torch."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ...base.arguments import number, whole
from ...base.errors import H3Error
from ...base.files import check_writable
from ...media.formats import DEFAULT_CRF, FORMATS, NUMBERED, FileFormat, check_crf
from ...media.writer import existing_frames, frame_path, is_numbered

SUFFIXES = tuple(dict.fromkeys(format.suffix for format in FORMATS))


@dataclass(frozen=True)
class Delivery:
    """The options for saving a clip, which are the keywords of `Clip.save`."""

    crf: int = DEFAULT_CRF
    codec: str | None = None
    trim_to: float | None = None
    match_color: bool = False

    def __post_init__(self) -> None:
        check_crf(whole("crf", self.crf))
        if self.trim_to is not None and not 0 < number("trim_to", self.trim_to) < math.inf:
            raise H3Error(
                f"Cannot trim to {self.trim_to} s. Give a length above 0, or none for the whole film."
            )

    def format_of(self, output: Path) -> FileFormat:
        held = {format.name: format for format in FORMATS if format.suffix == output.suffix.lower()}
        if not held:
            raise H3Error(f"The output {output} must end in {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}.")
        name = next(iter(held)) if self.codec is None else str(self.codec).lower()
        if name not in held:
            elsewhere = "".join(f", or name a {other.suffix}" for other in FORMATS if other.name == name)
            raise H3Error(f"The codec {self.codec!r} is not for {output}. Use {' or '.join(held)}{elsewhere}.")
        return held[name]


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
