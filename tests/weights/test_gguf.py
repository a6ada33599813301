"""GGUF files: the `gguf` package's numbers, kept quantised, and what is said of those that we cannot read."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from comfyui_h3.h3.models.quant import quantised
from comfyui_h3.h3.models.quant.encodings import GGUF
from comfyui_h3.h3.models.quant.gguf_blocks import BLOCK_TYPES
from comfyui_h3.h3.models.quant.quantised import WeightFormat
from comfyui_h3.h3.weights.detection import kind_of
from comfyui_h3.h3.weights.formats import assemble
from comfyui_h3.h3.weights.kinds import Kind
from comfyui_h3.h3.weights.opening import open_dit
from support import model_files as files
from support.command import h3, refusal
from support.compare import assert_matches
from support.networks import CPU
from support.renders import command_line_latents

gguf = pytest.importorskip("gguf")


@pytest.fixture(scope="module")
def dit(models, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "下载 h3_fl2va.gguf"
    files.write_gguf(models / files.DIT, path)
    return path


@pytest.mark.parametrize("columns", [512, 384], ids=["whole blocks", "blocks across rows"])
@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_dequantisation_is_the_packages(name, columns, monkeypatch):
    """The package cannot quantise to most types, but any bytes are a block. None makes an infinite scale."""
    monkeypatch.setattr(quantised, "_SLAB", 1)
    kind, rows = gguf.GGMLQuantizationType[name], 300
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    shape, generator = (rows * columns // weights, size), torch.Generator().manual_seed(0)
    blocks = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
    for start in {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208]}.get(name, [0]):
        blocks[:, start + 1] &= 0b1011_1111
    if name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K"):
        blocks[:, 3] &= 0b1011_1111

    def ours(blocks):
        return assemble(WeightFormat(GGUF + name), {"weight": blocks.view(rows, -1)}).dequantise(torch.float32)

    theirs = torch.from_numpy(gguf.dequantize(blocks.numpy(), kind)).view(rows, columns)
    assert_matches(ours(blocks), theirs, 0, control=ours(blocks.roll(1, 0)))


@pytest.mark.parametrize(("changes", "prefix"), [([], ""), ([files.pruned], "model.diffusion_model.")])
def test_a_render_is_that_of_the_dequantised_weights(models, tmp_path, changes, prefix):
    source = files.rewrite(models / files.DIT, tmp_path / "source.safetensors", *changes)
    values = files.write_gguf(source, tmp_path / "dit.gguf", prefix=prefix)
    save_file(values, tmp_path / "values.safetensors", files.read(source)[1])
    ours, theirs, control = (
        command_line_latents(models, tmp_path, dit=tmp_path / name, steps=1)
        for name in ("dit.gguf", "values.safetensors", source.name)
    )
    assert_matches(ours, theirs, 1e-5, control)


def test_it_stays_quantised_and_its_file_is_let_go(dit):
    mlp = open_dit(dit).load(CPU, torch.float32).blocks[0].mlp
    assert sum(tensor.nbytes for tensor in mlp.state_dict().values()) <= 3 * 64 * 192 * 8.5 / 8 + 8
    assert h3("inspect", dit)["quantisation"] in ("gguf_Q8_0", "gguf_Q4_0", "gguf_Q5_1")
    if sys.platform == "linux":
        assert str(dit.parent) not in Path("/proc/self/maps").read_text(errors="replace")


def test_without_the_package_the_message_has_the_install_line(dit, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert f"{sys.executable} -m pip install gguf" in refusal("inspect", dit)


def test_a_truncated_download_is_still_known_and_then_refused(dit, tmp_path):
    (path := tmp_path / "dit.gguf").write_bytes(dit.read_bytes()[:-1000])
    assert kind_of(path) is Kind.DIT and "is truncated" in refusal("inspect", path)
    for length in 4, 30, 500:
        path.write_bytes(dit.read_bytes()[:length])
        assert "damaged header" in refusal("inspect", path)


def test_what_we_cannot_read_is_named_and_not_called_damaged(models, tmp_path):
    files.write_gguf(models / files.DIT, rare := tmp_path / "rare.gguf", types=["MXFP4"])
    (qwen := tmp_path / "qwen.gguf").write_bytes(b"GGUF\x03\0\0\0" + bytes(99) + b"tokenizer.ggml.model")
    for path, cause in (rare, "as MXFP4"), (qwen, "a language model"):
        message = refusal("inspect", path)
        assert cause in message and "ComfyUI-GGUF" in message and "damaged" not in message
