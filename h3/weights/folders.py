"""Finding H3's networks in a folder: a checkpoint in either official layout, or ComfyUI's `models`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..base.errors import H3Error
from .comfy_models import find_files, listed_files, search_folders
from .configs import light_variant
from .detection import PART_FOLDERS, is_comfy_models, sol_prefix, weights_folder
from .embeddings import FOLDER, Embeddings
from .kinds import Kind, QkvOrder
from .opening import open_audio_vae, open_dit, open_text_encoder, open_video_vae
from .partition import Partition, PartitionSigns, fast_h3_by_name, tell_partition
from .parts import AudioVaePart, DiTPart, TextEncoderPart, VideoVaePart
from .tensor_files import read_header


@dataclass(frozen=True)
class CheckpointFolder:
    """A folder of H3's four networks. Each is opened on request, so the VAEs alone are enough to decode."""

    root: Path
    picked: Mapping[Kind, Path] = field(default_factory=dict)  # a path, or a name in ComfyUI's folders
    tokenizer: Path | None = None
    qkv_order: QkvOrder | None = None
    embedding_folders: tuple[Path, ...] = ()  # in place of its own

    def dit(self, has_references: bool = False) -> DiTPart:
        """Opens the DiT that suits a shot with or without references, else any: see `check_partition`."""
        paths = self.candidates(Kind.DIT)
        if len(paths) > 1:
            ranks = {path: _rank(path, Partition.serving(has_references)) for path in paths}
            paths = [path for path in paths if ranks[path] == min(ranks.values())]
        return open_dit(self._one(Kind.DIT, paths), self.qkv_order)

    def video_vae(self) -> VideoVaePart:
        """Opens the video VAE. A distilled one is approximate, so is used only if picked or the only one."""
        paths = self.candidates(Kind.VIDEO_VAE)
        if len(paths) > 1 and is_comfy_models(self.root):
            paths = [path for path in paths if not _is_light(path)] or paths
        return open_video_vae(self._one(Kind.VIDEO_VAE, paths))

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
        return filled or folders[:1]

    def _one(self, kind: Kind, paths: list[Path]) -> Path:
        """Picks a network's path. Official layouts are alike; among ComfyUI's files the user must choose."""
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
    """Tells a DiT's partition from its unchecked header, so that damage to an unneeded file stops nothing."""
    if not path.is_dir():
        with suppress(H3Error):
            files = read_header(path)
            tables = (stored.read() for name, stored in files.tensors.items() if name.endswith("adaln_t_table"))
            return tell_partition(path, next(tables, None), files.metadata)
    return tell_partition(path)
