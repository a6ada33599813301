"""Training on the host: its folders, its memory, and following the child process."""

import os
import re
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.utils
import folder_paths
from PIL import Image

from ...h3.base.errors import H3Error
from ...h3.base.progress import Event
from ...h3.distributed.child import Call, run_in_child
from ...h3.pipeline.model_options import ModelOptions
from ...h3.training.dataset import SUFFIXES
from ...h3.training.launch import TrainingRequest, train_lora
from ...h3.training.rewards import HUB, RewardChoice
from .catalogue import HOST_FOLDER, embeddings
from .watching import log, releasing_memory, stop_if_cancelled

REWARD_MODELS = "h3_rewards"  # in the host's models folder
_RUN_NAME = re.compile(r"\w([\w .-]{0,98}[\w-])?")


def input_folder() -> Path:
    return Path(os.path.normpath(Path(folder_paths.get_input_directory()).absolute()))


def datasets() -> dict[str, Path]:
    found = (path for path in input_folder().rglob("*") if path.suffix.lower() in SUFFIXES)
    return {path.relative_to(input_folder()).as_posix(): path for path in sorted(found)}


def find_dataset(name: str) -> Path:
    if (path := datasets().get(name)) is None:
        raise H3Error(f"The dataset {name!r} is not in ComfyUI's input folder. Pick one from the list.")
    return path


def located(choice: RewardChoice) -> RewardChoice:
    """The reward with its model's path. Only a listed folder or a hub name counts, so none leads outside."""
    if not choice.source or choice.source.startswith(HUB):
        return choice
    root = Path(folder_paths.models_dir).absolute() / REWARD_MODELS
    folders = {path.name: path for path in root.glob("*") if path.is_dir()}
    if choice.source not in folders:
        raise H3Error(
            f"The reward {choice.name} names {choice.source!r}, which is not a folder in {root}. Put the "
            f"model there, or write {choice.name}={HUB}OWNER/NAME to download it."
        )
    return choice._replace(source=str(folders[choice.source]))


def run_path(name: str) -> Path:
    """A run's folder, in output/loras, which the host's LoRA loaders list."""
    if not _RUN_NAME.fullmatch(name):
        raise H3Error(f"The run_name {name!r} is not a folder's name. Use letters, digits, - and _.")
    return Path(folder_paths.get_output_directory()).absolute() / "loras" / name


def as_output(picture: Path) -> dict[str, str]:
    subfolder = picture.parent.relative_to(Path(folder_paths.get_output_directory()).absolute())
    return {"filename": picture.name, "subfolder": subfolder.as_posix(), "type": "output"}


def model_options(**picked: Any) -> ModelOptions:
    """Options with every part picked by its path. The folder only tells where the host keeps a tokenizer."""
    picked["embeddings"] = [folder for folder in embeddings().folders if folder.is_dir()]
    return ModelOptions(HOST_FOLDER / "comfy", device=str(comfy.model_management.get_torch_device()), **picked)


def train_in_child(request: TrainingRequest, plot: Path) -> list[str]:
    """Trains with the device to itself, shows each new plot as a preview, and gives its notes."""
    with releasing_memory("Unloading for training"):
        comfy.model_management.unload_all_models()
    bar, notes, shown = comfy.utils.ProgressBar(1), [], None

    def advance(done: int, total: int) -> None:
        """Only while the child samples, or has ended: Windows could not replace a plot that is open."""
        nonlocal shown
        preview = None
        with suppress(OSError):
            if (written := plot.stat().st_mtime_ns) != shown:
                with Image.open(plot) as image:
                    preview, shown = ("PNG", image.copy(), None), written
        bar.update_absolute(done, total, preview)

    with closing(run_in_child(Call(train_lora, request))) as events:
        for event in events:
            stop_if_cancelled()
            match event:
                case Event("note", line):
                    notes.append(line)
                case Event("log", line):
                    log(line)
                case Event("progress", _, done, total):
                    advance(done, total)
    advance(bar.total, bar.total)
    return notes
