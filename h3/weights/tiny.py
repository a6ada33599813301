"""Writes the tiny model as a checkpoint folder: offline, and the same bytes for the same seed."""

import json
import shutil
import tempfile
from pathlib import Path

from ..base.errors import H3Error
from ..base.files import move
from ..diffusion.schedule import check_seed
from .kinds import Layout
from .tensor_files import as_safetensors
from .tiny_layouts import Files, comfy_layout, diffusers_layout, original_layout

MARKER = "RANDOM_WEIGHTS.txt"
_LAYOUTS = {Layout.DIFFUSERS: diffusers_layout, Layout.ORIGINAL: original_layout, Layout.COMFY: comfy_layout}


def write_tiny(folder: Path, seed: int = 0, layout: Layout = Layout.DIFFUSERS) -> None:
    """Writes a tiny checkpoint to a new or empty folder, or over an earlier one, never over real weights."""
    check_seed(seed)
    notice = (
        f"H3 Pack's tiny checkpoint ({layout.value} layout). Its weights are random: it makes only noise.\n"
    )
    try:
        is_ours = (folder / MARKER).exists() and (folder / MARKER).read_bytes() == notice.encode()
        if folder.exists() and not is_ours and any(folder.iterdir()):
            raise H3Error(f"{folder} already holds other files. Name a new or empty folder.")
        write_files(folder, {MARKER: notice})
        write_files(folder, _LAYOUTS[layout](seed))
    except OSError as error:
        raise H3Error(f"Cannot write to {folder}: {error.strerror}.") from None


def ensure_tiny(folder: Path) -> Path:
    """Writes the tiny checkpoint unless it exists. It appears whole, so an interrupted one is never used."""
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        try:
            write_tiny(draft)
            if not folder.is_dir():
                move(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        if name.endswith(".safetensors"):
            data = as_safetensors(content.tensors, content.metadata)
        else:
            data = (json.dumps(content, indent=1) if name.endswith(".json") else content).encode()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
