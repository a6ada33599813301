"""Finding H3's networks in a folder: a checkpoint in either official layout, or ComfyUI's `models`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import yaml

from ..base.reporting import H3Error
from .configs import light_variant
from .detection import (
    COMFY_FOLDERS,
    IMAGE_FOLDERS,
    PART_FOLDERS,
    check_family,
    identify,
    is_comfy_models,
    is_h3_image,
    kind_in,
    kind_of,
    may_be,
    sol_prefix,
    weights_folder,
)
from .embeddings import FOLDER, Embeddings
from .kinds import WEIGHT_SUFFIXES, Kind, QkvOrder, files_below
from .opening import open_audio_vae, open_dit, open_text_encoder, open_video_vae
from .partition import Partition, PartitionSigns, fast_h3_by_name, tell_partition
from .parts import AudioVaePart, DiTPart, TextEncoderPart, VideoVaePart
from .tensor_files import read_header, unreadable
from .upscaler import PICKLE_SUFFIXES, UpscalerPart, open_upscaler, upscalers_in

_EXTRA_PATHS = "extra_model_paths.yaml"
_MOST_SUSPECTS, _MOST_PROBLEMS = 50, 3


def search_folders(models: Path, names: Sequence[str]) -> list[Path]:
    """Lists the model folders of these names in ComfyUI's order, so a name means the same file as there."""
    folders = [models / name for name in names]
    for name, folder, is_default in _extra_folders(extra_paths_file(models)):
        if name in names:
            folders.insert(0 if is_default else len(folders), folder)
    return folders


def extra_paths_file(models: Path) -> Path:
    return Path(os.path.normpath(models.absolute() / "..")) / _EXTRA_PATHS


def listed_files(models: Path, kind: Kind) -> dict[str, Path]:
    """Lists the weight files in ComfyUI's folders for this kind of model, by the names that ComfyUI shows."""
    return files_below(search_folders(models, COMFY_FOLDERS[kind]), WEIGHT_SUFFIXES)


def find_files(models: Path, kind: Kind) -> dict[str, Path]:
    """Finds H3's files of this kind in ComfyUI's folders. With none, it says what the likeliest files are."""
    files = listed_files(models, kind)
    likely = {name: path for name, path in files.items() if may_be(path, kind)}
    if found := {name: path for name, path in likely.items() if kind_of(path) is kind}:
        return found
    suspects = sorted(files, key=lambda name: (name not in likely, not is_named_like_h3(name)))
    problems = filter(None, (_problem(files[name]) for name in suspects[:_MOST_SUSPECTS]))
    folders = ", ".join(str(folder) for folder in search_folders(models, COMFY_FOLDERS[kind]))
    advice = list(islice(problems, _MOST_PROBLEMS)) or ["Download one."]
    raise H3Error(" ".join([f"There is no H3 {kind} in {folders}.", *advice]))


def is_named_like_h3(name: str) -> bool:
    return "h3" in name.lower()


def _problem(path: Path) -> str | None:
    """Says why a file that the user may take for one of H3's networks is not one, if that is known."""
    try:
        files = read_header(path)
    except H3Error as error:
        return str(error)
    if not is_named_like_h3(path.name) or kind_in(files):
        return None
    stranger = identify(files)
    return f"{path} is {stranger.what}. {stranger.way}" if stranger else None


def _extra_folders(config: Path) -> Iterator[tuple[str, Path, bool]]:
    """Yields each folder in extra_model_paths.yaml, with its kind's name and whether it comes first."""
    if not config.exists():
        return
    try:
        for entries in filter(None, (yaml.safe_load(config.read_bytes()) or {}).values()):
            base = config.parent / Path(os.path.expandvars(entries.pop("base_path", None) or "")).expanduser()
            is_default = bool(entries.pop("is_default", False))
            for name, lines in entries.items():
                yield from ((name, base / line, is_default) for line in (lines or "").splitlines() if line)
    except OSError as error:
        raise unreadable(config, error) from None
    except (yaml.YAMLError, AttributeError, TypeError, RuntimeError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise H3Error(
            f"Cannot read {config}{where}: it should be UTF-8 YAML, like {_EXTRA_PATHS}.example. Mend it."
        ) from None


@dataclass(frozen=True)
class CheckpointFolder:
    """A folder of H3's four networks. Each is opened on request, so the VAEs alone are enough to decode."""

    root: Path
    picked: Mapping[Kind, Path] = field(default_factory=dict)  # a path, or a name in ComfyUI's folders
    tokenizer: Path | None = None
    qkv_order: QkvOrder | None = None
    embedding_folders: tuple[Path, ...] = ()  # in place of its own

    def dit(self, has_references: bool = False, is_picture: bool = False) -> DiTPart:
        """Opens the DiT that suits a shot with or without references, else any: see `check_partition`."""
        paths = self._of_family(Kind.DIT, is_picture)
        if len(paths) > 1:
            ranks = {path: _rank(path, Partition.serving(has_references)) for path in paths}
            paths = [path for path in paths if ranks[path] == min(ranks.values())]
        part = open_dit(self._one(Kind.DIT, paths), self.qkv_order)
        check_family(part.weights.path, part.config.is_image, is_picture)
        return part

    def video_vae(self, is_picture: bool = False) -> VideoVaePart:
        """Opens the video VAE. A distilled one is approximate, so is used only if picked or the only one."""
        paths = self._of_family(Kind.VIDEO_VAE, is_picture)
        if len(paths) > 1 and is_comfy_models(self.root):
            paths = [path for path in paths if not _is_light(path)] or paths
        part = open_video_vae(self._one(Kind.VIDEO_VAE, paths))
        check_family(part.weights.path, part.config.decoder.is_image, is_picture)
        return part

    def has_only_h3_image(self) -> bool:
        """Says whether a model folder holds H3-Image and no video model.

        Beside H3, it serves only where 1 frame is asked for.
        """
        with suppress(H3Error):  # which opening the model reports
            return all(map(is_h3_image, self.candidates(Kind.DIT)))
        return False

    def _of_family(self, kind: Kind, is_picture: bool) -> list[Path]:
        """Lists the model files that suit the job: H3-Image's for a still, and else H3's.

        With none, it gives one of the other family, to be refused.
        """
        paths = self.candidates(kind)
        if len(paths) == 1:
            return paths
        return [path for path in paths if is_h3_image(path) == is_picture] or paths[:1]

    def audio_vae(self) -> AudioVaePart:
        return open_audio_vae(self._one(Kind.AUDIO_VAE, self.candidates(Kind.AUDIO_VAE)))

    def text_encoder(self) -> TextEncoderPart:
        path = self._one(Kind.TEXT_ENCODER, self.candidates(Kind.TEXT_ENCODER))
        tokenizer = self.tokenizer
        if tokenizer is None and Kind.TEXT_ENCODER in self.picked and (self.root / "tokenizer").is_dir():
            tokenizer = self.root / "tokenizer"  # a picked text encoder borrows the checkpoint's
        part = open_text_encoder(path, tokenizer, self.root.absolute().parent)
        embeddings = self.embeddings().for_width(part.encoder.width)
        return replace(part, processor=part.processor.with_embeddings(embeddings))

    def upscaler(self, name: Path | None = None) -> UpscalerPart | None:
        """Opens the latent upscaler of this path or name. With no name, it is the one at hand, if any."""
        if name is not None:
            listed = files_below(self.upscaler_folders(), WEIGHT_SUFFIXES + PICKLE_SUFFIXES)
            if not name.exists() and name.as_posix() in listed:
                return open_upscaler(listed[name.as_posix()])
            return open_upscaler(self.resolved(Kind.UPSCALER, name))
        found = upscalers_in(self.upscaler_folders())
        if len(found) > 1:
            raise H3Error(
                f"{self.root} has more than one {Kind.UPSCALER}: {', '.join(found)}. "
                f"Pick one with {Kind.UPSCALER.flag}."
            )
        return open_upscaler(*found.values()) if found else None

    def upscaler_folders(self) -> list[Path]:
        names = COMFY_FOLDERS[Kind.UPSCALER]
        return search_folders(self.root, names) if is_comfy_models(self.root) else [self.root / names[0]]

    def embeddings(self) -> Embeddings:
        if self.embedding_folders:
            return Embeddings(self.embedding_folders)
        if is_comfy_models(self.root):
            return Embeddings(tuple(search_folders(self.root, [FOLDER])))
        return Embeddings((self.root / FOLDER,) if (self.root / FOLDER).is_dir() else ())

    def candidates(self, kind: Kind) -> list[Path]:
        """Lists every file or folder that could hold this kind of network. There is at least one."""
        if kind in self.picked:
            return [self.resolved(kind, self.picked[kind])]
        if is_comfy_models(self.root):
            return list(find_files(self.root, kind).values())
        folders = [self.root / name for name in PART_FOLDERS[kind] if (self.root / name).is_dir()]
        if not folders:
            raise H3Error(
                f"{self.root} has no {PART_FOLDERS[kind][0]}/ folder. Name an H3 checkpoint or ComfyUI's "
                f"models folder, download that part, or pick a file with {kind.flag}."
            )
        # A download of one layout often brings the other's configs too.
        filled = [folder for folder in folders if any(weights_folder(folder).glob("*.safetensors"))]
        for_diffusers = [folder for folder in filled if folder.name == IMAGE_FOLDERS.get(kind)]
        return for_diffusers or filled or folders[:1]

    def _one(self, kind: Kind, paths: list[Path]) -> Path:
        """Picks the one file of a network in a model folder.

        Among several of ComfyUI's, the user must choose.
        """
        if len(paths) > 1 and is_comfy_models(self.root):
            names = ", ".join(name for name, path in listed_files(self.root, kind).items() if path in paths)
            raise H3Error(f"{self.root} has more than one {kind}: {names}. Pick one with {kind.flag}.")
        return paths[0]

    def resolved(self, kind: Kind, name: Path, flag: str = "") -> Path:
        """Resolves a model's name to a path: as it is given, else in ComfyUI's folders or in this folder."""
        if name.exists():
            return name
        listed = listed_files(self.root, kind) if is_comfy_models(self.root) else {}
        if name.as_posix() in listed:
            return listed[name.as_posix()]
        if (self.root / name).exists():
            return self.root / name
        raise H3Error(
            f"{flag or kind.flag} names {name}, which does not exist, here or in {self.root}. Check the name."
        )


def _rank(dit: Path, wanted: Partition) -> tuple[bool, ...]:
    """Scores a DiT file as a choice, lowest best. FastH3 is approximate and GGUF slow, so they come late."""
    known = peek_partition(dit).known
    return known not in (wanted, None), bool(fast_h3_by_name(dit)), dit.suffix.lower() == ".gguf", known is None


def _is_light(vae: Path) -> bool:
    try:
        return light_variant(open_video_vae(vae).config) is not None
    except H3Error:
        return sol_prefix(read_header(vae).tensors) is not None


def peek_partition(path: Path) -> PartitionSigns:
    """Tells whether a model is the keyframe or the reference variant (FL2VA or Ref2VA), from its header.

    The header is not checked, so that damage to an unneeded file stops nothing.
    """
    if not path.is_dir():
        with suppress(H3Error):
            files = read_header(path)
            tables = (stored.read() for name, stored in files.tensors.items() if name.endswith("adaln_t_table"))
            return tell_partition(path, next(tables, None), files.metadata)
    return tell_partition(path)
