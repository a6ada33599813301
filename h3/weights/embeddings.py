"""Prompt embeddings: finding their files by name, and reading them."""

import difflib
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from torch import Tensor

from ..base.reporting import H3Error
from ..request.embeddings import PREFIX, embedding_names
from .kinds import files_below
from .tensor_files import StoredTensor, TensorFiles, open_file

FOLDER = "embeddings"  # below ComfyUI's `models`
KEY = "qwen3vl_32b"  # ComfyUI's name for H3's text encoder
_SUFFIXES = (".safetensors", ".sft")
_PICKLES = (".pt", ".bin")
_MOST_NAMES = 20


@dataclass(frozen=True)
class Embeddings:
    """The prompt embeddings in some folders, listed at each use so a new or changed file counts at once."""

    folders: tuple[Path, ...] = ()
    width: int | None = None  # the text encoder's, once that is known

    def for_width(self, width: int) -> "Embeddings":
        return replace(self, width=width)

    def files(self) -> dict[str, Path]:
        return files_below(self.folders, _SUFFIXES)

    def __contains__(self, name: str) -> bool:
        return _match(name, self.files()) is not None

    def find(self, name: str) -> Path:
        """Finds an embedding's file by name. Only listed files count, so no name leads out of the folders."""
        files = self.files()
        if path := _match(name, files):
            return path
        if pickle := _match(name, files_below(self.folders, _PICKLES)):
            raise H3Error(
                f"{PREFIX}{name} is {pickle}, a pickle, which is never opened. Use a .safetensors version."
            )
        raise H3Error(f"The prompt names {PREFIX}{name:.80}, {self._absence(name, files)}")

    def named_in(self, prompt: str) -> list[Path]:
        """Returns the embedding files that a prompt names, checked from their headers."""
        paths = [self.find(name) for name in dict.fromkeys(embedding_names(prompt, self))]
        for path in paths:
            self._stored(path)
        return paths

    def read(self, name: str) -> Tensor:
        stored = self._stored(self.find(name))
        tokens = stored.read().reshape(-1, stored.shape[-1]).float()
        if not tokens.isfinite().all():
            raise H3Error(f"The embedding {stored.path} holds NaN or infinity. Use another copy of it.")
        return tokens

    def _stored(self, path: Path) -> StoredTensor:
        stored = embedding_in(open_file(path))
        if stored is None:
            raise H3Error(
                f"{path} is not an embedding for H3, which is one tensor of tokens × width. Use one of H3's."
            )
        if self.width not in (None, stored.shape[-1]):
            raise H3Error(
                f"The embedding {path} is {stored.shape[-1]} wide and the text encoder {self.width}, so it is "
                "another model's. Use one made for H3."
            )
        return stored

    def _absence(self, name: str, files: Iterable[str]) -> str:
        if not self.folders:
            return "but there is no folder of embeddings. Name one with --embeddings."
        folders = " or ".join(map(str, self.folders))
        names = [str(PurePosixPath(file).with_suffix("")) for file in files]
        if not names:
            return f"but there is no embedding in {folders}. Put its .safetensors file there."
        nearest = difflib.get_close_matches(name[:80], names, _MOST_NAMES, cutoff=0)
        more = f" and {len(names) - len(nearest)} more" if len(names) > len(nearest) else ""
        return f"which is not in {folders}. These are: {', '.join(nearest)}{more}."


def embedding_in(files: TensorFiles) -> StoredTensor | None:
    """Returns a file's tensor under H3's key, or else its only one, if that can be a prompt embedding."""
    tensors = list(files.tensors.values())
    stored = files.tensors.get(KEY, tensors[0] if len(tensors) == 1 else None)
    if stored is None or not (stored.shape and stored.size and stored.dtype.is_floating_point):
        return None
    return stored if math.prod(stored.shape[:-2]) == 1 else None


def _match(name: str, files: dict[str, Path]) -> Path | None:
    """Finds the file closest to an embedding's name. As in ComfyUI, suffix and subfolders can be left out."""
    wanted = "/" + name.replace("\\", "/")
    matches = [
        (spelling.count("/"), not spelling.endswith(wanted), path)
        for file, path in files.items()
        for spelling in (f"/{file}", f"/{file.removesuffix(path.suffix)}")
        if spelling.casefold().endswith(wanted.casefold())
    ]
    return min(matches, key=lambda match: match[:2])[2] if matches else None
