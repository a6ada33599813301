"""What is done for a GPU or for Windows, with the system's answers stood in for."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from comfyui_h3.h3.base.reporting import H3Error, Reporter
from comfyui_h3.h3.cli.parser import build_parser
from comfyui_h3.h3.distributed import crew
from comfyui_h3.h3.distributed.joining import use_device
from comfyui_h3.h3.distributed.rank_info import ALONE, RankInfo
from comfyui_h3.h3.distributed.ranks import Ranks
from comfyui_h3.h3.pipeline.components import Components
from comfyui_h3.h3.pipeline.model_options import ModelOptions


@pytest.fixture
def made_current(monkeypatch):
    """On a machine of four cards, which has no other answers."""
    cards, zeros = [], torch.zeros

    def zeros_on(*size, device=None):
        if (torch.device(device).index or 0) >= 4:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return zeros(*size)

    @contextmanager
    def current(device):
        cards.append(device)
        yield
        cards.pop()

    monkeypatch.setattr(torch, "zeros", zeros_on)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "device", current)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: cards[-1].index == 2)
    return cards


def components_on(device, info=ALONE):
    options = build_parser().parse_args(
        ["generate", "--model=.", "--prompt=", "-o=a.mp4", *([f"--device={device}"] if device else [])]
    )
    return Components(ModelOptions.among(vars(options)), None, info=info)


@pytest.mark.parametrize(
    ("info", "card", "dtype"),
    [(ALONE, "cuda:2", torch.bfloat16), (RankInfo(3, 4, 1, 2), "cuda:3", torch.float32)],
)
def test_a_ranks_card_counts_from_the_one_named_and_is_current_while_it_works(made_current, info, card, dtype):
    with components_on("cuda:2", info).working(Reporter()) as context:
        assert [context.device] == made_current == [torch.device(card)]
        assert context.dtype == dtype  # that card's own
    assert not made_current


@pytest.mark.parametrize("name", ["cuda:4", "cuda:x", "gpu"])
def test_a_card_that_is_not_there_is_refused(made_current, name):
    with pytest.raises(H3Error, match=f"The device '{name}' is not available"):
        components_on(name)


def test_more_ranks_than_cards_are_refused(made_current):
    with pytest.raises(H3Error, match=r"3 devices from cuda:2 on .* Use at most 2"):
        components_on("cuda:2", RankInfo(0, 3, 0, 3))


@pytest.mark.parametrize("all_have_it", [True, False])
def test_nccl_is_used_if_all_have_it_and_allocates_before_the_weights(monkeypatch, all_have_it):
    monkeypatch.setattr(Ranks, "gather", lambda *_: [True, all_have_it])
    monkeypatch.setattr(dist, "new_group", lambda backend: backend)
    monkeypatch.setattr(dist, "all_to_all_single", exchange := Mock())
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    use_device(ranks := Ranks(RankInfo(0, 2, 0, 2), data="gloo"), torch.device("meta"))
    assert (ranks.data, ranks.wire.type) == (("nccl", "meta") if all_have_it else ("gloo", "cpu"))
    assert [call.kwargs["group"] for call in exchange.mock_calls] == ["nccl"] * all_have_it


def test_ranks_meet_in_the_public_folder_if_the_temporary_one_is_not_ascii(tmp_path, monkeypatch):
    (own := tmp_path / "张三").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(own))
    monkeypatch.setenv("PUBLIC", str(tmp_path))
    monkeypatch.setattr(crew, "Child", child := Mock())
    (ranks := crew.Crew(None, 2, joined=True)).send(0, {})
    assert Path(json.loads(child.call_args.args[1]["H3_WORKER"])[-1]).parents[1] == tmp_path
    ranks.stop()
    assert list(tmp_path.iterdir()) == [own]


def test_the_flag_overrules_the_variable(made_current, monkeypatch):
    monkeypatch.setenv("H3_DEVICE", "cuda:1")
    assert [str(components_on(flag).context.device) for flag in (None, "cpu")] == ["cuda:1", "cpu"]
