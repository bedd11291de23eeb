"""Dispatches each instruction to its handler, and implements the data movement instructions."""

import numpy as np

from . import floats, integers, warps
from .formats import FLOAT_BITS, SIGNED, UNSIGNED, concat_bits, count_bits

# The lanes of a program run in lockstep, so synchronization has no effect.
_NO_OPS = {"bar", "barrier", "fence", "membar", "griddepcontrol", "prefetch"}


def execute(machine, instruction):
    _, op, modifiers, types, args, text = instruction
    if op in _NO_OPS:
        return
    if op in _HANDLERS:
        _HANDLERS[op](machine, modifiers, types, *args)
    elif op in floats.OPERATIONS and types[-1].removesuffix("x2") in FLOAT_BITS:
        floats.execute_arithmetic(machine, op, modifiers, types, *args)
    elif op in integers.OPERATIONS:
        destination, *sources = args
        machine.write(destination, integers.OPERATIONS[op](machine, modifiers, types[-1], *sources))
    else:
        raise NotImplementedError(f"the emulator does not implement `{text}`")


def _execute_mov(machine, modifiers, types, destination, a):
    bits = count_bits(types[-1])
    sources, destinations = _get_register_names(a), _get_register_names(destination)
    parts = [machine.read_bits(name, bits // len(sources)) for name in sources]
    raw = concat_bits(parts) if type(a) is tuple else parts[0]
    if type(destination) is not tuple:
        return machine.write(destination, raw)
    part_bits = bits // len(destinations)
    for index, name in enumerate(destinations):
        machine.write(name, (raw >> (index * part_bits)).astype(UNSIGNED[part_bits]))


def _execute_selp(machine, modifiers, types, destination, a, b, condition):
    a, b = (machine.read_bits(name, count_bits(types[0])) for name in (a, b))
    machine.write(destination, np.where(machine.read_bits(condition, 1), a, b))


def _get_state_space(modifiers):
    return "shared" if "shared" in modifiers else "global"


def _get_register_names(operand):
    return operand if type(operand) is tuple else (operand,)


def _execute_ld(machine, modifiers, types, destination, address, policy=None):
    bits, names = count_bits(types[-1]), _get_register_names(destination)
    if "param" in modifiers:
        # An inactive lane can hold any address.
        words = machine.params.take(machine.read_bits(address[0], 32) // 8, mode="clip")
        values = (words >> (8 * address[1])).astype(UNSIGNED[bits])[:, None]
    else:
        values = machine.load(_get_state_space(modifiers), address, bits, len(names))
    for name, column in zip(names, values.T.copy(), strict=True):
        machine.write(name, column.view(SIGNED[bits]) if types[-1][0] == "s" else column)


def _execute_st(machine, modifiers, types, address, values, policy=None):
    bits, names = count_bits(types[-1]), _get_register_names(values)
    columns = [machine.broadcast(machine.read_bits(name, bits)) for name in names]
    machine.store(_get_state_space(modifiers), address, np.stack(columns, 1))


def _execute_cp(machine, modifiers, types, *operands):
    """Execute `cp.async` synchronously. Its commit and wait forms have no effect."""
    if "bulk" in modifiers:
        raise NotImplementedError("the emulator does not implement `cp.async.bulk`")
    if "shared" in modifiers:
        destination, source, size, source_size = (*operands, None)[:4]
        size = int(size, 0)
        is_read = machine.broadcast(machine.read_bits(source_size or "1", 32) > 0)
        is_read = is_read if machine.mask is None else is_read & machine.mask
        machine.store("shared", destination, machine.load("global", source, 32, size // 4, is_read))


_HANDLERS = {
    "mov": _execute_mov,
    "cvta": _execute_mov,
    "selp": _execute_selp,
    "ld": _execute_ld,
    "st": _execute_st,
    "cp": _execute_cp,
    "createpolicy": lambda *args: None,
    "setp": floats.execute_setp,
    "cvt": floats.execute_cvt,
    "shfl": warps.execute_shfl,
    "redux": warps.execute_redux,
    "ldmatrix": warps.execute_ldmatrix,
    "stmatrix": warps.execute_stmatrix,
    "mma": warps.execute_mma,
}
