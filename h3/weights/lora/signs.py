"""Telling which partition a LoRA was trained on, from its name, metadata and keys. Its updates never tell."""

from collections.abc import Iterator

from ..partition import Partition, PartitionSigns, tell_partition
from ..tensor_files import TensorFiles
from .keys import TABLE

# musubi-tuner's, ai-toolkit's, and those that converters write.
_METADATA = "ss_h3_training_mode", "ss_base_model_version", "training_mode", "partition", "source"
_REFERENCE_PART = "transformer_ref"
_MOST_TABLE_BYTES = 2**20


def lora_partition(files: TensorFiles) -> PartitionSigns:
    return PartitionSigns(files.path.name, tuple(dict.fromkeys(_signs(files))))


def mismatch(lora: PartitionSigns, model: PartitionSigns) -> list[str]:
    """Returns a note if a LoRA is for the other partition. It runs there, and some are used so on purpose."""
    if lora.known is None or model.known is None or lora.known is model.known:
        return []
    return [
        f"{lora.model} was made for {lora.known} ({lora}), but the model is {model.known}. It is applied, and "
        f"may work poorly: use its {model.known} version if there is one."
    ]


def _signs(files: TensorFiles) -> Iterator[tuple[str, Partition]]:
    for name, tensor in files.tensors.items():
        if name.endswith(TABLE) and tensor.size <= _MOST_TABLE_BYTES:
            yield from tell_partition(table=tensor.read()).signs
        elif name.startswith(f"{_REFERENCE_PART}."):
            yield "prefix", Partition.REF2VA
    for key in _METADATA:
        yield from (("metadata", partition) for partition in _named_in(files.metadata.get(key, "")))
    yield from (("name", partition) for partition in _named_in(files.path.name))


def _named_in(text: str) -> list[Partition]:
    """Lists the partitions that a text names. Turbo LoRAs drop the last letter, as in `fl2v`."""
    text = text.lower().replace(_REFERENCE_PART, Partition.REF2VA.value)
    return [partition for partition in Partition if partition.value.removesuffix("a") in text]
