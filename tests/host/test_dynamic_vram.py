"""Our MODEL under ComfyUI's own dynamic patcher and prefetching. Only the driver below them is simulated."""

from collections import Counter
from contextlib import nullcontext
from itertools import count, cycle
from types import SimpleNamespace

import pytest
import torch

from comfyui_h3.h3.weights.opening import open_dit
from comfyui_h3.harness.films import noise
from support import loras
from support import model_files as files
from support.compare import assert_matches

LATENTS, TEXT = loras.inputs(32)
CARD = torch.device("cpu", 0)  # a CPU that does not compare equal to the one that the weights wait on
FC1 = "diffusion_model.blocks.1.mlp.fc1.weight"


class Stream(nullcontext):
    def __init__(self):
        super().__init__()
        self.buffer = torch.zeros(1 << 22, dtype=torch.uint8)

    def wait_stream(self, other):
        """Copies end at once here."""

    def get(self, size, offset):
        return self.buffer[offset : offset + size]


class Card:
    """Has room for every `keeps`-th weight. The others pass through a stream's buffer at each use."""

    def __init__(self, streams, keeps):
        self.streams, self.keeps = cycle([Stream() for _ in range(streams)]), keeps
        self.addresses, self.rooms, self.pins, self.transfers = count(), {}, Counter(), []

    def alloc(self, size):
        if (address := next(self.addresses)) % self.keeps == 0:
            self.rooms[address] = torch.zeros(size, dtype=torch.uint8)
        return self, address, size

    def fault(self, allocation):
        if allocation[1] not in self.rooms:
            return None
        self.pins[allocation[1]] += 1
        return "resident"

    def unpin(self, allocation):
        self.pins[allocation[1]] -= 1

    def tensor(self, memory, device):
        return memory if isinstance(memory, torch.Tensor) else self.rooms[memory[1]]

    def prioritize(self):
        """There is one model."""

    def loaded_size(self):
        return 0

    def free_memory(self, size):
        return 0


@pytest.fixture
def dynamic(comfyui, monkeypatch):
    """Gives a function that turns dynamic VRAM on."""
    import comfy.model_management as management
    import comfy.model_patcher
    import comfy.ops
    import comfy.sd

    def turn_on(streams=2, keeps=1000, deterministic=False):
        card, cast, transfer = (
            Card(streams, keeps),
            comfy.ops.cast_bias_weight,
            comfy.ops.cast_modules_with_vbar,
        )
        pins = SimpleNamespace(size=0, truncate=lambda *_, **__: None)
        replacements = {
            "comfy.memory_management.aimdo_enabled": True,
            "comfy.utils.load_torch_file": lambda path: files.read(path)[0],
            "comfy.model_patcher.CoreModelPatcher": comfy.model_patcher.ModelPatcherDynamic,
            "comfy.ops.cast_bias_weight": lambda *a, **k: cast(*a, **k | {"device": CARD}),
            "comfy.ops.cast_modules_with_vbar": lambda m, *a, **k: (
                card.transfers.append(m) or transfer(m, *a, **k)
            ),
            "comfy_aimdo.host_buffer.HostBuffer": lambda *_: pins,
            "comfy_aimdo.model_vbar.ModelVBAR": lambda *_: card,
            "comfy_aimdo.model_vbar.vbar_fault": card.fault,
            "comfy_aimdo.model_vbar.vbar_unpin": card.unpin,
            "comfy_aimdo.model_vbar.vbar_signature_compare": lambda now, before: (
                now is not None and now == before
            ),
            "comfy_aimdo.torch.aimdo_to_tensor": card.tensor,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(name, replacement)
        monkeypatch.setattr(management, "NUM_STREAMS", streams)
        monkeypatch.setattr(management, "get_torch_device", lambda: CARD)
        monkeypatch.setattr(management, "is_device_cpu", lambda device: False)
        monkeypatch.setattr(management, "get_offload_stream", lambda device: next(card.streams))
        monkeypatch.setattr(management, "get_aimdo_cast_buffer", lambda stream, device: stream)
        monkeypatch.setattr(management, "ensure_pin_registerable", lambda size: True)
        monkeypatch.setattr(management.args, "disable_pinned_memory", True)
        monkeypatch.setattr(management.args, "deterministic", deterministic)
        return card

    with torch.inference_mode():
        yield turn_on


def load(path, patch=False):
    from comfyui_h3.nodes.host.model import load_model

    model = load_model(open_dit(path))
    if patch:
        model.add_patches({FC1: ("diff", (noise(384, 64) / 20,))})
    model.partially_load(model.load_device, 1e12)
    return model


def slopes(model, sigma=0.7):
    network, options = model.model.diffusion_model, {"prefetch_dynamic_vbars": model.is_dynamic()}
    context = network.preprocess_text_embeds(TEXT.states[None])
    return network(list(LATENTS), torch.tensor([1000 * sigma]), context, options, minimax_payload={})


@pytest.mark.parametrize("layout", ["comfy", "diffusers", "int8"])
def test_prefetched_weights_give_the_resident_result(dynamic, models, tiny, tmp_path, layout):
    path = tiny / "transformer" if layout == "diffusers" else models / files.DIT
    if layout == "int8":
        path = files.rewrite(path, tmp_path / "dit.safetensors", files.int8)
    patch = layout != "int8"  # which is rounded at random when it is quantised again
    expected, control = slopes(load(path, patch)), slopes(load(path), 0.7 if patch else 0.3)
    card = dynamic(keeps=2)
    model = load(path, patch)
    for _ in range(2):  # the second finds half of them on the card
        card.transfers.clear()
        assert_matches(slopes(model), expected, 1e-4, control)
        for block in model.model.diffusion_model.blocks:
            (together,) = (layers for layers in card.transfers if block.mlp.fc1 in layers)
            assert block.attn.qkv_proj in together
    assert card.pins and not any(card.pins.values())
    assert hasattr(model.model.diffusion_model.blocks[1].mlp.fc1.weight, "pieces") == (layout == "diffusers")


@pytest.mark.parametrize("keeps", [1000, 3])
@pytest.mark.parametrize("changes", [[], [files.int8]], ids=["plain", "int8"])
def test_without_prefetching_two_prepared_weights_share_no_buffer(dynamic, models, tmp_path, changes, keeps):
    """As with --deterministic --async-offload 1."""
    path = files.rewrite(models / files.DIT, tmp_path / "dit.safetensors", *changes)
    expected, control = (slopes(load(path), sigma) for sigma in (0.7, 0.3))
    card = dynamic(streams=1, keeps=keeps, deterministic=True)
    assert_matches(slopes(load(path)), expected, 1e-4, control)
    assert {len(layers) for layers in card.transfers} == {1} and not any(card.pins.values())


def test_model_save_patches_weights_that_are_still_in_their_file(dynamic, tiny, tmp_path, monkeypatch):
    from safetensors.torch import save_file

    path = tiny / "transformer"
    expected, control = slopes(load(path, patch=True)), slopes(load(path))
    dynamic()
    model = load(path, patch=True)
    monkeypatch.setattr("comfy.model_management.loaded_models", lambda: [model])
    save_file(model.state_dict_for_saving(), tmp_path / "saved.safetensors")
    assert_matches(slopes(load(tmp_path / "saved.safetensors")), expected, 1e-4, control)
