"""Tests of the emulator: small kernels with known results, and the faults that it must detect."""

import pytest
import torch
import triton
import triton.language as tl

from .machine import DeviceFault

pytestmark = pytest.mark.emulator


@triton.jit
def copy_kernel(x_ptr, out_ptr, n, SIZE: tl.constexpr):
    index = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(out_ptr + index, tl.load(x_ptr + index, index < n), index < n)


@triton.jit
def copy_with_alignment_hint_kernel(x_ptr, out_ptr, offset, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    tl.store(out_ptr + index, tl.load(x_ptr + tl.multiple_of(offset * 3, 16) + index))


@triton.jit
def divide_kernel(a_ptr, b_ptr, quotient_ptr, remainder_ptr, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    a, b = tl.load(a_ptr + index), tl.load(b_ptr + index)
    tl.store(quotient_ptr + index, a // b)
    tl.store(remainder_ptr + index, a % b)


@triton.jit
def fma_and_rsqrt_kernel(x_ptr, fma_ptr, rsqrt_ptr, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    x = tl.load(x_ptr + index)
    tl.store(fma_ptr + index, tl.fma(x, x, -1.0))
    tl.store(rsqrt_ptr + index, tl.rsqrt(x))


@triton.jit
def sum_leading_columns_kernel(x_ptr, counts_ptr, out_ptr, n_cols, SIZE: tl.constexpr):
    row = tl.program_id(0)
    count, total = tl.load(counts_ptr + row), tl.zeros((SIZE,), tl.float32)
    for start in range(0, count, SIZE):
        cols = start + tl.arange(0, SIZE)
        total += tl.load(x_ptr + row * n_cols + cols, cols < count, other=0)
    tl.store(out_ptr + row, tl.sum(total))


@triton.jit
def matmul_kernel(a_ptr, b_ptr, out_ptr, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(out_ptr + index, tl.dot(tl.load(a_ptr + index), tl.trans(tl.load(b_ptr + index))))


@triton.jit
def packed_add_kernel(a_ptr, b_ptr, out_ptr, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    pairs = [tl.load(a_ptr + index), tl.load(b_ptr + index)]
    total = tl.inline_asm_elementwise("add.s16x2 $0, $1, $2;", "=r,r,r", pairs, tl.int16, True, 2)
    tl.store(out_ptr + index, total)


def test_packed_add_has_no_carry_between_halves(pytestconfig):
    if pytestconfig.option.arch in ("sm_80", "sm_89"):
        pytest.skip("add.s16x2 requires sm_90")
    a, b, actual = torch.randint(-(2**15), 2**15, (3, 1024), dtype=torch.int16)
    packed_add_kernel[(1,)](a, b, actual, 1024)
    assert torch.equal(actual, a + b)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_cvt_rounds_like_pytorch(dtype):
    all_values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    x = torch.cat([all_values, (all_values[1:] + all_values[:-1]) / 2, all_values * 1.001])
    actual = torch.empty_like(x, dtype=dtype)
    copy_kernel[(triton.cdiv(len(x), 1024),)](x, actual, len(x), 1024)
    torch.testing.assert_close(actual, x.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integer_division_truncates(dtype):
    a = torch.randint(torch.iinfo(dtype).min + 1, torch.iinfo(dtype).max, (256,), dtype=dtype)
    b = torch.randint(-500, 500, (256,), dtype=dtype) * 2 + 1
    quotient, remainder = torch.empty(2, 256, dtype=dtype)
    divide_kernel[(1,)](a, b, quotient, remainder, 256)
    assert torch.equal(quotient, a.div(b, rounding_mode="trunc"))
    assert torch.equal(remainder, a.fmod(b))


def test_fma_rounds_once_and_rsqrt_flushes_subnormals():
    x, (fma, rsqrt) = torch.tensor([1 + 2**-13, 4, 2, 1e-40]), torch.empty(2, 4)
    fma_and_rsqrt_kernel[(1,)](x, fma, rsqrt, 4)
    assert fma[0].item() == 2**-12 + 2**-26
    assert (rsqrt[1].item(), rsqrt[3].item()) == (0.5, torch.inf)
    assert rsqrt[2] != 0.5**0.5 and abs(rsqrt[2].item() - 0.5**0.5) < 2**-24


def test_programs_loop_independently_and_reduce_across_warps():
    x, actual = torch.randint(-9, 9, (5, 1000)).float(), torch.empty(5)
    counts = torch.tensor([0, 1, 256, 257, 1000])
    sum_leading_columns_kernel[(5,)](x, counts, actual, 1000, 256)
    assert actual.tolist() == [
        row[:count].sum().item() for row, count in zip(x, counts, strict=True)
    ]


@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(torch.int8, torch.int32), (torch.half, torch.float)]
)
def test_mma_matches_matmul(dtype, out_dtype):
    (a, b), actual = torch.randint(-9, 9, (2, 32, 32)), torch.empty(32, 32, dtype=out_dtype)
    matmul_kernel[(1,)](a.to(dtype), b.to(dtype), actual, 32)
    assert torch.equal(actual.long(), a @ b.T)


def test_misaligned_access_raises_fault():
    x, actual = torch.arange(1024.0), torch.empty(512)
    copy_with_alignment_hint_kernel[(1,)](x, actual, 4, 512)
    assert torch.equal(actual, x[12:524])
    with pytest.raises(DeviceFault, match=r"misaligned address in `ld\.global\.v4"):
        copy_with_alignment_hint_kernel[(1,)](x, actual, 3, 512)


@pytest.mark.parametrize(("x_size", "out_size", "op"), [(99, 100, "ld"), (100, 99, "st")])
def test_out_of_bounds_access_raises_fault(x_size, out_size, op):
    x, actual = torch.ones(2, 128)
    with pytest.raises(DeviceFault, match=rf"outside every argument in .*{op}\.global"):
        copy_kernel[(1,)](x[:x_size], actual[:out_size], 100, 128)


def test_oversized_grid_raises_fault():
    with pytest.raises(DeviceFault, match="too large"):
        copy_kernel[1, 2**16](torch.ones(8), torch.ones(8), 8, 8)
