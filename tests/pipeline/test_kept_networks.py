"""A pipeline keeps its networks between calls as far as memory allows: full size, on a simulated card."""

import sys
import threading
from collections import Counter

import pytest
import torch

from comfyui_h3 import H3Pipeline
from comfyui_h3.h3.base import memory
from comfyui_h3.h3.base.reporting import Reporter
from comfyui_h3.h3.diffusion.geometry import Canvas, ClipShape
from comfyui_h3.h3.diffusion.latents import Latents
from comfyui_h3.h3.diffusion.packing import Tag
from comfyui_h3.h3.diffusion.schedule import SamplerSettings
from comfyui_h3.h3.models.dit.network import Text
from comfyui_h3.h3.models.vae.video import VideoVae
from comfyui_h3.h3.pipeline.components import Components
from comfyui_h3.h3.pipeline.model_options import ModelOptions
from comfyui_h3.h3.pipeline.sample.denoiser import Job
from comfyui_h3.h3.pipeline.sample.dit_loading import load_dit
from comfyui_h3.h3.pipeline.vaes import frame_decoder
from comfyui_h3.h3.weights.lora.stack import LoraStack
from comfyui_h3.h3.weights.parts import DiTPart, VideoVaePart
from comfyui_h3.harness import production
from comfyui_h3.harness.simulated_cuda import simulated_card
from comfyui_h3.harness.sparse_files import write_default_set

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda, reason="needs a CUDA build, and sparse files"
)
GB = 10**9


@pytest.fixture(scope="module")
def default_set(shared, tmp_path_factory):
    write_default_set(shared, models := tmp_path_factory.mktemp("default set"))
    return models


@pytest.fixture
def loads(monkeypatch):
    counts = Counter()
    for kind in DiTPart, VideoVaePart:

        def counted(*given, load=kind.load, name=kind.__name__, **named):
            counts[name] += 1
            return load(*given, **named)

        monkeypatch.setattr(kind, "load", counted)

    def decode_window(vae, *_):
        assert {weight.device.type for weight in vae.parameters()} == {"cuda"}
        return torch.zeros(22, 1, 1, 3)

    monkeypatch.setattr(VideoVae, "decode_window", decode_window)
    return counts


def render(components, card, shape=production.CLIP):
    """Only the loading of a render. Gives the DiT's residency."""
    text = Text(torch.zeros(9, 5120), torch.full((9,), Tag.TEXT))
    job = Job(SamplerSettings(1), text, [], Latents.empty(shape))
    with components.working(Reporter()) as context:
        loaded = load_dit(context, components.dit(False), LoraStack(), False, job, False)
        assert {weight.device.type for weight in loaded.parameters()} == {"cuda"}
        assert card.memory_bytes - card.live_bytes > job.rows * 42 * 1024  # a step's working memory
        residency = loaded.residency
        del loaded
        assert len(frame_decoder(context, components.video_vae())(job.given.video[:, :, :7])) == 22
        assert card.memory_bytes - card.live_bytes > 2 * GB
    return residency


@pytest.mark.parametrize(
    ("card_gb", "ram_gb", "expected"),
    [(48, 0, 1), pytest.param(12, 64, 1, marks=pytest.mark.slow), (12, 0, 2)],
    ids=[
        "all stay on the card",
        "they take turns, waiting in RAM",
        "with no room anywhere they are loaded again",
    ],
)
def test_two_renders(default_set, loads, monkeypatch, card_gb, ram_gb, expected):
    monkeypatch.setattr(memory, "_free_ram", lambda: ram_gb * GB)
    with simulated_card(card_gb) as card:
        components = Components(ModelOptions(default_set, device="cuda", weight_ram=0), None, keep_models=True)
        assert render(components, card) == render(components, card)
        assert loads == {"DiTPart": expected, "VideoVaePart": expected}
        components.unload()
        assert card.live_bytes < 0.001 * GB


@pytest.mark.slow
def test_a_larger_clip_gets_room_for_its_work(default_set, loads, monkeypatch):
    monkeypatch.setattr(memory, "_free_ram", lambda: 64 * GB)
    with simulated_card(12) as card:
        components = Components(ModelOptions(default_set, device="cuda", weight_ram=0), None, keep_models=True)
        shapes = ClipShape(Canvas(512, 288), 5), ClipShape(production.CANVAS, 362)
        small, large = (int(render(components, card, shape).split()[0]) for shape in shapes)
    assert small > large + 8 and loads["DiTPart"] == 2


def test_a_pipeline_that_is_collected_in_another_thread_never_waits_for_the_work(tiny):
    """That thread may hold a lock which the work needs next."""
    pipes = [H3Pipeline.from_pretrained(tiny)]
    components, is_unloaded = pipes[0]._components, threading.Event()
    components.context.networks.unload = is_unloaded.set
    with components._lock:
        (collector := threading.Thread(target=pipes.clear, daemon=True)).start()
        collector.join(30)
        assert not collector.is_alive() and not is_unloaded.is_set()
    assert is_unloaded.wait(30)
