"""A header that claims the impossible is refused at once, and what fuzzing found stays mended."""

import cProfile
import json
import math
import os
import struct
import tracemalloc

import pytest
import torch

from comfyui_h3.h3.weights import gguf_header, tensor_files
from comfyui_h3.h3.weights.opening import open_dit, open_qwen
from comfyui_h3.h3.weights.tensor_files import open_file, read_header
from comfyui_h3.harness.fuzz_headers import (
    FORMATS,
    Entry,
    Header,
    as_safetensors,
    gguf_key,
    gguf_start,
    gguf_string,
    header_of,
    json_entry,
    with_int8,
    with_step_heads,
)
from support import model_files as files
from support.command import h3, refusal

pytest.importorskip("gguf")

BYTE = Entry("I8", (1,))
LAYER = "blocks.0.mlp.fc1"
LORA = Header({f"{LAYER}.lora_A.weight": Entry("F16", (2, 64)), f"{LAYER}.lora_B.weight": Entry("F16", (8, 2))})


@pytest.fixture
def write(tmp_path):
    def write(content, format="safetensors"):
        """Writes bytes as they are, and a header with zeros for its data."""
        path = tmp_path / f"model.{format}"
        path.write_bytes(content if isinstance(content, bytes) else FORMATS[format](content))
        if isinstance(content, Header):
            os.truncate(path, path.stat().st_size + sum(entry.size for entry in content.tensors.values()))
        return path

    return write


def array(kind, count):
    return struct.pack("<IQ", kind, count)


def with_array(content, key="general.tags"):
    return gguf_start(0, 1) + gguf_key(key, 9) + content


def gguf_tensor(name, side=8, offset=0):
    return gguf_string(name) + struct.pack("<IQIQ", 1, side, 0, offset)


def table(**entries):
    """A safetensors file of these entries, each as what differs from a sound one."""
    sound = {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}
    return gguf_string(json.dumps({name: sound | entry for name, entry in entries.items()})) + bytes(8)


GGUF_FILES = {
    "2^40 values": (with_array(array(0, 2**40)).ljust(65, b"\0"), "over 1,000,000 values"),
    "2^40 strings": (with_array(array(8, 2**40)), "over 1,000,000 values"),
    "arrays that add up": (with_array(array(9, 2) + array(8, 999_999)), "over 1,000,000 values"),
    "many arrays": (with_array(array(9, 500_000)), "over 10,000 arrays"),
    "a word past the end": (with_array(array(8, 2) + struct.pack("<Q", 99)), "ends inside it"),
    "an endless word": (with_array(array(8, 2) + b"\xff" * 8), "over 100,000,000 bytes"),
    "5,000 deep": (with_array(array(9, 1) * 5000 + array(0, 0)), "over 32 arrays"),
    "more than the file": (with_array(array(12, 900_000)), "ends inside it"),
    "a long string": (gguf_start(0, 1) + struct.pack("<Q", 2**40), "over 100,000,000 bytes"),
    "a string past the end": (gguf_start(0, 1) + struct.pack("<Q", 9 * 10**7), "ends inside it"),
    "tensors": (gguf_start(2**40, 0), "over 100,000 tensors"),
    "keys": (gguf_start(0, 2**40), "over 100,000 keys"),
    "dimensions": (gguf_start(1, 0) + gguf_string("a") + b"\xff" * 4, "over 8 dimensions"),
    "a type of value": (gguf_start(0, 1) + gguf_key("a", 13), "of type 13"),
    "alignment": (gguf_start(0, 1) + gguf_key("general.alignment", 4) + bytes(4), "power of two"),
    "a key twice": (gguf_start(0, 2) + (gguf_key("a", 0) + b"\0") * 2, "sets a twice"),
    "a tensor twice": (gguf_start(2, 0) + gguf_tensor("a") + gguf_tensor("a", offset=32), "lists a twice"),
    "shared data": (gguf_start(2, 0) + gguf_tensor("a") + gguf_tensor("b", offset=16), "a and b overlap"),
    "another original size": (
        gguf_start(1, 1)
        + gguf_key("comfy.gguf.orig_shape.a", 9)
        + array(5, 2)
        + struct.pack("<2i", 2, 3)
        + gguf_tensor("a"),
        "original shape of a",
    ),
}
SAFETENSORS_FILES = {
    "shared data": (table(a={}, b={"data_offsets": [2, 6]}), "a and b overlap"),
    "true for a side": (table(a={"shape": [True, 4]}), "damaged header"),
    "an endless offset": (table(a={"data_offsets": [10**400, math.inf]}), "damaged header"),
    "5,000 deep": (gguf_string('{"a":' + "[" * 5000 + "]" * 5000 + "}"), "damaged header"),
}


@pytest.mark.parametrize("case", GGUF_FILES)
def test_a_gguf_header_is_refused_before_its_claims_cost_anything(write, case):
    content, cause = GGUF_FILES[case]
    path = write(content, "gguf")
    message = refusal("inspect", path)
    assert str(path) in message and cause in message
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            read_header(path)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("case", SAFETENSORS_FILES)
def test_a_damaged_safetensors_header(write, case):
    content, cause = SAFETENSORS_FILES[case]
    assert cause in refusal("inspect", write(content))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"lora_" * 201: BYTE}, "over 1,000 characters"),
        ({"a": Entry("I8", (1,) * 9)}, "damaged header"),
        ({"a": Entry("F32", (2**40, 2**40, 0))}, "over 1,000,000,000,000 values"),
    ],
)
def test_the_limits_on_a_tensor(write, format, tensors, cause):
    assert cause in refusal("inspect", write(Header(tensors), format))


def test_the_limit_on_a_safetensors_files_entries(write, monkeypatch):
    monkeypatch.setattr(tensor_files, "MAX_ENTRIES", 2)
    assert len(open_file(write(Header(dict.fromkeys("ab", BYTE)))).tensors) == 2
    assert "over 2 tensors" in refusal("inspect", write(Header(dict.fromkeys("abc", BYTE))))
    assert "over 2 keys" in refusal("inspect", write(Header({}, dict.fromkeys("abc", ""))))


def test_qwens_vocabulary_is_within_the_limits_and_its_words_are_not_read(write, monkeypatch):
    """The vocabulary comes late here, after a long licence, so only the tensors tell what the file is."""
    words = array(8, 152_000) + gguf_string("kite") * 152_000
    metadata = [
        gguf_key("general.license", 8) + gguf_string("x" * 70_000),
        gguf_key("tokenizer.ggml.tokens", 9) + words,
        gguf_key("tokenizer.ggml.merges", 9) + words,
        gguf_key("tokenizer.ggml.token_type", 9) + array(5, 152_000) + bytes(4 * 152_000),
    ]
    header = gguf_start(1, len(metadata)) + b"".join(metadata) + gguf_tensor("token_embd.weight")
    taken, take = [], gguf_header._Reader.take
    monkeypatch.setattr(gguf_header._Reader, "take", lambda self, n: taken.append(n) or take(self, n))
    assert list(open_file(write(header + bytes(64), "gguf")).tensors) == ["token_embd.weight"]
    assert len(taken) < 50


def test_every_type_of_metadata_and_another_alignment_as_the_package_writes_them(tmp_path):
    import gguf

    writer, values = gguf.GGUFWriter(path := tmp_path / "a.gguf", "h3"), torch.arange(6.0).view(2, 3)
    writer.add_custom_alignment(256)
    for kind in gguf.GGUFValueType:
        value = {"STRING": "风筝", "ARRAY": [[1, 2], [3]], "BOOL": True}.get(kind.name, 7)
        writer.add_key_value(kind.name, value, kind)
    writer.add_tensor("a", -values.numpy())
    writer.add_tensor("b", values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    opened = open_file(path)
    assert opened.metadata == {"general.architecture": "h3", "STRING": "风筝", "format": "gguf"}
    assert torch.equal(opened.tensors["b"].read(), values)


def stating(header, part=None, **changes):
    """Changes the settings in a tiny file's header, or those of one part of Qwen."""
    own = json.loads(header.metadata.get("h3_pack_settings", '{"version": 1, "settings": {}}'))
    (own["settings"][part] if part else own["settings"]).update(changes)
    return header.holding({}, h3_pack_settings=json.dumps(own))


def peft(**config):
    return LORA.holding({}, lora_adapter_metadata=json.dumps(config))


FINDINGS = {
    "an endless group": (files.DIT, lambda dit: with_int8(dit, LAYER, group_size=math.inf), "description"),
    "a long description": (
        files.DIT,
        lambda dit: with_int8(dit, LAYER).holding(
            {f"{LAYER}.comfy_quant": json_entry({"format": "int8_tensorwise", "more": "x" * 2**20})}
        ),
        "description",
    ),
    "deep settings": (files.DIT, lambda dit: stating(dit, a=json.loads("[" * 99 + "]" * 99)), "damaged"),
    "a deep network": (
        files.DIT,
        lambda dit: dit.holding({f"blocks.{n}.norm1.weight": BYTE for n in range(1001)}),
        "over 1,000 blocks",
    ),
    "a deep vision tower": (
        files.QWEN,
        lambda qwen: stating(qwen, "vision_config", depth=10**9),
        "lacks the tensor visual.blocks.3.",
    ),
    "many mergers": (
        files.QWEN,
        lambda qwen: stating(qwen, "vision_config", deepstack_visual_indexes=[0] * 9999),
        "deepstack_visual_indexes",
    ),
    "a layer too large to build": (
        files.AUDIO_VAE,
        lambda vae: vae.holding({"encoder.block.0.bias": Entry("I8", (2**25,))}),
        "make no network",
    ),
    "more than a head is rotated": (
        files.VIDEO_VAE,
        lambda vae: stating(vae, decoder_rope_dim_ratio=1e29),
        "do not fit",
    ),
    "an alpha beyond floats": (None, lambda _: peft(lora_alpha=10**400), "states its alpha"),
    "an endless rank": (None, lambda _: peft(alpha=1, r=math.inf), "states its alpha"),
    "deep LoRA settings": (
        None,
        lambda _: LORA.holding({}, lora_adapter_metadata="[" * 10**6),
        "states its alpha",
    ),
    "a LoKr's factor twice": (
        None,
        lambda _: Header(
            {f"{LAYER}.lokr_w{n}": Entry("F16", (4, 4)) for n in "12"}
            | {f"{LAYER}.lokr_w2_b": Entry("F16", ())}
        ),
        "needs lokr_w1",
    ),
}


@pytest.mark.parametrize("case", FINDINGS)
def test_a_sound_header_that_describes_the_impossible(models, write, case):
    name, change, cause = FINDINGS[case]
    path = write(change(name and header_of(models / name)))
    message = refusal("inspect", path)
    assert str(path) in message and cause in message


def test_transformers_gets_only_the_settings_that_shape_the_network(models, write):
    qwen = stating(header_of(models / files.QWEN), num_labels=7, attn_implementation="eager")
    weights, encoder = open_qwen(write(stating(qwen, "text_config", num_labels=7, rms_norm_eps=0.5)))
    config = encoder._config
    assert weights.settings["num_labels"] == 7  # which its digests have always held
    assert 7 not in (config.num_labels, config.text_config.num_labels)
    assert config._attn_implementation is None and config.text_config.rms_norm_eps == 0.5


def test_per_step_heads_in_blocks_that_run_across_rows(models, write):
    heads = {"final_layer.video_out.weight": Entry("Q4_K", (192, 64))}
    dit = with_step_heads(header_of(models / files.DIT)).holding(heads)
    assert h3("inspect", write(dit, "gguf"))["step_heads"] == 2


def test_a_row_whose_scales_are_tiled_gets_its_own(models, tmp_path):
    def uneven(tensors):
        return tensors | {name: tensors[name] * torch.logspace(-2, 2, 64)[:, None]}

    name = "blocks.0.mlp.fc2.weight"
    path = files.rewrite(models / files.DIT, tmp_path / "dit.safetensors", uneven, files.mxfp8)
    weights = open_dit(path).weights
    assert torch.equal(weights.read_row(name, 40), weights.plain(name)[40])


def test_an_index_with_a_name_too_long_for_the_file_system(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "x" * 300}}))
    (tmp_path / "model.safetensors").write_bytes(as_safetensors(Header({})))
    assert "is missing" in refusal("inspect", tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_ten_times_the_tensors_take_ten_times_the_calls(write, format):
    def calls(count):
        path = write(Header({f"blocks.{n}.weight": BYTE for n in range(count)}), format)
        open_file(path)  # which imports
        with cProfile.Profile() as profile:
            open_file(path)
        return sum(entry.callcount for entry in profile.getstats())

    assert 5 < calls(2000) / calls(200) <= 10.5
