"""The doctor's check of the model files: those that are usable, those that are not, and those to download."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...base.reporting import H3Error
from ...weights import downloads
from ...weights.detection import COMFY_FOLDERS, is_h3_image, kind_of, may_be
from ...weights.folders import CheckpointFolder, is_named_like_h3
from ...weights.kinds import PARTS, WEIGHT_SUFFIXES, Kind, files_below
from ...weights.lora.files import open_lora
from ...weights.lora.turbo import known_turbo
from ...weights.opening import open_audio_vae, open_dit, open_qwen, open_video_vae
from ...weights.partition import Partition
from ...weights.parts import DiTPart
from ...weights.qwen import HOST_TOKENIZER, OWN_TOKENIZER, find_processor
from ...weights.stored import Weights
from ...weights.upscaler import open_upscaler, upscalers_in
from .privacy import file_name, impersonal
from .report import Finding, Status, Wanted, size_text

_OPENERS: dict[Kind, Callable[[Path], Any]] = {
    Kind.DIT: open_dit,
    Kind.TEXT_ENCODER: lambda path: open_qwen(path)[0],
    Kind.VIDEO_VAE: open_video_vae,
    Kind.AUDIO_VAE: open_audio_vae,
    Kind.LORA: open_lora,
    Kind.UPSCALER: open_upscaler,
}


@dataclass(frozen=True)
class Library:
    """The places where a user keeps model files. All paths are absolute."""

    models: Path | None = None  # ComfyUI's, which downloads go to
    folders: Callable[[Sequence[str]], Sequence[Path]] = lambda names: []  # ComfyUI's model folders, by name
    checkpoints: Sequence[Path] = ()
    comfyui: Path | None = None  # which can lend its tokenizer
    tokenizer: Path | None = None  # one that the user named

    def files(self, *folders: str) -> list[Path]:
        return list(files_below(self.folders(folders), WEIGHT_SUFFIXES).values())


@dataclass
class Stock:
    """What a library holds and lacks."""

    findings: list[Finding] = field(default_factory=list)
    downloads: list[Wanted] = field(default_factory=list)
    dits: list[DiTPart] = field(default_factory=list)  # the usable ones, with the likeliest to be used first


def take_stock(library: Library) -> Stock:
    """Opens a library's H3 files from their headers, as the loader would, and lists those that it lacks."""
    usable: dict[Kind, list[Any]] = {kind: [] for kind in _OPENERS}
    refused: dict[Path, tuple[Kind, str]] = {}
    stock = Stock()
    for kind, open_file in _OPENERS.items():
        for path in _candidates(library, kind):
            try:
                usable[kind].append(open_file(path))
                stock.findings.append(Finding("files", "ok", f"{file_name(path)} is usable."))
            except H3Error as error:
                refused.setdefault(path, (kind, str(error)))  # a damaged VAE may be of either kind
    for path, (kind, reason) in refused.items():
        status: Status = "problem" if kind in PARTS and not usable[kind] else "warning"
        remedy = "If its download stopped early, the same command goes on with it. Otherwise remove the file."
        stock.findings.append(Finding("files", status, impersonal(reason, [path]), remedy))
    stock.dits = sorted(usable[Kind.DIT], key=lambda dit: dit.partition.known is Partition.REF2VA)

    missing = [kind for kind in PARTS if not usable[kind]]
    if library.models is None and library.checkpoints:
        stock.findings += map(_incomplete, missing)
    else:
        stock.downloads = [Wanted(downloads.USUAL_PARTS[kind]) for kind in missing]
        if _lacks_tokenizer(library, usable[Kind.TEXT_ENCODER]):
            stock.downloads += map(Wanted, downloads.TOKENIZER)
        stock.downloads += _optional(library, usable)
    if not any(wanted.file in downloads.TOKENIZER for wanted in stock.downloads):
        stock.findings += _check_tokenizers(library, usable[Kind.TEXT_ENCODER])
    if library.models is not None:
        _look_elsewhere(stock, library, library.models)
        stock.findings += _check_downloads(stock.downloads, library.models)
    return stock


def _candidates(library: Library, kind: Kind) -> Iterator[Path]:
    """Yields the files and folders that are of this kind, or that the user may take for it. Not H3-Image's."""
    if kind is Kind.UPSCALER:
        yield from upscalers_in(library.folders(COMFY_FOLDERS[kind])).values()
        return
    paths = library.files(*COMFY_FOLDERS[kind])
    if kind is Kind.LORA:
        yield from filter(known_turbo, paths)
        return
    paths = [path for path in paths if _may_pass_for(path, kind)]
    for root in library.checkpoints:
        with suppress(H3Error):  # it lacks this part
            paths += CheckpointFolder(root).candidates(kind)
    yield from (path for path in paths if not is_h3_image(path))


def _may_pass_for(path: Path, kind: Kind) -> bool:
    if path.name == downloads.USUAL_PARTS[kind].name:
        return True
    if is_named_like_h3(path.name) and kind_of(path) is None:
        return "-of-" not in path.name  # a later shard belongs to the first
    return may_be(path, kind) and kind_of(path) is kind


def _incomplete(kind: Kind) -> Finding:
    remedy = "Download that part too, or check ComfyUI's models folder in its place."
    return Finding("files", "problem", f"The checkpoint has no usable {kind}.", remedy)


def _lacks_tokenizer(library: Library, encoders: Sequence[Weights]) -> bool:
    """Says whether single files of the text encoder will find no tokenizer, as outside ComfyUI."""
    if library.models is None or library.tokenizer is not None:
        return False
    if any(encoder.path.is_dir() for encoder in encoders):
        return False
    homes = [encoder.path.parent for encoder in encoders] or [library.models / "text_encoders"]
    hosts = [library.comfyui, *homes[0].parents]
    places = [home / OWN_TOKENIZER for home in homes] + [host / HOST_TOKENIZER for host in hosts if host]
    return not any(_holds_tokenizer(place) for place in places)


def _holds_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() or all(
        (folder / file.name).exists() for file in downloads.TOKENIZER
    )


def _check_tokenizers(library: Library, encoders: Sequence[Weights]) -> Iterator[Finding]:
    for encoder in encoders[:1]:
        try:
            find_processor(encoder, library.tokenizer, library.comfyui)
        except H3Error as error:
            remedy = "The tokenizer is in the folder of that name in MiniMaxAI/MiniMax-H3."
            yield Finding("files", "problem", impersonal(str(error), [encoder.path]), remedy)


def _optional(library: Library, usable: dict[Kind, list[Any]]) -> Iterator[Wanted]:
    if not usable[Kind.LORA]:
        yield Wanted(downloads.TURBO_LORA, "This LoRA makes a clip in 8 steps, in place of 20.")
    if not usable[Kind.UPSCALER]:
        yield Wanted(downloads.UPSCALER, "With this upscaler, most steps can run at half the sides.")
    if not any(path.name.startswith("taeh3") for path in library.files(downloads.PREVIEW_DECODER.folder)):
        yield Wanted(downloads.PREVIEW_DECODER, "This small decoder gives sharper previews.")
    partitions = {dit.partition.known for dit in usable[Kind.DIT]}
    if partitions == {Partition.REF2VA}:
        yield Wanted(downloads.USUAL_PARTS[Kind.DIT], "A shot without references needs this model.")
    if Partition.REF2VA not in partitions:
        yield Wanted(downloads.REFERENCE_DIT, "A shot with references needs this model.")


def _look_elsewhere(stock: Stock, library: Library, models: Path) -> None:
    """Turns the download of a file that is already in another of the model folders into advice to move it."""
    if not stock.downloads:
        return
    present = {path.name for path in files_below([models], WEIGHT_SUFFIXES).values()}
    for wanted in list(stock.downloads):
        file = wanted.file
        if file.name in present and not any(path.name == file.name for path in library.files(file.folder)):
            stock.downloads.remove(wanted)
            status: Status = "problem" if wanted.is_needed else "warning"
            text, remedy = f"{file.name} is in the wrong folder.", f"Move it to models/{file.folder}."
            stock.findings.append(Finding("files", status, text, remedy))


def _check_downloads(wanted: Sequence[Wanted], models: Path) -> Iterator[Finding]:
    needed = [each.file for each in wanted if each.is_needed]
    if not needed:
        return
    text = f"Files that H3 needs are missing: {len(needed)}."
    yield Finding("files", "problem", text, "Download them with the commands below.")
    begun = sum((models / file.target).stat().st_size for file in needed if (models / file.target).exists())
    size, free = sum(file.size or 0 for file in needed) - begun, shutil.disk_usage(models).free
    if size > free:
        text = (
            f"The downloads take {size_text(size)}, and the models folder's drive has {size_text(free)} free."
        )
        remedy = "Make room, or name a folder on another drive in ComfyUI's extra_model_paths.yaml."
        yield Finding("disk", "problem", text, remedy)
