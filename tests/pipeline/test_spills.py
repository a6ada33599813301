"""A card that spills into RAM loses weights until it does not, and the render goes on to the same bits."""

import ctypes
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from comfyui_h3.h3.base import memory
from comfyui_h3.h3.base import memory as nvml
from comfyui_h3.h3.pipeline.sample import spills
from support import model_files as files
from support import ranks
from support.command import h3
from support.compare import assert_matches, distance, told
from support.renders import saved_latents
from support.spills import plant_spills, spilling_on_the_second_rank
from support.stage_runs import sampled
from support.tuning import use_quick_kernels
from support.wide import write_wide, write_wide_lora

CUDA, MIB = torch.device("cuda", 1), 1 << 20


@pytest.fixture(scope="module")
def files_(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    dit = write_wide(folder / "dit.safetensors", files.int8, depth=4)
    return dit, [write_wide_lora(folder / "lora.safetensors", depth=4)]


@pytest.mark.kitchen
@pytest.mark.parametrize("lora_mode", ["exact", "merged"])
@pytest.mark.parametrize(("ram", "where"), [(10**9, "2 in RAM"), (0, "2 read from the file")])
def test_weights_leave_and_the_result_is_the_same(files_, monkeypatch, lora_mode, ram, where):
    use_quick_kernels(monkeypatch)
    expected, said = sampled(*files_, lora_mode=lora_mode)
    assert told(said, "4 of 4 blocks resident")
    looks = plant_spills(monkeypatch, {6: 1_500_000})  # a block has 1.1 MB
    latents, said = sampled(*files_, lora_mode=lora_mode, ram_budget=ram)
    assert told(said, "spilling into RAM", "weights were moved off") and told(
        said, "2 of 4 blocks resident", where
    )
    assert len(looks) == 3 * 4 + 2  # the first step was not run again
    assert_matches(latents, expected, 0, sampled(files_[0])[0])


def test_a_card_that_stays_full_gets_one_warning(files_, monkeypatch):
    expected, _ = sampled(*files_)
    plant_spills(monkeypatch, dict.fromkeys(range(100), 3_000_000))
    latents, said = sampled(*files_)
    assert told(said, "Warning: the card is full even without") and told(said, "0 of 4 blocks resident")
    assert distance(latents, expected) == 0


@pytest.mark.slow
@pytest.mark.forks
def test_all_ranks_start_the_step_again_when_one_spills(tiny, tmp_path):
    alone, shared = (ranks.request(tiny, tmp_path / name) for name in ("alone", "shared"))
    h3(*alone)
    ranks.on_ranks([shared] * 2, partial(spilling_on_the_second_rank, tmp_path))
    assert [(tmp_path / f"looks{rank}").read_text() for rank in (0, 1)] == [str(3 * 2 + 1)] * 2
    assert distance(*(saved_latents(tmp_path / name / "latents") for name in ("alone", "shared"))) < 1e-4


@pytest.fixture
def driver(monkeypatch):
    """NVML for one card of 12,000 MiB, of which CUDA believes 3,000 to be free."""
    state = SimpleNamespace(used=0, reserved=0)

    def find(name, handle):
        handle._obj.value = 7
        return 0 if name == b"GPU-ab-cd" else 6

    def describe(handle, sizes):
        assert handle.value == 7 and ctypes.sizeof(sizes) == 24
        sizes[:] = 12_000 * MIB, (12_000 - state.used) * MIB, state.used * MIB
        return 0

    library = SimpleNamespace(nvmlDeviceGetHandleByUUID=find, nvmlDeviceGetMemoryInfo=describe)
    monkeypatch.setattr(nvml, "_library", lambda: library)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda d: SimpleNamespace(uuid=f"ab-{'xc'[d.index]}d")
    )
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (3_000 * MIB, 12_000 * MIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: state.reserved * MIB)
    return state


def test_free_memory_is_the_lesser_of_the_drivers_figure_and_cudas(driver):
    driver.used = 10_000
    assert memory.free_bytes(CUDA) == 2_000 * MIB
    assert memory.free_bytes(torch.device("cuda", 0)) == 3_000 * MIB  # a card that NVML does not know
    driver.used = 1_000
    assert memory.free_bytes(CUDA) == 3_000 * MIB


@pytest.mark.parametrize(
    ("used", "reserved", "excess"), [(11_500, 11_000, 0), (11_900, 11_000, 924), (11_900, 13_900, 2_924)]
)
def test_a_full_card_should_lose_what_is_in_ram_and_its_spare_memory(driver, used, reserved, excess):
    driver.used, driver.reserved = used, reserved
    assert spills.excess_bytes(CUDA) == excess * MIB


@pytest.mark.parametrize(
    ("system", "release", "can"),
    [("win32", "11", True), ("linux", "6.6.87.2-microsoft-standard-WSL2", True), ("linux", "6.8.0", False)],
)
def test_only_the_windows_driver_spills(monkeypatch, system, release, can):
    monkeypatch.setattr(spills, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(spills.platform, "release", lambda: release)
    assert (spills.can_spill(CUDA), spills.can_spill(torch.device("cpu"))) == (can, False)
