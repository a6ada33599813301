"""Lists that a batch refuses in its check, before it writes anything."""

import itertools

import pytest

from comfyui_h3 import H3Error, H3Pipeline


@pytest.mark.parametrize(
    ("shots", "keywords", "words"),
    [
        (itertools.repeat("A kite."), {}, "over 100,000 rows"),
        (["A kite."], {"seeds": range(10**9)}, "1 to 100 seeds"),
        ([{"prompt": "A kite.", "seeds": range(10**9)}], {}, "1 to 100 seeds"),
        (["A kite."] * 1001, {"seeds": "1-100"}, "1,001 rows with their seeds are 100,100 clips"),
        ([{"prompt": "A kite.", "seeds": "1-100"}] * 1001, {}, "the limit is 100,000"),
        ([{"prompt": "A kite.", "output": "shot_%02d.mov"}], {}, "Row 1: output is 'shot_%02d.mov'"),
        ([{"prompt": "A kite.", "output": "shot_%02d"}], {"format": "png"}, "Row 1: output is 'shot_%02d'"),
    ],
)
def test_a_list_is_refused_before_any_row_is_prepared(tiny, tmp_path, shots, keywords, words):
    pipe, events = H3Pipeline.from_pretrained(tiny, resume=False), []
    with pytest.raises(H3Error, match=words):
        pipe.batch(shots, tmp_path / "out", callback=events.append, **keywords)
    assert not [event for event in events if event.kind == "progress"] and not (tmp_path / "out").exists()
