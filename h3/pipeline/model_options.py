"""The options for which weights to run, and where. They need no torch, and are JSON for a child process."""

import os
import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ..base.files import AnyPath, user_path
from ..base.options import Options, argument, option
from ..base.reporting import H3Error
from ..distributed.rank_info import ALONE, MOST_DEVICES, RankInfo, check_devices
from ..weights.kinds import PARTS, QKV_ORDERS, Kind, QkvOrder

if TYPE_CHECKING:
    from ..weights.folders import CheckpointFolder
    from .context import Context

DEVICE_VARIABLE = "H3_DEVICE"
STATE_DIR_VARIABLE = "H3_STATE_DIR"
DTYPES = "bfloat16", "float32"


def _part(kind: Kind) -> Any:
    return option(None, f"the {kind}: a path, or its name in ComfyUI")


@dataclass(frozen=True)
class ModelOptions(Options):
    """The choice of model files, LoRAs, devices and memory."""

    model: AnyPath = argument("a checkpoint folder, or ComfyUI's models folder", flag="--model", metavar="DIR")
    _: KW_ONLY
    dit: AnyPath | None = _part(Kind.DIT)
    text_encoder: AnyPath | None = _part(Kind.TEXT_ENCODER)
    video_vae: AnyPath | None = _part(Kind.VIDEO_VAE)
    audio_vae: AnyPath | None = _part(Kind.AUDIO_VAE)
    tokenizer: AnyPath | None = option(None, "in place of the checkpoint's, or else ComfyUI's", metavar="DIR")
    embeddings: AnyPath | Sequence[AnyPath] | None = option(
        None, "the files for embedding:NAME in a prompt, by default embeddings/ in the model", metavar="DIR"
    )
    qkv_order: QkvOrder | None = option(
        None,
        "for a conversion that makes noise; by default per-head for original shards, else stacked",
        choices=QKV_ORDERS,
        title="QKV order",
    )
    loras: Sequence[AnyPath | tuple[AnyPath, float] | tuple[AnyPath, float, QkvOrder | None]] = option(
        (),
        "each a path or a name in ComfyUI's loras folder: alone, as `(name, strength)` or as "
        "`(name, strength, qkv_order)`",
        kind=list,
    )
    lora_time_embedding: AnyPath | None = option(
        None, "for a LoRA's AdaLN keys on a pruned model: h3_silu_temb_grid.safetensors, or an unpruned model"
    )
    lora_skip_adaln: bool = option(False, "leave out a LoRA's AdaLN keys that the model cannot take")
    device: object = option(
        None, f"cpu, cuda, cuda:N or mps; by default {DEVICE_VARIABLE}, else the best there is", kind=str
    )
    devices: int = option(
        1,
        "how many GPUs of this machine to use, from that one on",
        range=(1, MOST_DEVICES),
        check=check_devices,
    )
    dtype: object = option(None, "the precision, by default bfloat16 where the device has it", choices=DTYPES)
    weight_memory: float | None = option(
        None, "the most GB of weights to keep on the device, by default all that fit", metavar="GB"
    )
    weight_ram: float | None = option(
        None,
        "the most GB of RAM for the weights that are not on the device, by default all that fit",
        metavar="GB",
    )

    def __post_init__(self) -> None:
        for name in "device", "dtype":  # they may be PyTorch's own objects
            if getattr(self, name) is not None:
                object.__setattr__(self, name, str(getattr(self, name)).removeprefix("torch."))
        super().__post_init__()

    @property
    def picked(self) -> dict[Kind, Path]:
        """The files that were named for single parts of the model."""
        paths = {kind: getattr(self, kind.value) for kind in PARTS}
        return {kind: user_path(path) for kind, path in paths.items() if path is not None}

    def anchored(self) -> "ModelOptions":
        """Returns the options with existing paths made absolute, so that a change of directory does no harm."""

        def anchor(given: Any) -> Any:
            if isinstance(given, list | tuple):
                return [anchor(item) for item in given]
            is_path = isinstance(given, str | os.PathLike) and user_path(given).exists()
            return user_path(given).absolute() if is_path else given

        names = "model", "tokenizer", "embeddings", *(kind.value for kind in PARTS)
        return replace(ModelOptions.among(vars(self)), **{name: anchor(getattr(self, name)) for name in names})

    def open_folder(self) -> "CheckpointFolder":
        root = user_path(self.model)
        if not root.is_dir():
            problem = "is a file" if root.exists() else "does not exist"
            raise H3Error(
                f"The model folder {root} {problem}. Name the folder that holds transformer/, or "
                f"ComfyUI's models folder. {Kind.DIT.flag} picks a single file."
            )
        embeddings = _embedding_folders(self.embeddings)
        from ..weights.folders import CheckpointFolder

        tokenizer = None if self.tokenizer is None else user_path(self.tokenizer)
        return CheckpointFolder(root, self.picked, tokenizer, self.qkv_order, embeddings)

    def open_context(self, info: RankInfo = ALONE) -> "Context":
        """Returns a context with the device, precision and memory budgets settled. It reports to nobody yet."""
        budget, ram = _bytes("--weight-memory", self.weight_memory), _bytes("--weight-ram", self.weight_ram)
        import torch

        from ..base.devices import choose_device, compute_dtype
        from ..distributed.joining import local_device
        from ..distributed.ranks import Ranks
        from .context import Context

        first = choose_device(str(self.device or os.environ.get(DEVICE_VARIABLE, "")) or None)
        device = local_device(first, info._replace(local_world_size=max(self.devices, info.local_world_size)))
        dtype = getattr(torch, str(self.dtype)) if self.dtype else compute_dtype(device)
        # A rank that works alone still shares the machine's RAM. Joined ranks get theirs once they have met.
        ranks = Ranks(info) if info.world_size == 1 else Ranks()
        return Context(device, dtype, weight_budget=budget, ram_budget=ram, ranks=ranks)


@dataclass(frozen=True, kw_only=True)
class PipelineOptions(ModelOptions):
    """The options of a pipeline: its model, and what it keeps between calls."""

    keep_models: bool = option(True, "keep the networks between calls, as memory allows", flag=None)
    state_dir: AnyPath | None = option(
        None,
        "where steps and encoded prompts are kept, by default your cache folder",
        metavar="DIR",
        excludes="state",
    )
    resume: bool = option(True, "keep steps and prompts on disk to go on from", excludes="state")

    def state_folder(self) -> Path | None:
        """Returns the store's folder, by default in the system's folder for caches, or None to keep nothing."""
        if not self.resume:
            return None
        if named := self.state_dir or os.environ.get(STATE_DIR_VARIABLE):
            return user_path(named)
        variable, usual = {
            "win32": ("LOCALAPPDATA", "AppData/Local"),
            "darwin": ("XDG_CACHE_HOME", "Library/Caches"),
        }.get(sys.platform, ("XDG_CACHE_HOME", ".cache"))
        return Path(os.environ.get(variable) or Path.home() / usual) / "h3pack"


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
    if gigabytes is not None and not 0 <= gigabytes < 1e6:
        raise H3Error(f"{flag} is {gigabytes:g}. Give a size in GB; 0 keeps no block there.")
    return None if gigabytes is None else int(gigabytes * 1e9)
