"""The options for which weights to run, and where. They need no torch, and are JSON for a child process."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from ..base.arguments import number
from ..base.errors import H3Error
from ..base.files import AnyPath, user_path
from ..diffusion.sampler_settings import check_choice
from ..distributed.rank_info import ALONE, RankInfo
from ..weights.kinds import PARTS, QKV_ORDERS, Kind, QkvOrder

if TYPE_CHECKING:
    from ..weights.folders import CheckpointFolder
    from .context import Context

DEVICE_VARIABLE = "H3_DEVICE"
DTYPES = "bfloat16", "float32"


class ModelOptions(NamedTuple):
    """The choice of model files, LoRAs, device and memory. `H3Pipeline.from_pretrained` describes each."""

    model: AnyPath
    dit: AnyPath | None = None
    text_encoder: AnyPath | None = None
    video_vae: AnyPath | None = None
    audio_vae: AnyPath | None = None
    tokenizer: AnyPath | None = None
    qkv_order: QkvOrder | None = None
    device: str | None = None
    dtype: str | None = None
    weight_memory: float | None = None
    weight_ram: float | None = None
    loras: Sequence[AnyPath | tuple[AnyPath, float]] = ()
    lora_time_embedding: AnyPath | None = None
    lora_skip_adaln: bool = False
    embeddings: AnyPath | Sequence[AnyPath] | None = None

    @property
    def picked(self) -> dict[Kind, Path]:
        return {kind: user_path(path) for kind in PARTS if (path := getattr(self, kind.value)) is not None}

    def anchored(self) -> "ModelOptions":
        """Returns the options with existing paths made absolute, so that a change of directory does no harm."""

        def anchor(given: Any) -> Any:
            if isinstance(given, list | tuple):
                return [anchor(item) for item in given]
            is_path = isinstance(given, str | os.PathLike) and user_path(given).exists()
            return user_path(given).absolute() if is_path else given

        names = "model", "tokenizer", "embeddings", *(kind.value for kind in PARTS)
        return self._replace(**{name: anchor(getattr(self, name)) for name in names})

    def open_folder(self) -> "CheckpointFolder":
        if not (root := user_path(self.model)).is_dir():
            problem = "is a file" if root.exists() else "does not exist"
            raise H3Error(
                f"The model folder {root} {problem}. Name the folder that holds transformer/, or "
                f"ComfyUI's models folder. {Kind.DIT.flag} picks a single file."
            )
        if self.qkv_order is not None:
            check_choice("QKV order", self.qkv_order, QKV_ORDERS)
        embeddings = _embedding_folders(self.embeddings)
        from ..weights.folders import CheckpointFolder

        tokenizer = None if self.tokenizer is None else user_path(self.tokenizer)
        return CheckpointFolder(root, self.picked, tokenizer, self.qkv_order, embeddings)

    def open_context(self, info: RankInfo = ALONE) -> "Context":
        """Returns a context with the device, precision and memory budgets settled. It reports to nobody yet."""
        budget, ram = _bytes("--weight-memory", self.weight_memory), _bytes("--weight-ram", self.weight_ram)
        if self.dtype is not None:
            check_choice("dtype", self.dtype, DTYPES)
        import torch

        from ..base.devices import choose_device, compute_dtype
        from ..distributed.joining import local_device
        from .context import Context

        device = local_device(choose_device(self.device or os.environ.get(DEVICE_VARIABLE) or None), info)
        dtype = getattr(torch, self.dtype) if self.dtype else compute_dtype(device)
        return Context(device, dtype, weight_budget=budget, ram_budget=ram)


def _embedding_folders(given: AnyPath | Sequence[AnyPath] | None) -> tuple[Path, ...]:
    if given is None:
        return ()
    folders = tuple(map(user_path, given if isinstance(given, list | tuple) else [cast(AnyPath, given)]))
    for folder in folders:
        if not folder.is_dir():
            problem = "is a file" if folder.exists() else "does not exist"
            raise H3Error(f"--embeddings names {folder}, which {problem}. Name the folder that holds them.")
    return folders


def _bytes(flag: str, gigabytes: float | None) -> int | None:
    if gigabytes is not None and not 0 <= number(flag, gigabytes) < 1e6:
        raise H3Error(f"{flag} is {gigabytes:g}. Give a size in GB; 0 keeps no block there.")
    return None if gigabytes is None else int(gigabytes * 1e9)
