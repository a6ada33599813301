"""Scratch copies of many tensors lie in a temporary file, take no RAM, and behave as any other tensor."""

import errno
import io
import pickle
import sys
import tempfile
from weakref import WeakSet

import psutil
import pytest
import torch

from comfyui_h3 import H3Error
from comfyui_h3.h3.base import scratch
from comfyui_h3.h3.base.scratch import drop_mapped_pages, scratch_copies

MIB = 1 << 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="other systems count mapped pages otherwise")


@pytest.fixture
def all_in_file(monkeypatch, tmp_path):
    monkeypatch.setattr(scratch, "_MOST_IN_RAM", 0)
    monkeypatch.setattr(scratch, "_MAPPINGS", WeakSet())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.mark.parametrize("room", [0, 100, MIB], ids=["in a file", "in both", "in RAM"])
def test_copies_are_equal_and_each_is_changed_alone(monkeypatch, room):
    monkeypatch.setattr(scratch, "_MOST_IN_RAM", room)
    given = [torch.rand(3, 5), torch.rand(4, 7).T, torch.rand(1, 3).bfloat16().expand(9, 3)]
    before = [tensor.float().clone() for tensor in given]
    for changed in range(3):
        copies = scratch_copies(iter(given))
        copies[changed].add_(1)
        drop_mapped_pages()
        for number, copy in enumerate(copies):
            assert torch.equal(copy, before[number] + (number == changed))
            assert torch.equal(given[number].float(), before[number])


def test_a_copy_is_pickled_without_the_rest_of_its_file(all_in_file):
    small, _ = scratch_copies([torch.arange(4.0), torch.zeros(MIB)])
    data = pickle.dumps(small)
    assert len(data) < 1000 and pickle.loads(data).tolist() == [0, 1, 2, 3]


def test_the_file_lasts_as_long_as_any_copy(all_in_file, tmp_path):
    last = scratch_copies([torch.zeros(9), torch.ones(9)])[1]
    assert last.sum() == 9 and scratch._MAPPINGS
    del last
    assert not scratch._MAPPINGS and not list(tmp_path.iterdir())


@on_linux
def test_dropped_pages_take_no_ram(all_in_file):
    copies = scratch_copies([torch.ones(MIB)] * 8)
    assert all(copy.sum() == MIB for copy in copies)
    read = psutil.Process().memory_info().rss
    drop_mapped_pages()
    assert read - psutil.Process().memory_info().rss > 28 * MIB  # of 32


def test_a_full_drive_is_explained_and_troubles_only_what_needs_a_file(monkeypatch):
    class Full(io.RawIOBase):
        def writable(self):
            return True

        def tell(self):
            return 0

        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: io.BufferedWriter(Full()))
    assert scratch_copies([torch.ones(9)])[0].sum() == 9
    monkeypatch.setattr(scratch, "_MOST_IN_RAM", 0)
    with pytest.raises(H3Error, match=r"No space left on device\. Make room there, or set TMPDIR"):
        scratch_copies([torch.ones(9)])
