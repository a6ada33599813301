"""Model files as headers that can be edited freely: the seeds and changes for `fuzz.py`, and for tests.

A file is written only as far as its last given bytes. The rest is zeros, which the reader of it appends.
"""

import json
import math
import struct
from contextlib import suppress
from dataclasses import dataclass, field, replace

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.models.quant.encodings import ENCODINGS
from comfyui_h3.h3.models.quant.gguf_blocks import BLOCK_TYPES
from comfyui_h3.h3.weights.kinds import Layout
from comfyui_h3.h3.weights.tensor_files import DTYPES, read_header
from comfyui_h3.h3.weights.tiny import write_tiny

GGUF_TYPES = {"F32": 0, "F16": 1, "I8": 24, "I16": 25, "I32": 26, "I64": 27, "F64": 28, "BF16": 30}
GGUF_TYPES |= {"Q4_0": 2, "Q4_1": 3, "Q5_0": 6, "Q5_1": 7, "Q8_0": 8, "IQ4_NL": 20, "IQ4_XS": 23}
GGUF_TYPES |= {f"Q{bits}_K": 8 + bits for bits in range(2, 7)}
_DTYPE_NAMES = {dtype: name for name, dtype in reversed(DTYPES.items())}
_READ_ON_OPENING = "comfy_quant", "latents_mean", "latents_std"

_SIDES = [0, 1, 2, 3, 16, 24, 32, 96, 192, 256, 1025, 2**20, 2**31, 2**40, 2**63]
_VALUES = [None, True, -1, 0.5, 1e-320, 1e29, math.inf, math.nan, 10**9, 10**400, "", "x", "true", "\ud800"]
_VALUES += [[], {}, [[]], [1, 2, 2], [0] * 9999, {"x": 1}, json.loads("[" * 400 + "]" * 400), *_SIDES]
# What the pack, or a library behind it, looks for in metadata and in the JSON there.
_KEYS = """alpha alpha_pattern attn_implementation config convrot convrot_groupsize decoder_attention_head_dim
    decoder_num_layers decoder_rope_dim_ratio deepstack_visual_indexes depth dtype format group_size
    h3_pack_settings h3_t1_direct h3_t1_output_slice hidden_act layers lora_adapter_metadata lora_alpha norm_eps
    norm_num_groups num_attention_heads num_hidden_layers num_labels num_layers params _quantization_metadata r
    rank_pattern rope_freq_dim rope_parameters rope_theta source swiglu_gate_first transformer""".split()  # noqa: SIM905
_ENDINGS = """weight bias weight_scale comfy_quant input_scale pre_quant_scale weight_g alpha lora_A.weight
    lora_B.default.weight lora_up.weight lokr_w1 lokr_w2_b hada_w1_a dora_scale diff diff_b set_weight set_bias
    reshape_weight bias.lora_up.weight oft_blocks qweight adaln_t_table""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Entry:
    dtype: str
    shape: tuple[int, ...]
    data: bytes = b""  # what it starts with

    @property
    def size(self):
        if self.dtype in BLOCK_TYPES:
            return math.prod(self.shape) * BLOCK_TYPES[self.dtype].size // BLOCK_TYPES[self.dtype].weights
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Header:
    tensors: dict[str, Entry]
    metadata: dict[str, str] = field(default_factory=dict)

    def holding(self, tensors, **metadata):
        return Header(self.tensors | tensors, self.metadata | metadata)


def json_entry(content):
    data = json.dumps(content).encode()
    return Entry("U8", (len(data),), data)


def as_safetensors(header):
    offsets, data = _laid_out(header)
    table = {"__metadata__": header.metadata}
    for name, offset in offsets.items():
        entry = header.tensors[name]
        table[name] = {
            "dtype": entry.dtype,
            "shape": entry.shape,
            "data_offsets": [offset, offset + entry.size],
        }
    return gguf_string(json.dumps(table, separators=(",", ":"))) + data  # which has the same prefix


def as_gguf(header):
    offsets, data = _laid_out(header)
    metadata = [gguf_key(key, 8) + gguf_string(text) for key, text in header.metadata.items()]
    metadata.append(gguf_key("general.alignment", 4) + struct.pack("<I", 32))
    metadata.append(gguf_key("general.tags", 9) + struct.pack("<IQIQ", 9, 1, 8, 1) + gguf_string("video"))
    tensors = []
    for name, offset in offsets.items():
        entry = header.tensors[name]
        sides = entry.shape[::-1]
        if len(sides) > 4:
            shape = struct.pack(f"<IQ{len(sides)}Q", 10, len(sides), *entry.shape)
            metadata.append(gguf_key(f"comfy.gguf.orig_shape.{name}", 9) + shape)
            sides = (math.prod(sides) % 2**64,)
        kind = GGUF_TYPES.get(entry.dtype, GGUF_TYPES["I8"])
        fields = struct.pack(f"<I{len(sides)}QIQ", len(sides), *sides, kind, offset % 2**64)
        tensors.append(gguf_string(name) + fields)
    start = gguf_start(len(tensors), len(metadata)) + b"".join(metadata + tensors)
    return start + bytes(-len(start) % 32) + data


FORMATS = {"gguf": as_gguf, "safetensors": as_safetensors}


def gguf_start(tensors, keys):
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, keys)


def gguf_string(text):
    data = text.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data


def gguf_key(key, kind):
    return gguf_string(key) + struct.pack("<I", kind)


def _laid_out(header):
    """Gives each tensor its offset, and returns those with the data. Small tensors with data come first."""
    offsets, data, end = {}, b"", 0
    for name, entry in sorted(header.tensors.items(), key=lambda item: (not item[1].data, item[1].size)):
        offsets[name] = end
        if entry.data and end < 1 << 16:
            data = data.ljust(end, b"\0") + entry.data[: entry.size]
        end += entry.size
    return offsets, data


def header_of(path):
    """Reads a file's header, with the data of the few tensors that the pack reads on opening it."""
    files, tensors = read_header(path), {}
    for name, stored in files.tensors.items():
        data = b""
        if name.endswith(_READ_ON_OPENING) and stored.size < 1 << 16:
            with path.open("rb") as file:
                file.seek(min(stored.offset, path.stat().st_size))
                data = file.read(stored.size)
        tensors[name] = Entry(stored.block_type or _DTYPE_NAMES[stored.dtype], stored.shape, data)
    return Header(tensors, files.metadata)


def parsed(path, data):
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    with suppress(H3Error):
        return header_of(path)
    return None


def seeds(folder, format):
    """Makes a sound header of every kind that `h3 inspect` knows, and puts a tokenizer in `folder`."""
    write_tiny(comfy := folder / "comfy", layout=Layout.COMFY)
    write_tiny(diffusers := folder / "diffusers")
    if not (folder / "h3_tokenizer").exists():
        (folder / "h3_tokenizer").symlink_to(comfy.absolute() / "text_encoders/h3_tokenizer")
    headers = {path.stem: header_of(path) for path in comfy.rglob("*.safetensors") if "ref2" not in path.name}
    config = json.dumps({"transformer": json.loads((diffusers / "transformer/config.json").read_bytes())})
    tensors = header_of(diffusers / "transformer/diffusion_pytorch_model.safetensors").tensors
    headers["diffusers"] = Header(tensors, {"config": config})
    dit = headers["minimax_h3_fl2va_tiny"]
    pruned = {name: entry for name, entry in dit.tensors.items() if not name.startswith("time_embedder.")}
    headers["pruned"] = Header(pruned | {"adaln_t_table": Entry("F32", (1025, 16))}, {"config": "{}"})
    headers["heads"] = with_step_heads(dit)
    if format == "gguf":
        headers["quantised"] = _in_blocks(headers["heads"])
    else:
        headers["quantised"] = with_int8(
            with_int8(headers["heads"], "blocks.0.mlp.fc1"), "final_layer.video_out"
        )
    headers["embedding"] = Header({"qwen3vl_32b": Entry("BF16", (3, 5120))})
    return headers | _loras()


def with_step_heads(dit):
    heads = {}
    for name, entry in dit.tensors.items():
        if name.startswith(("final_layer.video_out", "final_layer.audio_out")):
            heads[name] = replace(entry, shape=(2 * entry.shape[0], *entry.shape[1:]))
    return dit.holding(heads)


def with_int8(dit, layer, **description):
    shape = dit.tensors[f"{layer}.weight"].shape
    parts = {
        "weight": Entry("I8", shape),
        "weight_scale": Entry("F32", (shape[0], 1)),
        "comfy_quant": json_entry({"format": "int8_tensorwise"} | description),
    }
    return dit.holding({f"{layer}.{part}": entry for part, entry in parts.items()})


def _in_blocks(dit):
    whole = [name for name, entry in dit.tensors.items() if math.prod(entry.shape) % 256 == 0]
    types = list(BLOCK_TYPES)
    blocks = {name: Entry(types[at % len(types)], dit.tensors[name].shape) for at, name in enumerate(whole)}
    return dit.holding(blocks | {"final_layer.video_out.weight": Entry("Q8_0", (192, 64))})


def _loras():
    kinds = {
        "lora": {"lora_A.weight": (2, 64), "lora_B.weight": (384, 2), "alpha": (), "dora_scale": (384, 1)},
        "lokr": {"lokr_w1": (4, 4), "lokr_w2_a": (96, 2), "lokr_w2_b": (2, 16)},
        "loha": {"hada_w1_a": (384, 2), "hada_w1_b": (2, 64), "hada_w2_a": (384, 2), "hada_w2_b": (2, 64)},
        "diff": {"diff": (384, 64), "diff_b": (384,)},
    }
    alphas = {
        "lora": {"lora_adapter_metadata": json.dumps({"lora_alpha": 4, "alpha_pattern": {"fc1": 2}})},
        "lokr": {"lora_adapter_metadata": json.dumps({"alpha": 4, "r": 2, "rank_pattern": {}})},
        "loha": {"alpha": "8"},
    }
    loras = {}
    for kind, shapes in kinds.items():
        layer = "final_layer.video_out" if kind == "diff" else "blocks.0.attn.qkv_proj"
        tensors = {f"diffusion_model.{layer}.{role}": Entry("F16", shape) for role, shape in shapes.items()}
        loras[kind] = Header(tensors | {"adaln_t_table": Entry("F32", (4, 8))}, alphas.get(kind, {}))
    return loras


def changed(header, rng):
    """Makes one random change to a header's metadata, or to a tensor's name, type, shape or JSON."""
    tensors, metadata = dict(header.tensors), dict(header.metadata)
    if not tensors or rng.random() < 0.35:
        key = rng.choice(list(metadata) if metadata and rng.random() < 0.8 else _KEYS)
        metadata[key] = json.dumps(_changed_json(metadata.get(key, "{}"), rng))
        return Header(tensors, metadata)
    read = [name for name, entry in tensors.items() if entry.data]
    name = rng.choice(read if read and rng.random() < 0.3 else list(tensors))
    entry = tensors.pop(name)
    match rng.choice(["drop", "rename", "type", "side", "sides", "shape", "json"]):
        case "rename":
            tensors[f"{name.rpartition('.')[0]}.{rng.choice(_ENDINGS)}"] = entry
        case "type":
            tensors[name] = replace(entry, dtype=rng.choice([*DTYPES, *BLOCK_TYPES]))
        case "side":
            shape = list(entry.shape) or [1]
            shape[rng.randrange(len(shape))] = rng.choice(_SIDES)
            tensors[name] = replace(entry, shape=tuple(shape))
        case "sides":  # in all tensors at once, so that they still fit each other
            new = {rng.choice(entry.shape or [1]): rng.choice(_SIDES)}
            for other, each in header.tensors.items():
                tensors[other] = replace(each, shape=tuple(new.get(side, side) for side in each.shape))
        case "shape":
            tensors[name] = replace(entry, shape=tuple(rng.choices(_SIDES[:8], k=rng.randrange(6))))
        case "json":
            marker = f"{name.rpartition('.')[0]}.comfy_quant"
            description = _changed_json(entry.data or json.dumps({"format": rng.choice(list(ENCODINGS))}), rng)
            tensors |= {name: entry} | {marker: json_entry(description)}
    return Header(tensors, metadata)


def _changed_json(text, rng):
    """Sets one value somewhere in a JSON text, and returns the whole as parsed."""
    try:
        root = table = json.loads(text)
    except (ValueError, RecursionError):
        return rng.choice(_VALUES)
    if not isinstance(root, dict) or rng.random() < 0.1:
        return rng.choice(_VALUES)
    while True:
        inner = [value for value in table.values() if isinstance(value, dict)]
        if not inner or rng.random() < 0.2:
            break
        table = rng.choice(inner)
    key = rng.choice(list(table) if table and rng.random() < 0.5 else _KEYS)
    table[key] = rng.choice(list(ENCODINGS) if key == "format" else _VALUES)
    return root
