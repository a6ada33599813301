"""The command-line flags that add LoRAs."""

from argparse import ArgumentParser
from pathlib import Path

from ..base.files import user_path


def add_lora_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--lora",
        type=_file_and_strength,
        action="append",
        dest="loras",
        default=[],
        metavar="F[:STRENGTH]",
        help="a path or its name in ComfyUI, at strength 1 unless given; repeat it to stack several",
    )
    add(
        "--lora-time-embedding",
        type=user_path,
        metavar="F",
        help="for a LoRA's AdaLN keys on a pruned model: h3_silu_temb_grid.safetensors, or an unpruned model",
    )
    add("--lora-skip-adaln", action="store_true", help="leave out AdaLN keys that the model cannot take")


def _file_and_strength(text: str) -> tuple[Path, float]:
    """Parses a --lora value into its path and its strength.

    Only a number after the last colon is a strength, which leaves a Windows drive alone.
    """
    name, _, strength = text.rpartition(":")
    try:
        name, number = (name, float(strength)) if name else (text, 1.0)
    except ValueError:
        name, number = text, 1.0
    return user_path(name), number
