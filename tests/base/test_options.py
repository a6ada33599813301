"""An option is declared once, and digests hash data and not the classes that hold it."""

import inspect
from argparse import ArgumentParser
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

from comfyui_h3 import H3Error
from comfyui_h3.h3.base.identity import digest
from comfyui_h3.h3.base.options import option, options_of, takes
from comfyui_h3.h3.cli.flags import add_flags
from comfyui_h3.h3.diffusion.schedule import Recipe, SamplerSettings, SamplingOptions
from comfyui_h3.h3.request.request import BatchRequest, NewRequest
from comfyui_h3.h3.request.shot_list import COLUMNS


@dataclass(frozen=True, kw_only=True)
class Asked(SamplingOptions):
    grain: float = option(0.0, "how grainy", range=(0, 1))
    chatty: bool = option(False, "says more", decides=False)


@dataclass(frozen=True)
class Later(SamplerSettings, Asked):
    pass


def test_a_new_field_is_a_flag_a_keyword_and_a_recorded_setting():
    class Owner:
        @takes(Asked)
        def run(self, settings):
            """Runs."""
            return settings

    add_flags(parser := ArgumentParser(), Asked)
    by_flag = Asked.among(vars(parser.parse_args(["--grain=0.5", "--chatty"])))
    assert by_flag == Owner().run(grain=np.float32(0.5), chatty=True)
    record = Later.of(vars(by_flag), Recipe()).record()
    assert record["grain"] == 0.5 and "chatty" not in record and "grain: how grainy." in Owner.run.__doc__
    assert inspect.signature(Owner.run).parameters["grain"].default == 0
    with pytest.raises(H3Error, match="grain setting is 2"):
        Owner().run(grain=2)


def test_a_field_changes_a_digest_only_if_it_decides_and_is_not_at_its_default():
    before = digest(SamplerSettings(8, seed=1))
    assert digest(Later(8, seed=1)) == digest(Later(8, seed=1, chatty=True)) == before
    assert before not in (
        digest(Later(8, seed=1, grain=0.5)),
        digest(Later(8, seed=2)),
        digest(Later(1, seed=8)),
    )


def test_every_sampling_option_is_a_column_and_only_those_that_cannot_change_a_clip_stay_out_of_its_digest():
    assert options_of(SamplingOptions).keys() <= COLUMNS.keys() & options_of(BatchRequest).keys()
    assert {name for name, declared in options_of(NewRequest).items() if not declared.decides} == {
        *("low_memory", "allow_hybrid", "callback", "cancel", "previews", "allow_untrained_length"),
        # These count through the prompt and the shot that they give.
        *("prompt", "prompt_file", "width", "height", "aspect_ratio", "megapixels", "num_frames", "seconds"),
        *("soundtrack", "previous", "overlap", "new_part_only", "cut"),
        *("soundtrack_start", "pad_soundtrack", "exact_seconds"),
        "upscaler",  # which counts by its weights, where it is used
        "like",  # which stands for other options
    }


def test_no_class_counts_in_a_digest_but_all_data_does():
    class Pair(NamedTuple):
        left: object
        right: object

    held = Pair(Path("a/b"), "one"), torch.nn.Parameter(torch.ones(2)), torch.float32
    assert digest(held) == digest([["a/b", "one"], torch.ones(2), "torch.float32"])
    one, other = (make_dataclass(name, [("strength", float, 1.0)]) for name in "AB")  # as other packs patch
    different = (
        one(),
        other(),
        1,
        "1",
        1.5,
        True,
        None,
        [1],
        [[1]],
        {"1": 1},
        torch.ones(1),
        torch.ones(1, 1),
        b"1",
    )
    assert len({digest(value) for value in different}) == len(different)
