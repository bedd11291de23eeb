"""Integer and bitwise instructions. Each handler returns its result, and the caller writes it."""

import operator

import numpy as np

from .formats import SIGNED, UNSIGNED, concat_bits, count_bits


def _make_elementwise_op(function):
    def execute_op(machine, modifiers, ptx_type, *sources):
        if not ptx_type.endswith("x2"):
            return function(*(machine.read(s, ptx_type) for s in sources))
        half_dtype = np.int16 if ptx_type[0] == "s" else np.uint16  # no carry between the halves
        words = [machine.read_bits(s, 32) for s in sources]
        halves = [
            function(*((word >> shift).astype(half_dtype) for word in words)) for shift in (0, 16)
        ]
        return concat_bits([result.astype(np.uint16) for result in halves])

    return execute_op


def _execute_mul(machine, modifiers, ptx_type, a, b, c=None):
    bits, a, b = count_bits(ptx_type), machine.read(a, ptx_type), machine.read(b, ptx_type)
    if "lo" in modifiers:
        product = a * b
    elif bits == 64:
        product = ((a.astype(object) * b.astype(object) >> 64) % 2**64).astype(np.uint64)
    else:
        wide_dtype = (SIGNED if ptx_type[0] == "s" else UNSIGNED)[2 * bits]
        product = a.astype(wide_dtype) * b.astype(wide_dtype)
        product = (product >> wide_dtype(bits)).astype(a.dtype) if "hi" in modifiers else product
    if c is None:
        return product
    return product + machine.read_bits(c, 8 * product.itemsize).view(product.dtype)


def _make_shift_op(function):
    def execute_op(machine, modifiers, ptx_type, a, n):
        a, n, bits = machine.read(a, ptx_type), machine.read_bits(n, 32), count_bits(ptx_type)
        result = function(a, np.minimum(n, bits - 1).astype(a.dtype))
        return result if ptx_type[0] == "s" else np.where(n < bits, result, a.dtype.type(0))

    return execute_op


def _execute_shf(machine, modifiers, ptx_type, a, b, n):
    packed = concat_bits([machine.read_bits(a, 32), machine.read_bits(b, 32)])
    n = machine.read_bits(n, 32).astype(np.uint64)
    n = n % 32 if "wrap" in modifiers else np.minimum(n, 32)
    return (packed << n) >> np.uint64(32) if "l" in modifiers else packed >> n


def _execute_bfe(machine, modifiers, ptx_type, a, start, length):
    a, bits = machine.read(a, ptx_type), count_bits(ptx_type)
    start, length = (machine.read_bits(n, 32).astype(a.dtype) for n in (start, length))
    length = np.minimum(length, bits - start)
    return (a << (bits - start - length)) >> (bits - length)


def _execute_bfi(machine, modifiers, ptx_type, a, b, start, length):
    a, b = machine.read(a, ptx_type), machine.read(b, ptx_type)
    start, length = (machine.read_bits(n, 32).astype(a.dtype) for n in (start, length))
    field = ((a.dtype.type(1) << length) - 1) << start
    return (b & ~field) | ((a << start) & field)


def _execute_prmt(machine, modifiers, ptx_type, a, b, c):
    assert modifiers == ("b32",), modifiers
    packed = concat_bits([machine.read_bits(a, 32), machine.read_bits(b, 32)])
    c, parts = machine.read_bits(c, 32).astype(np.uint64), []
    for i in range(4):
        selector = c >> np.uint64(4 * i)
        byte = (packed >> ((selector & 7) * 8)).astype(np.uint8)
        parts.append(np.where(selector & 8, (byte >> 7) * 255, byte).astype(np.uint8))
    return concat_bits(parts)


def _execute_lop3(machine, modifiers, ptx_type, a, b, c, table):
    a, b, c = (machine.read_bits(n, 32) for n in (a, b, c))
    terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8)]
    return sum((t for i, t in enumerate(terms) if int(table, 0) >> i & 1), a * 0)


def _compute_remainder(a, b):
    return np.fmod(a, np.where(b == 0, b + 1, b))


_ELEMENTWISE_FUNCTIONS = {
    "add": operator.add, "sub": operator.sub, "neg": operator.neg, "and": operator.and_,
    "or": operator.or_, "xor": operator.xor, "not": operator.invert, "abs": np.abs,
    "min": np.minimum, "max": np.maximum, "rem": _compute_remainder, "popc": np.bitwise_count,
    "div": lambda a, b: (a - _compute_remainder(a, b)) // np.where(b == 0, b + 1, b),
}  # fmt: skip
OPERATIONS = {
    **{op: _make_elementwise_op(function) for op, function in _ELEMENTWISE_FUNCTIONS.items()},
    "shl": _make_shift_op(operator.lshift), "shr": _make_shift_op(operator.rshift),
    "mul": _execute_mul, "mad": _execute_mul, "shf": _execute_shf, "bfe": _execute_bfe,
    "bfi": _execute_bfi, "prmt": _execute_prmt, "lop3": _execute_lop3,
}  # fmt: skip
