"""Exact attention asks PyTorch for its kernels in the order that is fastest, and leaves its settings alone."""

from unittest.mock import Mock, PropertyMock, patch

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

from comfyui_h3.h3.models import runtime

FLASH, CUDNN, EFFICIENT, MATH = (
    int(getattr(SDPBackend, name))
    for name in ("FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "MATH")
)


@pytest.fixture
def orders(monkeypatch):
    """PyTorch's order of backends at each call, on tensors that pass for a card's."""
    seen = []

    def attend(query, *_, **__):
        seen.append(torch._C._get_sdp_priority_order())
        return query

    monkeypatch.setattr(F, "scaled_dot_product_attention", attend)
    with patch.object(torch.Tensor, "is_cuda", PropertyMock(return_value=True)):
        yield seen


def test_cudnn_comes_before_the_efficient_kernel_for_all_but_small_inputs(orders):
    usual = torch._C._get_sdp_priority_order()
    for rows in 512, 511:
        runtime.torch_attention(*torch.zeros(3, 1, 2, rows, 128))
    assert orders[0][:4] == [FLASH, CUDNN, EFFICIENT, MATH] != usual[:4]
    assert orders[1] == usual == torch._C._get_sdp_priority_order()


@pytest.mark.parametrize(("has_kernel", "calls"), [(True, 1), (False, 3)])
def test_an_amd_card_takes_all_queries_at_once_where_pytorch_has_a_kernel(
    orders, monkeypatch, has_kernel, calls
):
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", Mock(return_value=False))
    monkeypatch.setattr(torch.backends.cuda, "can_use_efficient_attention", Mock(return_value=has_kernel))
    runtime.torch_attention(*torch.zeros(3, 1, 1, 3000, 8))
    assert len(orders) == calls
