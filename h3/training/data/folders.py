"""Sorts a dataset folder's files into clips, their captions and sounds, and what is left out with a note."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...base.records import SUFFIXES
from ...base.reporting import H3Error, Note
from .prompts import some_of, tell_some

MEDIA_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".mpg", ".mpeg", ".ts", ".mts", ".gif"),
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".heic"),
)
SOUND_SUFFIXES = ".wav", ".flac", ".mp3", ".m4a", ".ogg", ".opus", ".aac"
SETTINGS_SUFFIXES = ".toml", ".yaml", ".yml"

_CAPTION_SUFFIXES = ".txt", ".caption", ".txt.txt"  # Notepad adds a .txt to the one that was typed
_TENSOR_SUFFIXES = ".safetensors", ".npz", ".pt", ".pth"
_SYSTEM_FILES = "thumbs.db", "desktop.ini"
_MOST_NAMES = 5  # in one note

# A run has no checkpoint before its first save, or once the user has deleted it. Any two of these tell it.
_RUN_FILES = ".lock", "encoded", "metrics.jsonl", "loss.png", "reward.png", "samples.png", "rollouts"
_BATCH_RECORD = ".h3batch"
_AI_TOOLKIT_CACHES = "_latent_cache", "_t_e_cache", "_clip_vision_cache"
_ONETRAINER_LABELS = "-masklabel", "-condlabel"
_CONTROL_FOLDER = re.compile(r"(?:mask|control)s?[_-]?[0-9]*")
_CONTROL_NUMBER = re.compile(r"_[0-9]+$")  # musubi-tuner pairs dog.png with dog_0.png and dog_1.png
_SAMPLE_FOLDERS = "sample", "samples"
_SAMPLE_NAME = re.compile(
    r"^[0-9]{13}_+[0-9_]+$"  # ai-toolkit: milliseconds, step, number
    r"|[0-9]{6}_[0-9]{2}_[0-9]{14}"  # musubi-tuner: step or epoch, number, date
    r"|-training-sample-"  # OneTrainer
)

_CACHES = "Caches and weights are left out"
_CONTROLS = "Masks and control pictures are left out, and each clip is learned whole and without them"


class FolderClip(NamedTuple):
    path: Path
    caption: Path | None
    sound: Path | None


class Neighbours:
    """Finds the files that are named after a clip, comparing names as Windows and macOS do."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._by_name = {_folded(path): path for path in files}

    def of(self, clip: Path, suffixes: Sequence[str]) -> list[Path]:
        """Returns the files such as dog.mp4.txt and dog.txt that dog.mp4 has, the likeliest first."""
        stems = _folded(clip), _folded(clip.with_suffix(""))
        names = dict.fromkeys(stem + suffix for stem in stems for suffix in suffixes)
        return [self._by_name[name] for name in names if name in self._by_name]


class DatasetFolder:
    """The clips and stills of a folder, in an order that is alike on every system, and all else in it."""

    def __init__(self, path: Path) -> None:
        self._root = path.absolute()
        self._left_out: defaultdict[str, list[str]] = defaultdict(list)  # names, by the reason
        self._batch_folders: set[Path] = set()
        files = sorted(self._walk(), key=lambda file: (_folded(file), file))
        neighbours = Neighbours(files)
        media = [file for file in files if file.suffix.lower() in MEDIA_SUFFIXES]
        self._stems = {file.stem.lower() for file in media if not self._is_among_controls(file)}

        self.clips: list[FolderClip] = []
        for file in media:
            caption = next(iter(neighbours.of(file, _CAPTION_SUFFIXES)), None)
            sound = next(iter(neighbours.of(file, SOUND_SUFFIXES)), None)
            reason = self._why_no_clip(file, has_caption=caption is not None)
            if reason:
                self._left_out[reason].append(self.name_of(file))
            else:
                self.clips.append(FolderClip(file, caption, sound))

        used = {*media, *(file for clip in self.clips for file in clip)}
        unused = [file for file in files if file not in used]
        self.lists = [file for file in unused if _is_list(file)]
        self.stray_captions = [file for file in unused if _is_caption(file)]
        for file in unused:
            self._left_out[_why_unused(file)].append(self.name_of(file))

    def name_of(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def tell_left_out(self, note: Note) -> None:
        """Tells the user which files of a dataset folder were skipped, in one line for each kind.

        So a thousand caches hide no lost caption.
        """
        lines = [
            f"{reason}: {some_of(sorted(names), _MOST_NAMES)}." for reason, names in self._left_out.items()
        ]
        tell_some(sorted(lines, key=lambda line: not line.startswith("Warning")), note)

    def _walk(self) -> Iterator[Path]:
        """Yields the files that are not hidden, and that lie in no folder of a trainer's own."""

        def refuse(error: OSError) -> None:
            raise H3Error(f"Cannot read the folder {error.filename}: {error.strerror}.")

        for place, folders, names in os.walk(self._root, onerror=refuse):
            parent = Path(place)
            if _BATCH_RECORD in folders:
                self._batch_folders.add(parent)
            visible = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
            folders.clear()
            for name in visible:
                reason = _why_not_entered(parent / name)
                if reason:
                    self._left_out[reason].append(f"{self.name_of(parent / name)}/")
                else:
                    folders.append(name)
            yield from (parent / n for n in names if not n.startswith(".") and n.lower() not in _SYSTEM_FILES)

    def _why_no_clip(self, file: Path, has_caption: bool) -> str | None:
        """Says why a picture or video is not to be learned, if it is a trainer's helper or a result."""
        stem, folders = file.stem.lower(), self.name_of(file).lower().split("/")[:-1]
        if stem.endswith(_ONETRAINER_LABELS):
            return _CONTROLS
        if _SAMPLE_NAME.search(stem) and any(name in _SAMPLE_FOLDERS for name in folders):
            return "The samples of other trainers are left out"
        if has_caption:  # the rest are told only by their place, and a caption says that the user wants it
            return None
        if self._is_among_controls(file) and self._stems & {stem, _CONTROL_NUMBER.sub("", stem)}:
            return _CONTROLS
        is_contact_sheet = file.name.endswith("_seeds.png")
        if file.parent in self._batch_folders and (file.parent != self._root or is_contact_sheet):
            return "What a batch's folder holds is left out, unless it has a caption file"
        return None

    def _is_among_controls(self, file: Path) -> bool:
        return file.parent != self._root and bool(_CONTROL_FOLDER.fullmatch(file.parent.name.lower()))


def _why_not_entered(folder: Path) -> str | None:
    """Says why a subfolder is passed over whole, if it is."""
    if folder.is_symlink():
        return "Links to folders are not followed, so copy their clips in or list them"
    run_files = sum(os.path.lexists(folder / name) for name in _RUN_FILES)
    if run_files >= 2 or os.path.lexists(folder / "checkpoint.h3train"):
        return "The folders of training runs are left out"
    if folder.name == "_controls":  # ai-toolkit's
        return _CONTROLS
    is_diffusion_pipes = folder.name == "cache" and any(folder.glob("*/metadata"))
    return _CACHES if is_diffusion_pipes or folder.name in _AI_TOOLKIT_CACHES else None


def _is_list(file: Path) -> bool:
    suffix = Path(file.name.lower().removesuffix(".txt")).suffix
    return suffix in SUFFIXES and suffix != ".txt"


def _is_caption(file: Path) -> bool:
    return file.suffix.lower() in _CAPTION_SUFFIXES and not _is_list(file)


def _why_unused(file: Path) -> str:
    suffix = file.suffix.lower()
    if file.name.lower() == "captions.json":  # diffusion-pipe's
        return "Captions are read from a .txt beside each clip, and not from this"
    if _is_list(file):
        return f"These {suffix} files are not read, since a list counts only when it is named as the dataset"
    if suffix in (*_CAPTION_SUFFIXES, *SOUND_SUFFIXES):
        return f"Warning: no clip or still takes these {suffix} files, so check their names"
    if suffix in SETTINGS_SUFFIXES:
        return "The settings of other trainers are not read"
    if suffix in _TENSOR_SUFFIXES:
        return _CACHES
    return f"These {suffix or 'other'} files are no clips or stills, and are left out"


def _folded(path: Path) -> str:
    """Folds a path's case and Unicode form."""
    return unicodedata.normalize("NFC", path.as_posix()).casefold()
