"""H3 Pack: MiniMax H3 video and sound, in ComfyUI and in Python. Start with `H3Pipeline`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .h3.base.reporting import Cancelled, Event, H3Error, RankLost
    from .h3.pipeline.batch.items import BatchClip
    from .h3.pipeline.clip import Clip
    from .h3.pipeline.doctor.api import doctor
    from .h3.pipeline.doctor.report import DoctorReport
    from .h3.pipeline.forecast.estimate import Forecast
    from .h3.pipeline.pipeline import H3Pipeline
    from .h3.request.request import Trim
    from .h3.training.api import TrainedLora, finetune, train

__all__ = [
    "BatchClip",
    "Cancelled",
    "Clip",
    "DoctorReport",
    "Event",
    "Forecast",
    "H3Error",
    "H3Pipeline",
    "RankLost",
    "TrainedLora",
    "Trim",
    "doctor",
    "finetune",
    "train",
]
WEB_DIRECTORY = "js"

_MODULES = {
    "BatchClip": "pipeline.batch.items",
    "Cancelled": "base.reporting",
    "Clip": "pipeline.clip",
    "DoctorReport": "pipeline.doctor.report",
    "Event": "base.reporting",
    "Forecast": "pipeline.forecast.estimate",
    "H3Error": "base.reporting",
    "H3Pipeline": "pipeline.pipeline",
    "RankLost": "base.reporting",
    "TrainedLora": "training.api",
    "Trim": "request.request",
    "doctor": "pipeline.doctor.api",
    "finetune": "training.api",
    "train": "training.api",
}


def __getattr__(name: str) -> object:
    """Imports a public name at its first use, so that importing the package does not import torch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".h3.{_MODULES[name]}", __name__), name)


def comfy_entrypoint() -> object:
    # Imported here so that the core and the command line work without ComfyUI.
    from .nodes import Extension

    return Extension()
