"""The doctor outside ComfyUI, for Python and the command line. It imports torch only once that is checked."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ...base.files import AnyPath, user_path
from ...base.reporting import Callback, H3Error, Reporter
from ...weights.kinds import Kind
from ..model_options import ModelOptions
from .packages import check_packages
from .privacy import file_name
from .report import DoctorReport, Finding

if TYPE_CHECKING:
    from ...weights.parts import DiTPart
    from .files import Library


def doctor(
    model: AnyPath | None = None,
    *,
    dit: AnyPath | None = None,
    tokenizer: AnyPath | None = None,
    device: object = None,
    callback: Callback | None = None,
) -> DoctorReport:
    """Checks this install, and names the files to download. Print the report, or read its `findings`.

    `model` is ComfyUI's models folder or a checkpoint. Its diffusion model, or `dit`, runs one small forward.
    """
    reporter = Reporter.for_caller(callback)
    root = None if model is None else _model_folder(model)
    report = DoctorReport(list(check_packages()))
    if not report.healthy:
        remedy = "Mend it, and run the doctor again."
        report.findings.append(Finding("packages", "warning", "The other checks need that package.", remedy))
        return report

    from ...weights.folders import CheckpointFolder
    from ...weights.opening import open_dit
    from .examination import examine
    from .forward import check_result, small_forward

    context = ModelOptions(root or ".", device=device).open_context()
    picked = None
    if dit is not None:
        picked = open_dit(CheckpointFolder(root or Path()).resolved(Kind.DIT, user_path(dit)).absolute())
        if picked.config.is_image:
            raise H3Error("The doctor runs H3's video models, and this is H3-Image. Pick another.")

    def check_model(likeliest: "DiTPart | None") -> Iterator[Finding]:
        part = picked or likeliest
        if part is not None:
            velocity = small_forward(part, context.device, context.dtype, reporter.watch("A small forward"))
            yield check_result(file_name(part.weights.path), velocity)

    examine(report, context.device, context.dtype, _library(root, tokenizer), check_model)
    if root is None:
        text = "No models folder was named, so the files that you may have were not checked."
        report.findings.append(Finding("files", "warning", text, "Name ComfyUI's models folder as the model."))
    return report


def _model_folder(model: AnyPath) -> Path:
    root = user_path(model)
    if not root.is_dir():
        problem = "is a file" if root.exists() else "does not exist"
        raise H3Error(f"The model folder {root} {problem}. Name ComfyUI's models folder, or an empty one.")
    if root.name != "models" and (root / "models").is_dir():
        raise H3Error(f"{root} has a folder called models. Name that one: {root / 'models'}.")
    return root.absolute()


def _library(root: Path | None, tokenizer: AnyPath | None) -> "Library":
    from ...weights.detection import is_comfy_models, kind_of
    from ...weights.folders import search_folders
    from .files import Library

    named = None if tokenizer is None else user_path(tokenizer).absolute()
    if root is None:
        return Library()
    if kind_of(root) is Kind.FOLDER and not is_comfy_models(root):
        return Library(checkpoints=[root], comfyui=root.parent, tokenizer=named)
    return Library(root, partial(search_folders, root), comfyui=root.parent, tokenizer=named)
