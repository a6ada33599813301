"""Changes for `model_files.rewrite` that store 3 or 5 bits a weight, through comfy-kitchen's quantiser."""

import pytest

from .model_files import _rotated


def needs_odd_bits():
    if 3 not in getattr(pytest.importorskip("comfy_kitchen.backends.eager.w4a8_int8"), "_SUPPORTED_BITS", ()):
        pytest.skip("needs a comfy-kitchen that can write 3 and 5 bits")


def w3a8(tensors):
    needs_odd_bits()
    return _rotated(tensors, "w3a8_int8", "AsymW4A8Int8Layout", bits=3)


def w5a8(tensors):
    needs_odd_bits()
    return _rotated(tensors, "w5a8_int8", "AsymW4A8Int8Layout", bits=5)
