"""The command-line flags that pick the model's weights, and the device that they run on."""

from argparse import ArgumentParser, Namespace

from ..base.files import user_path
from ..pipeline.model_options import DEVICE_VARIABLE, DTYPES, ModelOptions
from ..weights.kinds import PARTS, QKV_ORDERS


def add_model_flags(parser: ArgumentParser, has_prompts: bool = True) -> None:
    add = parser.add_argument
    add(
        "--model",
        type=user_path,
        required=True,
        metavar="DIR",
        help="a checkpoint folder, or ComfyUI's models folder",
    )
    for kind in PARTS:
        add(kind.flag, type=user_path, metavar="F", help=f"the {kind}: a path, or its name in ComfyUI")
    if has_prompts:
        add(
            "--embeddings",
            type=user_path,
            metavar="DIR",
            help="the files for embedding:NAME in a prompt; default: embeddings/ in --model",
        )
    add_reading_flags(parser)
    add(
        "--weight-memory",
        type=float,
        metavar="GB",
        help="the most weights to keep on the device; default: all that fit",
    )
    add("--device", help=f"cpu, cuda, cuda:N or mps; default: {DEVICE_VARIABLE}, else the best there is")
    add("--dtype", choices=DTYPES, help="default: bfloat16 where the device has it")


def add_reading_flags(parser: ArgumentParser) -> None:
    """Adds the flags for what a weight file cannot say for itself: its tokenizer and its QKV order."""
    add = parser.add_argument
    add("--tokenizer", type=user_path, metavar="DIR", help="default: the checkpoint's, else ComfyUI's")
    add(
        "--qkv-order",
        choices=QKV_ORDERS,
        help="default: per-head for original shards, else stacked",
    )


def add_hybrid_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--allow-hybrid", action="store_true", help="use FL2VA weights with references, or Ref2VA without"
    )


def add_devices_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--devices", type=int, default=1, metavar="N", help="GPUs of this machine to use; default %(default)s"
    )


def read_model_options(options: Namespace) -> ModelOptions:
    """Builds the `ModelOptions` from whichever model flags the command has."""
    return ModelOptions(
        **{name: value for name, value in vars(options).items() if name in ModelOptions._fields}
    )
