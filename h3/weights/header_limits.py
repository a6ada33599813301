"""The limits on what a model file's header may claim, so that a damaged one is refused at once.

Each is far above any real file. Below them, the time and memory to open a file grow linearly.
"""

import json
from pathlib import Path
from typing import Any

from ..base.reporting import H3Error

MAX_HEADER_BYTES = 100_000_000  # as in the safetensors package
MAX_ENTRIES = 100_000  # tensors, or keys of metadata. H3's files have up to 2,054 tensors
MAX_NAME_LENGTH = 1_000
MAX_DIMENSIONS = 8
MAX_TENSOR_VALUES = 10**12
MAX_ARRAY_VALUES = 1_000_000  # in all of a GGUF file's metadata. Qwen's vocabulary takes about 460,000
MAX_INNER_ARRAYS = 10_000  # arrays inside those arrays
MAX_NESTING = 32
MAX_BLOCKS = 1_000  # of a network


def damaged(path: Path, cause: str = "") -> H3Error:
    """Builds the error for a header that cannot be right."""
    if cause:
        return H3Error(f"{path} has a damaged header: {cause}. Download it again.")
    return H3Error(f"{path} has a damaged header. Download it again.")


def check_limit(path: Path, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise damaged(path, f"it claims over {limit:,} {what}, which is H3 Pack's limit")


def parse_json(text: str | bytes) -> Any:
    """Parses JSON from a model's files. It raises `ValueError` for one too deep to copy, print or digest."""
    too_deep = ValueError(f"it is nested over {MAX_NESTING} deep")
    try:
        content = json.loads(text)
    except RecursionError:
        raise too_deep from None
    level = [content]
    for _ in range(MAX_NESTING + 1):
        tables = [value.values() for value in level if isinstance(value, dict)]
        lists = [value for value in level if isinstance(value, list)]
        if not tables and not lists:
            return content
        level = [value for values in (*tables, *lists) for value in values]
    raise too_deep
