"""The flags that add LoRAs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import H3Error
from ..files import user_path
from .console import Console

if TYPE_CHECKING:
    from ..lora.stack import LoraStack
    from ..models.dit import DiTConfig


def add_lora_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--lora",
        type=_file_and_strength,
        action="append",
        default=[],
        metavar="F[:STRENGTH]",
        help="a LoRA, at strength 1 unless given; repeat it to stack several",
    )
    add(
        "--lora-time-embedding",
        type=user_path,
        metavar="F",
        help="for a LoRA's AdaLN keys on a pruned model: h3_silu_temb_grid.safetensors, or an unpruned model",
    )
    add("--lora-skip-adaln", action="store_true", help="leave out AdaLN keys that the model cannot take")


def lora_files(options: Namespace) -> list[Path]:
    """The files that these flags read, which no output may replace."""
    paths = [*(path for path, _ in options.lora), options.lora_time_embedding]
    return [path for path in paths if path is not None]


def open_loras(options: Namespace, config: "DiTConfig", console: Console) -> "LoraStack":
    """Checked against the model from their headers. Their weights wait for `LoraStack.load`."""
    from ..lora.stack import Base, LoraChoice, LoraStack, open_stack
    from ..models.dit import DiT
    from ..models.empty import without_weights

    if not options.lora:
        if options.lora_time_embedding or options.lora_skip_adaln:
            raise H3Error("--lora-time-embedding and --lora-skip-adaln do nothing without --lora. Name a LoRA.")
        return LoraStack()
    embedding, skip = options.lora_time_embedding, options.lora_skip_adaln
    choices = [LoraChoice(path, strength, embedding, skip) for path, strength in options.lora]
    with without_weights():
        base = Base.of(DiT(config))
    stack = open_stack(choices, base)
    for line in stack.notes():
        console.note(line)
    return stack


def _file_and_strength(text: str) -> tuple[Path, float]:
    """Only a number after the last colon is a strength, which leaves a Windows drive alone."""
    name, _, strength = text.rpartition(":")
    try:
        return (user_path(name), float(strength)) if name else (user_path(text), 1.0)
    except ValueError:
        return user_path(text), 1.0
