"""`h3 tiny` in the diffusers layout. The parity tests show that diffusers loads and runs it."""

import pytest
from safetensors.torch import load_file

from support.command import h3, refusal


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_is_under_10_mb(tiny):
    assert 0 < sum(map(len, contents(tiny).values())) < 10_000_000


def test_the_seed_decides_every_weight_file(tiny, tmp_path):
    expected = contents(tiny)
    h3("tiny", tmp_path / "小 model", "--seed", 1)
    changed = {name for name, data in contents(tmp_path / "小 model").items() if data != expected[name]}
    assert changed == {name for name in expected if name.suffix == ".safetensors"}

    h3("tiny", tmp_path / "小 model")  # an earlier tiny checkpoint may be replaced
    assert contents(tmp_path / "小 model") == expected


def test_the_two_partitions_share_no_weight(tiny):
    first, second = (
        load_file(tiny / part / "diffusion_pytorch_model.safetensors")
        for part in ("transformer", "transformer_ref")
    )
    assert first.keys() == second.keys()
    assert not [name for name in first if first[name].equal(second[name])]


@pytest.mark.parametrize("target", [".", "weights.safetensors"])
def test_other_files_are_never_overwritten(tmp_path, target):
    (tmp_path / "weights.safetensors").write_bytes(b"real")
    before = contents(tmp_path)
    assert str(tmp_path) in refusal("tiny", tmp_path / target)
    assert contents(tmp_path) == before


def test_a_wrong_seed_writes_nothing(tmp_path):
    assert "seed of -1" in refusal("tiny", tmp_path / "new", "--seed", -1)
    assert not list(tmp_path.iterdir())
