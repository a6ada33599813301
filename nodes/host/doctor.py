"""The doctor under ComfyUI, which has its own device and model folders, and a network to compare ours with."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import comfy.model_management
import comfyui_version
import folder_paths

from ...h3.base.devices import compute_dtype
from ...h3.base.memory import release_memory
from ...h3.pipeline.doctor.examination import examine
from ...h3.pipeline.doctor.files import Library
from ...h3.pipeline.doctor.packages import check_packages
from ...h3.pipeline.doctor.privacy import file_name
from ...h3.pipeline.doctor.report import DoctorReport, Finding
from ...h3.weights.demo import DEMO_MODEL, is_demo
from ...h3.weights.kinds import PARTS
from ...h3.weights.opening import open_dit
from ...h3.weights.parts import DiTPart
from . import catalogue
from .stock_network import compare_networks


def examine_host(picked: DiTPart | None, runs_model: bool) -> DoctorReport:
    """Checks this ComfyUI. The model that runs is `picked`, or else the likeliest, or else the demo model."""

    def check_model(likeliest: DiTPart | None) -> Iterator[Finding]:
        if not runs_model:
            return
        part = picked or likeliest or open_dit(DEMO_MODEL / "transformer")
        name = file_name(part.weights.path)
        if is_demo(part.weights.path):
            name = DEMO_MODEL.name
            yield Finding("forward", "ok", "The forward uses the demo model, which is a toy and not H3.")
        yield from compare_networks(part, name)

    host = Finding("comfyui", "ok", f"This is ComfyUI {comfyui_version.__version__}.")
    report = DoctorReport([host, *check_packages()])
    device = comfy.model_management.get_torch_device()
    comfy.model_management.unload_all_models()  # the card is measured and timed as a render would find it
    release_memory(device)
    examine(report, device, compute_dtype(device), _library(), check_model)
    return report


def _library() -> Library:
    def folders(names: Sequence[str]) -> list[Path]:
        return [Path(path).absolute() for path in folder_paths.get_folder_paths(names[0])]

    checkpoints = {entry.checkpoint for kind in PARTS for entry in catalogue.entries(kind).values()}
    models = Path(folder_paths.models_dir).absolute()
    return Library(models, folders, sorted(filter(None, checkpoints)), catalogue.HOST_FOLDER)
