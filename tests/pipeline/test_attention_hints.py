"""The attention that a model's file names for a block is followed, with a note, unless another is asked for."""

import pytest
import torch

from comfyui_h3.h3.base.reporting import H3Error
from comfyui_h3.h3.models.attention import approximate as attention_hints
from comfyui_h3.h3.models.runtime import torch_attention
from support import ranks
from support.command import h3
from support.compare import assert_matches, distance, told
from support.hints import INT8, SPARSE, hinted
from support.kitchen import needs_newest
from support.stage_runs import sampled
from support.wide import write_wide

pytestmark = pytest.mark.kitchen


@pytest.fixture
def written(tmp_path):
    return lambda name, hints: write_wide(tmp_path / f"{name}.safetensors", hinted(hints), heads=2, depth=3)


@needs_newest
def test_each_block_takes_the_first_of_its_hints_that_runs(written, monkeypatch):
    comfy_kitchen, thresholds = pytest.importorskip("comfy_kitchen"), []
    path = written("dit", {0: [INT8, SPARSE | {"tau": 0.25}], 2: SPARSE})
    exact, _ = sampled(written("plain", {}), steps=1)
    sampled(path, steps=1)  # the trial
    kernel = comfy_kitchen.sol_attn
    monkeypatch.setattr(
        comfy_kitchen, "sol_attn", lambda *p, tau: thresholds.append(tau) or -kernel(*p, tau=tau)
    )

    followed, said = sampled(path, steps=1)
    assert thresholds == [0.25, 0.25, 1.0, 1.0]  # a head at a time
    assert told(said, "names sparse attention in 2 of its 3 blocks", "to dense") and told(
        said, "In use", "file's own"
    )
    assert_matches(sampled(path, steps=1, attention="dense")[0], exact, 0, followed)


def test_int8_is_followed_where_it_runs_and_recorded(written, tiny, tmp_path_factory, monkeypatch):
    def render(*flags):
        return h3(*ranks.request(tiny, tmp_path_factory.mktemp("render"), f"--dit={path}", "--steps=1", *flags))

    path, calls = written("dit", {1: INT8}), []
    result = render()
    assert told(result["notes"], "names its own attention, which is off") and result["attention"] == "dense"
    monkeypatch.setattr(attention_hints, "int8_obstacle", lambda *_: None)
    monkeypatch.setattr(attention_hints, "int8_attention", lambda *p: calls.append(1) or torch_attention(*p))
    assert (render()["attention"], len(calls)) == ("from_file", 1)
    assert (render("--attention=dense")["attention"], len(calls)) == ("dense", 1)


def test_an_unknown_attention_is_named_and_a_damaged_hint_refused(written):
    latents, said = sampled(written("unknown", {0: {"attention": "sage9"}}), steps=1)
    assert told(said, "does not know the attention 'sage9'")
    assert distance(latents, sampled(written("plain", {}), steps=1)[0]) == 0
    for damaged in [1], {"attention": SPARSE["attention"], "tau": "high"}, torch.ones(4):
        with pytest.raises(
            H3Error, match=r"blocks\.1\.attn\.comfy_attention\.config does not name an attention"
        ):
            sampled(written("damaged", {1: damaged}))
