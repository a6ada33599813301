"""The report of `h3 inspect` on a LoRA file. No weights are read."""

from pathlib import Path
from typing import Any

from .files import open_lora


def describe_lora(path: Path) -> dict[str, Any]:
    return open_lora(path).describe() | {"path": str(path), "problems": []}
