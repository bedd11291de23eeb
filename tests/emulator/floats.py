"""Floating-point arithmetic, and the comparison and conversion instructions for every type."""

import operator

import numpy as np

from .formats import (
    FLOAT_BITS,
    SIGNED,
    UNSIGNED,
    concat_bits,
    count_bits,
    decode,
    encode,
    flush_subnormals,
    fma,
    round_approximately,
)

_ROUNDINGS = {"rn", "rz", "rm", "rp"}
_INTEGER_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_COMPARISONS = {"eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "gt", "ge": "ge"}
_COMPARISONS |= {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def read_floats(machine, name, ptx_type):
    """Return the floats that are packed in register `name`, least significant first."""
    if not ptx_type.endswith("x2"):
        return [machine.read(name, ptx_type)]
    raw, bits = machine.read_bits(name, count_bits(ptx_type)), count_bits(ptx_type[:-2])
    return [decode((raw >> (bits * i)).astype(UNSIGNED[bits]), ptx_type[:-2]) for i in range(2)]


def write_floats(machine, destination, values, ptx_type, modifiers):
    """Round `values` to `ptx_type` as `modifiers` specify, and pack them into `destination`."""
    rounding = next((mod for mod in modifiers if mod in _ROUNDINGS), "rn")
    if "relu" in modifiers:
        values = [np.maximum(v, 0) for v in values]
    if "sat" in modifiers:
        values = [np.nan_to_num(np.clip(v, 0, 1)) for v in values]
    if "ftz" in modifiers and ptx_type == "f32":
        values = [flush_subnormals(v) for v in values]
    parts = [encode(value, ptx_type.removesuffix("x2"), rounding) for value in values]
    machine.write(destination, concat_bits(parts))


def _compute_extremum(op, modifiers, *values):
    signs = np.signbit(values[0]) ^ np.signbit(values[1])
    select = {"max": (np.fmax, np.maximum), "min": (np.fmin, np.minimum)}[op]["NaN" in modifiers]
    result, *others = map(np.abs, values) if "abs" in modifiers else values
    for other in others:
        signed_zero = np.where(np.signbit(result) == (op == "min"), result, other)  # -0 < +0
        result = np.where((result == 0) & (other == 0), signed_zero, select(result, other))
    return np.where(signs, -result, result) if "xorsign" in modifiers else result


def _compute_quotient(a, b, modifiers):
    if "full" in modifiers:  # a product with the reciprocal, which is scaled to stay in range
        mantissa, exponent = np.frexp(b)
        return np.ldexp(a * round_approximately(1 / mantissa), -exponent)
    return a * flush_subnormals(round_approximately(1 / b)) if "approx" in modifiers else a / b


OPERATIONS = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg,
    "abs": np.abs, "copysign": lambda a, b: np.copysign(b, a), "ex2": np.exp2, "lg2": np.log2,
    "sqrt": np.sqrt, "rsqrt": lambda a: 1 / np.sqrt(a), "rcp": lambda a: 1 / a, "tanh": np.tanh,
    "sin": np.sin, "cos": np.cos, "fma": None, "mad": None, "div": None, "min": None, "max": None,
}  # fmt: skip


def execute_arithmetic(machine, op, modifiers, types, destination, *sources):
    ptx_type, results = types[0], []
    # sm_100 has mixed forms, such as add.f32.bf16, whose last operand has the wider type.
    source_types = [types[-1]] * (len(sources) - 1) + [ptx_type]
    operands = [read_floats(machine, *pair) for pair in zip(sources, source_types, strict=True)]
    for values in zip(*operands, strict=True):
        if "ftz" in modifiers and ptx_type.startswith("f32"):
            values = [flush_subnormals(v) for v in values]
        if op in ("fma", "mad"):
            result = fma(*values, ptx_type)
        elif op in ("min", "max"):
            result = _compute_extremum(op, modifiers, *values)
        elif op == "div":
            result = _compute_quotient(*values, modifiers)
        else:
            result = OPERATIONS[op](*values)
            if "approx" in modifiers and ptx_type == "f32":
                # tanh.approx only guarantees a relative error of 2**-11.
                result = result * (1 - 2.0**-11) if op == "tanh" else round_approximately(result)
        results.append(result)
    write_floats(machine, destination, results, ptx_type, modifiers)


def execute_setp(machine, modifiers, types, destination, a, b):
    comparison, ptx_type, results = modifiers[0], types[0], []
    is_float = ptx_type.removesuffix("x2") in FLOAT_BITS
    pairs = [
        read_floats(machine, n, ptx_type) if is_float else [machine.read(n, ptx_type)]
        for n in (a, b)
    ]
    for a, b in zip(*pairs, strict=True):
        if "ftz" in modifiers:
            a, b = flush_subnormals(a), flush_subnormals(b)
        unordered = (a != a) | (b != b)
        if comparison in ("nan", "num"):
            results.append(unordered == (comparison == "nan"))
        else:
            ordered = getattr(operator, _COMPARISONS[comparison[:2]])(a, b)
            results.append(np.where(unordered, comparison.endswith("u"), ordered))
    for name, result in zip(destination.split("|"), [*results, ~results[0]], strict=False):
        machine.write(name, result)


def execute_cvt(machine, modifiers, types, destination, *sources):
    result_type, source_type = types[:2]
    if "pack" in modifiers:  # packs two saturated bytes below the third operand's low 16 bits
        limits = np.iinfo(np.int8 if result_type == "s8" else np.uint8)
        a, b = (
            np.clip(machine.read(n, "s32"), limits.min, limits.max).astype(np.uint8)
            for n in sources[:2]
        )
        halves = [concat_bits([b, a]), machine.read_bits(sources[2], 16)]
        return machine.write(destination, concat_bits(halves))
    if source_type.removesuffix("x2") in FLOAT_BITS:
        values = [v for name in reversed(sources) for v in read_floats(machine, name, source_type)]
        values = [flush_subnormals(v) for v in values] if "ftz" in modifiers else values
        for mod in _INTEGER_ROUNDINGS.keys() & modifiers:
            values = [_INTEGER_ROUNDINGS[mod](v) for v in values]
    else:
        values = [machine.read(sources[0], source_type)]
    if result_type.removesuffix("x2") in FLOAT_BITS:
        if values[0].dtype in (np.int64, np.uint64) and result_type == "f32":
            values = [values[0].astype(np.float32)]  # avoids double rounding
        values = [value.astype(np.float64) for value in values]
        return write_floats(machine, destination, values, result_type, modifiers)
    dtype = (SIGNED if result_type[0] == "s" else UNSIGNED)[count_bits(result_type)]
    (value,), limits = values, np.iinfo(dtype)
    if source_type in FLOAT_BITS or "sat" in modifiers:
        truncated = np.nan_to_num(value).astype(dtype)
        value = np.where(value >= limits.max, dtype(limits.max), truncated)
        value = np.where(values[0] <= limits.min, dtype(limits.min), value)
    machine.write(destination, value.astype(dtype))
