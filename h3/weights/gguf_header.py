"""The header of a GGUF file, read by the `gguf` package. The file is mapped only while that lasts."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from ..base.reporting import H3Error

MAGIC = b"GGUF"

_VERSIONS = 2, 3
_TRUE_SHAPE = "comfy.gguf.orig_shape."  # before the name of a tensor that was reshaped to whole blocks
_PEEK_BYTES = 1 << 16


class GgufTensor(NamedTuple):
    type: str  # as the package names it: F16, Q4_K and so on
    shape: tuple[int, ...]
    offset: int


def read_gguf_header(path: Path) -> tuple[dict[str, GgufTensor], dict[str, str]]:
    """Reads a GGUF file's list of tensors, and the metadata that is text. The data may be truncated."""
    with path.open("rb") as file:
        start = file.read(_PEEK_BYTES)
    if b"tokenizer.ggml." in start:  # told first, since the package takes seconds over a vocabulary
        raise H3Error(
            f"{path} is a language model in GGUF, and H3 Pack reads only diffusion models in that format. Use "
            "a .safetensors text encoder, or in ComfyUI the ComfyUI-GGUF pack's CLIP, which the H3 nodes take."
        )
    if find_spec("gguf") is None:
        raise H3Error(
            f"{path} is a GGUF file, which needs one more package: {sys.executable} -m pip install gguf"
        )
    version = int.from_bytes(start[4:8], "little")
    if len(start) >= 8 and version not in _VERSIONS:
        raise H3Error(f"{path} is GGUF of version {version}, and H3 Pack reads 2 and 3. Use another file.")
    try:
        return _parsed(path)
    except (ValueError, IndexError, KeyError, TypeError, OverflowError):
        pass  # raised outside, where no traceback keeps the file mapped
    raise H3Error(f"{path} has a damaged header. Download it again.")


def _parsed(path: Path) -> tuple[dict[str, GgufTensor], dict[str, str]]:
    import gguf

    class Reader(gguf.GGUFReader):
        def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
            """Only lists the tensors: the package's own method fails on a truncated file or a newer type."""
            self.listed = fields

    reader, entries = Reader(path), {}
    types = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
    for field in reader.listed:
        *_, sides, (kind,), (offset,) = field.parts
        true_shape = reader.get_field(_TRUE_SHAPE + field.name)
        shape = [true_shape.parts[at][0] for at in true_shape.data] if true_shape else sides.tolist()[::-1]
        name = types.get(int(kind), f"GGUF's type {kind}")
        entries[field.name] = GgufTensor(name, tuple(map(int, shape)), int(reader.data_offset) + int(offset))
    texts = (field for field in reader.fields.values() if field.types == [gguf.GGUFValueType.STRING])
    return entries, {field.name: field.parts[-1].tobytes().decode(errors="replace") for field in texts}
