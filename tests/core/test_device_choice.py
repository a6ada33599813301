"""What is done for a GPU or for Windows, with the system's answers stood in for."""

import tempfile
from argparse import Namespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from comfyui_h3.h3 import devices
from comfyui_h3.h3.cli.console import Unheard
from comfyui_h3.h3.cli.followers import Followers
from comfyui_h3.h3.cli.model import open_context
from comfyui_h3.h3.errors import H3Error
from comfyui_h3.h3.parallel.joining import use_device
from comfyui_h3.h3.parallel.place import Place
from comfyui_h3.h3.parallel.ranks import Ranks


@pytest.fixture
def made_current(monkeypatch):
    """On a machine of four cards."""
    monkeypatch.setattr(devices, "choose_device", torch.device)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", (cards := []).append)
    return cards


def context_on(device, place):
    return open_context(Namespace(device=device, dtype="bfloat16", weight_memory=None), Unheard(), place)


@pytest.mark.parametrize(("place", "card"), [(Place(), "cuda:2"), (Place(3, 4, 1, 2), "cuda:3")])
def test_a_ranks_card_counts_from_the_one_named_and_becomes_the_current_one(made_current, place, card):
    assert [context_on("cuda:2", place).device] == made_current == [torch.device(card)]


def test_more_ranks_than_cards_are_refused(made_current):
    with pytest.raises(H3Error, match=r"3 devices from cuda:2 on .* Use at most 2"):
        context_on("cuda:2", Place(0, 3, 0, 3))


@pytest.mark.parametrize("all_have_it", [True, False])
def test_nccl_is_used_if_all_have_it_and_allocates_before_the_weights(monkeypatch, all_have_it):
    monkeypatch.setattr(Ranks, "gather", lambda *_: [True, all_have_it])
    monkeypatch.setattr(dist, "new_group", lambda backend: backend)
    monkeypatch.setattr(dist, "all_to_all_single", exchange := Mock())
    use_device(ranks := Ranks(Place(0, 2, 0, 2), data="gloo"), torch.device("meta"))
    assert (ranks.data, ranks.wire.type) == (("nccl", "meta") if all_have_it else ("gloo", "cpu"))
    assert [call.kwargs["group"] for call in exchange.mock_calls] == ["nccl"] * all_have_it


def test_ranks_meet_in_the_public_folder_if_the_temporary_one_is_not_ascii(tmp_path, monkeypatch):
    (own := tmp_path / "张三").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(own))
    monkeypatch.setenv("PUBLIC", str(tmp_path))
    followers = Followers([], 1, on_failure=Mock())
    assert followers.meeting.parents[1] == tmp_path
    followers.stop()
    assert list(tmp_path.iterdir()) == [own]


def test_the_flag_overrules_the_variable(made_current, monkeypatch):
    monkeypatch.setenv("H3_DEVICE", "cuda:1")
    assert [str(context_on(flag, Place()).device) for flag in (None, "cpu")] == ["cuda:1", "cpu"]
