"""Training from ComfyUI: finding datasets and run folders, freeing memory, and following the child process."""

import os
import re
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths

from ...h3.base.reporting import Event, H3Error, Note, Reporter
from ...h3.models.prefetch import PINNING_VARIABLE
from ...h3.pipeline.model_options import ModelOptions
from ...h3.training.data.clips import JSON_LIST, LIST_SUFFIXES
from ...h3.training.data.folders import MEDIA_SUFFIXES
from ...h3.training.data.prompts import SUFFIXES
from ...h3.training.grpo.rewards import HUB, RewardChoice
from ...h3.training.launch import Request, train_in_children
from ...h3.training.run_folder import RunFolder
from .catalogue import HOST_FOLDER, embeddings
from .training_view import TrainingView
from .watching import log, may_pin, releasing_memory, show_status, stop_if_cancelled

REWARD_MODELS = "h3_rewards"  # in the host's models folder
_RUN_NAME = re.compile(r"\w([\w .-]{0,98}[\w-])?")


def input_folder() -> Path:
    return Path(os.path.normpath(Path(folder_paths.get_input_directory()).absolute()))


def datasets() -> dict[str, Path]:
    found = (path for path in input_folder().rglob("*") if path.suffix.lower() in SUFFIXES)
    return {path.relative_to(input_folder()).as_posix(): path for path in sorted(found)}


def find_dataset(name: str, listed: dict[str, Path]) -> Path:
    if (path := listed.get(name)) is None:
        raise H3Error(f"The dataset {name!r} is not in ComfyUI's input folder. Pick one from the list.")
    return path


def clip_datasets() -> dict[str, Path]:
    """Lists the input folder's clip datasets: subfolders with clips or stills at any depth, and list files."""
    root, found = input_folder(), set()
    for path in root.rglob("*"):
        if path.suffix.lower() in LIST_SUFFIXES or path.name.lower() == JSON_LIST:
            found.add(path)
        elif path.suffix.lower() in MEDIA_SUFFIXES:
            found.update(folder for folder in path.parents if root in folder.parents)
    return {path.relative_to(root).as_posix(): path for path in sorted(found)}


def located(choice: RewardChoice) -> RewardChoice:
    """Returns a reward with its model's name resolved to a path.

    Only a listed folder or a hub name counts, so no name leads outside ComfyUI's models folder.
    """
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
    """Returns a training run's folder, in output/loras, which ComfyUI's LoRA loaders list."""
    if not _RUN_NAME.fullmatch(name):
        raise H3Error(f"The run_name {name!r} is not a folder's name. Use letters, digits, - and _.")
    return Path(folder_paths.get_output_directory()).absolute() / "loras" / name


def model_options(**picked: Any) -> ModelOptions:
    """Builds training's `ModelOptions` from each part's path. The folder only locates ComfyUI's tokenizer."""
    picked["embeddings"] = [folder for folder in embeddings().folders if folder.is_dir()]
    return ModelOptions(HOST_FOLDER / "comfy", device=str(comfy.model_management.get_torch_device()), **picked)


def train_in_child(request: Request, folder: RunFolder, note: Note) -> dict[str, Any]:
    """Trains in a child process with the device to itself, and returns its plot. A cancel lets it save."""
    show_status("Getting ready to train.")
    with releasing_memory("Unloading for training", collects=True):
        comfy.model_management.unload_all_models()
    view = TrainingView(folder, request.iterations)

    def hear(event: Event) -> None:
        if event.kind == "progress":
            view.advance(event.text, event.done, event.total)
        elif event.kind == "note":
            note(event.text)
        else:
            log(event.text)

    variables = {} if may_pin() else {PINNING_VARIABLE: "0"}
    try:
        train_in_children(Reporter(hear), request, stop_if_cancelled, variables, view.follow)
    finally:
        show_status(None)
    return view.plot()
