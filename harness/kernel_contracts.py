"""A stand-in for comfy-kitchen's compiled kernels, which checks what each is handed and counts its bytes.

The real ones take bare pointers: given a wrong dtype, shape or stride they compute nonsense, and say nothing.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

PRODUCTS, ATTENTION, OTHER = "products", "attention", "other"
_DTYPES = torch.float32, torch.float16, torch.bfloat16  # by their codes
_HALVES = _DTYPES[1:]
_SWIGLU, _RMS_NORM = 2, 3
_COUNTED_AS = {"sage_sdpa_workspace": "sage_sdpa"}  # a later version's way to the same kernel


class ContractError(AssertionError):
    pass


def _require(holds: object, what: str) -> None:
    if not holds:
        raise ContractError(f"{inspect.stack(0)[1].function}: {what}")


def _are_dense(*tensors: Tensor) -> bool:
    return all(t.is_contiguous() and _is_aligned(t) for t in tensors)


def _is_aligned(tensor: Tensor) -> bool:
    return tensor.storage_offset() * tensor.itemsize % 16 == 0


def _are_alike(first: Tensor, *others: Tensor) -> bool:
    return all((other.shape, other.dtype) == (first.shape, first.dtype) for other in others)


def _tiled_shape(codes: Tensor, group: int = 32) -> tuple[int, int]:
    return -(-len(codes) // 128) * 128, -(-codes.shape[1] // (4 * group)) * 4


def scaled_mm_mxfp8(codes, weight, scales, weight_scales, bias, dtype_code) -> tuple[Tensor, list[Tensor]]:
    """Gives the result, and its traffic."""
    _require(codes.dtype == weight.dtype == torch.float8_e4m3fn, "fp8 operands")
    _require(scales.dtype == weight_scales.dtype == torch.float8_e8m0fnu, "exponents as scales")
    _require(
        codes.shape[1] == weight.shape[1] and not any(n % 32 for n in (*codes.shape, len(weight))), "sides"
    )
    _require((scales.shape, weight_scales.shape) == (_tiled_shape(codes), _tiled_shape(weight)), "whole tiles")
    operands = [codes, weight, scales, weight_scales, *([] if bias is None else [bias])]
    _require(_are_dense(*operands) and all(t.is_cuda for t in operands), "contiguous, aligned and on the card")
    result = codes.new_empty(len(codes), len(weight), dtype=_DTYPES[dtype_code])
    return result, [*operands, result]


class Kernels:
    """`launch(name, kind, tensors)` hears of every call, with each tensor as often as it is read or written."""

    def __init__(self, real: Any, launch: Callable[[str, str, list[Tensor]], None]) -> None:
        self._real, self._launch = real, launch
        self.has_residual = hasattr(real, "cutlass_int8_dequant_residual")

    def __getattr__(self, name: str) -> Any:
        real = getattr(self._real, name)
        if name == "sol_attn_plan":  # only sizes the workspace
            return real

        def call(*args: Any, **kwargs: Any) -> bool:
            _require(hasattr(_Contracts, name), f"{name} has no contract here")
            _require(len(args) + len(kwargs) in _argument_counts(real), f"{name} takes other arguments")
            given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
            _require(
                all(tensor.is_cuda for tensor in given), f"{name} was given a tensor that is not on the card"
            )
            self._launch(_COUNTED_AS.get(name, name), *getattr(_Contracts, name)(self, *args, **kwargs))
            return True

        return call


def _argument_counts(function: Any) -> range:
    """From the binding's own signature, which is the first line of its help."""
    signature = function.__doc__.partition("\n")[0]
    return range(signature.count(": ") - signature.count(" = "), signature.count(": ") + 1)


class _Contracts:
    """Named as the kernels are. Each gives its kind and its traffic."""

    def quantize_int8_rowwise(self, x, codes, scales, *_):
        _require(x.dtype in _DTYPES and x.ndim == 2 and x.shape == codes.shape, "rows of floats")
        _require(codes.dtype == torch.int8 and scales.shape == (len(x), 1), "a code each, and a scale a row")
        _require(_are_dense(x, codes, scales), "contiguous and aligned")
        return OTHER, [x, codes, scales]

    def quantize_int8_rowwise_convrot64(self, x, codes, scales, group, stochastic, activation, seed, *rest):
        columns = codes.shape[1]
        _require(group == 256 and columns % 256 == 0 and columns <= 16_384, "whole groups of 256, up to 16,384")
        _require(x.dtype in _DTYPES, "floats")
        _require(x.shape == (len(codes), columns * (2 if activation == _SWIGLU else 1)), "the input's shape")
        _require(codes.dtype == torch.int8 and scales.dtype == torch.float32, "int8 codes and float32 scales")
        _require(_are_dense(x, codes, scales), "contiguous and aligned")
        if activation == _RMS_NORM:
            _require(rest[0].shape == (columns,) and rest[0].dtype == x.dtype, "a norm weight like the input")
        return OTHER, [x, codes, scales]

    def cutlass_int8_dequant(self, codes, weight, row_scales, weight_scales, bias, result, dtype_code, stream):
        (rows, columns), outputs = codes.shape, len(weight)
        _require(codes.dtype == weight.dtype == torch.int8, "int8 operands")
        _require(weight.shape == (outputs, columns) and result.shape == (rows, outputs), "shapes that agree")
        _require(columns % 16 == 0 and outputs % 8 == 0, "sides that tensor cores take")
        _require(row_scales.dtype == weight_scales.dtype == torch.float32, "float32 scales")
        _require((row_scales.numel(), weight_scales.numel()) == (rows, outputs), "a scale a row and an output")
        bias_dtype = result.dtype if self.has_residual else torch.float32  # it changed with that version
        _require(not bias.numel() or (bias.numel(), bias.dtype) == (outputs, bias_dtype), "the bias")
        _require(result.dtype == _DTYPES[dtype_code], "the result's dtype")
        operands = [codes, weight, row_scales, weight_scales, bias, result]
        _require(_are_dense(*operands), "contiguous and aligned")
        return PRODUCTS, operands

    def cutlass_int8_dequant_residual(self, codes, weight, rows, scales, bias, gate, stream, result, *rest):
        _, operands = _Contracts.cutlass_int8_dequant(self, codes, weight, rows, scales, bias, result, *rest)
        _require(
            _are_alike(result, stream) and _are_alike(result[0], gate), "a residual and gate like the result"
        )
        _require(_are_dense(gate, stream), "contiguous and aligned")
        return PRODUCTS, [*operands, gate, stream]

    # An RTX 20 card's products: one fused, and one through cuBLAS.

    def cutlass_turing_int8_dequant(self, codes, weight, row_scales, weight_scales, bias, result, *rest):
        return _Contracts.int4_linear(self, codes, weight, row_scales, weight_scales, bias, result, *rest)

    def cublas_gemm_int8(self, codes, weight, sums, *_):
        _require(codes.dtype == weight.dtype == torch.int8 and sums.dtype == torch.int32, "int8 operands")
        _require(codes.shape[1] == weight.shape[1] and sums.shape == (len(codes), len(weight)), "the shapes")
        return PRODUCTS, [codes, weight, sums]

    def dequantize_int8_linear(self, sums, row_scales, weight_scales, bias, result, *_):
        _require((row_scales.numel(), weight_scales.numel()) == sums.shape == result.shape, "the shapes")
        return OTHER, [sums, result]

    def dequant_int4_grouped_to_int8(
        self, packed, scales, codebook, result, group, stream, dtype=torch.float32
    ):
        rows, columns = result.shape
        bits = 8 * packed.shape[1] / columns
        _require(packed.dtype == result.dtype == torch.int8, "int8 storage")
        _require(
            len(packed) == rows and bits in ((4, 5, 6) if codebook is None else (3, 4)), "the codes' width"
        )
        _require((scales.dtype, scales.shape) == (dtype, (rows, columns // group)), "a scale for each group")
        _require(
            codebook is None or (codebook.dtype, codebook.shape) == (torch.float32, (2**bits,)), "the codebook"
        )
        _require(_are_dense(packed, scales, result), "contiguous and aligned")
        return OTHER, [packed, scales, result]

    def dequant_int4_grouped_to_int8_e4m3(self, *arguments):
        return _Contracts.dequant_int4_grouped_to_int8(self, *arguments, dtype=torch.uint8)

    def quantize_int4_rowwise_convrot64(self, x, codes, scales, group, *_):
        _require(x.dtype in _DTYPES and x.shape == (len(codes), 2 * codes.shape[1]), "two floats for each byte")
        _require(group in (16, 64, 256) and x.shape[1] % group == 0, "whole groups")
        _require(codes.dtype == torch.int8 and scales.shape == (len(x), 1), "int8 storage, and a scale a row")
        _require(_are_dense(x, codes, scales), "contiguous and aligned")
        return OTHER, [x, codes, scales]

    def cutlass_int4_dequant(self, *arguments):
        """With two codes to a byte, its operands are as the int8 product's."""
        return _Contracts.cutlass_int8_dequant(self, *arguments)

    def int4_linear(self, codes, weight, row_scales, weight_scales, bias, result, *rest):
        """Unlike that one, it has always taken a bias like the result."""
        _require(not bias.numel() or _are_alike(result[0], bias), "the bias")
        return _Contracts.cutlass_int8_dequant(
            self, codes, weight, row_scales, weight_scales, bias[:0], result, *rest
        )

    def dequantize_nvfp4(self, packed, scale, block_scales, result, dtype_code, high_first, stream):
        rows, columns = result.shape
        _require((packed.dtype, packed.shape) == (torch.uint8, (rows, columns // 2)), "two codes to a byte")
        _require((scale.dtype, scale.shape) == (torch.float32, (1,)), "one float32 scale")
        _require(block_scales.shape == _tiled_shape(result, group=16), "whole tiles")
        _require(result.dtype == _DTYPES[dtype_code], "the result's dtype")
        _require(_are_dense(packed, block_scales, result), "contiguous and aligned")
        return OTHER, [packed, block_scales, result]

    def quantize_mxfp8(self, x, codes, scales, pads, stream):
        rows = -(-len(x) // 32) * 32 if pads else len(x)
        _require(x.dtype in _HALVES and codes.shape == (rows, x.shape[1]) and rows % 32 == 0, "16-bit rows")
        _require(scales.shape == _tiled_shape(codes), "whole tiles")
        _require(_are_dense(x, codes, scales), "contiguous and aligned")
        return OTHER, [x, codes, scales]

    def rms_adaln(
        self, x, scale, shift, result, rows, width, scale_group, shift_group, eps, dtype_code, stream
    ):
        _require({t.dtype for t in (x, scale, shift, result)} == {_DTYPES[dtype_code]}, "one dtype")
        _require(x.shape == result.shape == (rows, width), "the input's shape")
        _require(scale.numel() * scale_group == shift.numel() * shift_group == x.numel(), "the tables' shapes")
        _require(_are_dense(x, scale, shift, result), "contiguous and aligned")
        return OTHER, [x, scale, shift, result]

    def group_norm_silu_pad3d(self, x, weight, bias, result, *rest):
        (batch, channels, frames, height, width), sizes = x.shape, [n for n in rest if type(n) is int]
        left, right, top, bottom, front = sizes[6:11]
        padded = batch, channels, frames + front, height + top + bottom, width + left + right
        _require(x.dtype in _HALVES and (result.dtype, result.shape) == (x.dtype, padded), "the padded shape")
        _require(channels % 8 == 0 and _is_aligned(x), "vectors of 8 channels")
        _require(result.is_contiguous(memory_format=torch.channels_last_3d), "channels last")
        if not weight.numel():
            return OTHER, [x, result]
        _require(_are_alike(x[0, :, 0, 0, 0], weight, bias), "a weight and bias like the input")
        return OTHER, [x, x, result]  # once more for its statistics

    def rms_rope(self, query, key, turns, q_gain, k_gain, q_result, k_result, eps, stream, split_half, turned):
        _, rows, _, head_dim = query.shape
        _require(query.dtype in _HALVES and _are_alike(query, key, q_result, k_result), "like 16-bit tensors")
        _require(head_dim % 32 == 0 and query.stride(-1) == key.stride(-1) == 1, "dense heads of 32n channels")
        _require(
            turns.shape == (1, rows, 1, turned // 2, 2, 2) and turned <= head_dim, "a matrix for each pair"
        )
        _require(q_gain.shape == (head_dim,) and _are_alike(q_gain, k_gain), "a gain for each channel")
        return OTHER, [query, key, turns, q_result, k_result]

    def sage_sdpa(self, query, key, value, result, *rest, **_):
        _require(query.dtype in _DTYPES and _are_alike(key, value), "like tensors")
        _require(_are_alike(query[:, :, :1], key[:, :, :1]), "queries and keys that differ only in number")
        _require(query.ndim == 4 and query.shape[3] in (64, 128, 256), "heads of 64, 128 or 256 channels")
        _require(query.shape[1] < query.shape[2], "heads before rows")
        _require(all(part.stride(-1) == 1 for part in (query, key, value)), "dense heads")
        return ATTENTION, [query, key, value, result, *rest[:6], *rest[:6]]  # its int8 copies, both ways

    def sage_sdpa_workspace(self, query, key, value, result, workspace, *_):
        kind, operands = _Contracts.sage_sdpa(self, query, key, value, result)
        _require(workspace.dtype == torch.uint8 and workspace.numel() > 3 * query.numel(), "room for the codes")
        return kind, [*operands, workspace, workspace]

    def sol_attn(self, query, key, value, result, workspace, batch, rows, heads, head_dim, *rest, **options):
        _require(query.dtype in _DTYPES and _are_alike(query, key, value, result), "like tensors")
        _require(query.shape == (batch, rows, heads, 128) and heads < rows, "rows before heads of 128 channels")
        for part in query, key, value:
            steps = [step for size, step in zip(part.shape[:3], part.stride(), strict=False) if size > 1]
            _require(
                part.stride(-1) == 1 and not any(step % 8 for step in steps) and _is_aligned(part), "alignment"
            )
        blocks, (first_key, last_key, first_query, last_query) = -(-rows // 64), rest[2:6]
        _require(0 <= first_key <= last_key <= blocks and 0 <= first_query <= last_query <= blocks, "sinks")
        _require(options["token_aug"] in range(0, 257, 64), "extra keys in whole blocks")
        return ATTENTION, [query, key, value, result, workspace, workspace]

    # The baseline's way to the same kernel.

    def sol_producer_begin(self, *_, **__):
        return ATTENTION, []

    def sol_producer_chunk(self, workspace, chunk, *_, **__):
        _require(chunk.dtype == torch.bfloat16 and _are_dense(chunk), "dense bfloat16 rows")
        return ATTENTION, [chunk]

    def sol_attn_core(self, workspace, result, *_, **__):
        return ATTENTION, [workspace, workspace, result]
